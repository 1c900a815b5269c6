"""Prediction on image files, with their masks, overlays and predictions.csv."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enformer_mm.data.provenance import HIDDEN_CHECKSUM_LIST, append_checksum
from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files.images import write_image
from enformer_mm.files.inputs import InputFile
from enformer_mm.files.outputs import OutputDirectory
from enformer_mm.files.parallel import map_collecting_errors
from enformer_mm.files.text import read_text
from enformer_mm.inference.predictor import Predictor
from enformer_mm.inference.stills import (
    LoadedImage,
    load_image,
    stream_predictions,
    wrap_memory_errors,
)
from enformer_mm.report.tables import escape_csv_cell, write_csv
from enformer_mm.tasks.task import Prediction

PREDICTIONS_TABLE = "predictions.csv"


def predict_images(
    predictor: Predictor,
    inputs: Sequence[InputFile],
    outputs: OutputDirectory,
    errors: ErrorCollector,
    *,
    redact: bool = True,
) -> list[dict[str, Any]]:
    """Predict on `inputs`, write the result files to `outputs`, and update predictions.csv.

    Return the new rows as dicts keyed by column name.
    """
    task = predictor.task
    header = ["image", *task.columns, "path"]
    existing_rows = _read_existing_rows(outputs, header)

    def load_input(source: InputFile) -> LoadedImage:
        image = load_image(source)
        outputs.require_replaceable(image.input_hash, task.list_output_files(source.name))
        return image

    def save_result(result: tuple[LoadedImage, Prediction]) -> list[list[Any]]:
        (source, input_hash, _), prediction = result
        with wrap_memory_errors(source), outputs.stage_files(input_hash) as staging_directory:
            prediction.save_outputs(staging_directory, source.name)
            write_image(
                staging_directory / f"overlays/{source.name}.jpg", prediction.overlay(redact=redact)
            )
            if (mask_path := staging_directory / f"masks/{source.name}.png").exists():
                append_checksum(outputs.directory / "masks" / HIDDEN_CHECKSUM_LIST, mask_path)
        return [[source.name, *row, str(source.path)] for row in prediction.get_rows()]

    rows: list[list[Any]] = []
    loaded_images = map_collecting_errors(load_input, inputs, "Predicting", errors)
    try:
        results = stream_predictions(predictor, loaded_images, errors)
        for image_rows in map_collecting_errors(save_result, results, None, errors, thread_count=2):
            rows += image_rows
    finally:  # Write the rows of the saved images even if the job is interrupted.
        replaced_names = {normalize_csv_cell(row[0]) for row in rows}
        kept_rows = [
            row for row in existing_rows if normalize_csv_cell(row[0]) not in replaced_names
        ]
        if kept_rows or rows:
            with outputs.stage_files(header) as staging_directory:
                write_csv(staging_directory / PREDICTIONS_TABLE, header, kept_rows + rows)
    return [dict(zip(header, row, strict=True)) for row in rows]


def normalize_csv_cell(name: str) -> str:
    """Return a key that is equal for the file name `name` and its CSV cell, even if not UTF-8."""
    return escape_csv_cell(name).encode(errors="backslashreplace").decode()


def read_table_rows(path: Path) -> list[list[str]]:
    """Return the data rows of the CSV file at `path`, with non-UTF-8 bytes escaped."""
    return list(csv.reader(io.StringIO(read_text(path, "escape"), newline="")))[1:]


def _read_existing_rows(outputs: OutputDirectory, header: list[str]) -> list[list[Any]]:
    """Return the rows of predictions.csv in `outputs`, which must be unedited and have `header`."""
    path = outputs.directory / PREDICTIONS_TABLE
    if outputs.find_conflicts(header, [PREDICTIONS_TABLE]):
        raise UserError(
            f"{path} would be replaced, but it is one of your own files, was edited, or has "
            "another model's columns. Move it, or choose another --out."
        )
    return read_table_rows(path) if path.exists() else []
