"""The record of what earlier `predict --format` jobs wrote, including killed jobs."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from enformer_mm.files.outputs import OutputDirectory
from enformer_mm.inference.images import normalize_csv_cell, read_table_rows
from enformer_mm.report.annotations import ANNOTATION_DIRECTORY, find_available_filename
from enformer_mm.report.tables import write_csv

COLUMNS = ("image", "uncertainty", "lesions", "seconds", "source")
type Row = dict[str, Any]


class ProposalHistory:
    """A persistent record of proposed images, including uncertainty.csv and its write-ahead log.

    Deleting the annotations directory resets the record.
    """

    def __init__(self, outputs: OutputDirectory) -> None:
        self._outputs = outputs
        self._log_path = outputs.state_directory / "pending-rows.jsonl"
        self._generation = next(n for n in count() if not outputs.has_request(("generation", n)))
        if not (outputs.directory / ANNOTATION_DIRECTORY).exists():
            outputs.record_request(("generation", self._generation))
            self._generation += 1
        self.pending: dict[str, Row] = dict(self._read_log())
        """The logged rows that may not be in uncertainty.csv yet, keyed by proposal name."""
        # Generation 0 was written by a version whose only record of a row was the table itself.
        table_paths = outputs.directory.glob("uncertainty*.csv") if self._generation == 0 else ()
        self._legacy_rows = {row[0] for path in table_paths for row in read_table_rows(path) if row}

    def is_image_written(self, image_name: str, input_hash: str) -> bool:
        """Return whether `image_name` was saved from the input with `input_hash`."""
        return self._outputs.has_request(self._build_request_key(image_name, input_hash))

    def mark_image_written(self, image_name: str, input_hash: str) -> None:
        """Record that `image_name` was saved from the input with `input_hash`."""
        self._outputs.record_request(self._build_request_key(image_name, input_hash))

    def is_image_listed(self, image_name: str) -> bool:
        """Return whether uncertainty.csv ever listed `image_name`, which implies an annotation."""
        return (
            self._outputs.has_request(self._build_request_key(image_name, "listed"))
            or normalize_csv_cell(image_name) in self._legacy_rows
        )

    def log_row(self, name: str, row: Row) -> None:
        """Append `row` for the proposal `name` to the write-ahead log.

        Call this method before the proposal's files are committed.
        """
        with self._log_path.open("a") as file:
            file.write(f"\n{json.dumps([name, row])}")
        self.pending[name] = row

    def write_table(self, rows: list[Row]) -> Path | None:
        """Merge `rows` into uncertainty.csv, and clear the write-ahead log.

        Return the table's path, or None if the table has no rows.
        """
        name = find_available_filename(self._outputs, COLUMNS, "uncertainty", ".csv")
        path = self._outputs.directory / name
        replaced_names = {normalize_csv_cell(row["image"]) for row in rows}
        merged_rows: list[list[Any]] = [[row[column] for column in COLUMNS] for row in rows]
        if path.exists():
            merged_rows += [
                row
                for row in read_table_rows(path)
                if normalize_csv_cell(row[0]) not in replaced_names
            ]
        if merged_rows:
            with self._outputs.stage_files(COLUMNS) as staging_directory:
                write_csv(
                    staging_directory / name,
                    COLUMNS,
                    sorted(merged_rows, key=lambda row: -float(row[1])),
                )
        for row in rows:
            self._outputs.record_request(self._build_request_key(row["image"], "listed"))
        self._log_path.unlink(missing_ok=True)
        return path if merged_rows else None

    def _build_request_key(self, image_name: str, state: str) -> tuple[object, ...]:
        return (image_name, state, self._generation) if self._generation else (image_name, state)

    def _read_log(self) -> Iterator[tuple[str, Row]]:
        for line in self._log_path.read_text().splitlines() if self._log_path.exists() else ():
            with suppress(ValueError):  # A truncated line has no saved files yet.
                name, row = json.loads(line)
                yield name, row
