"""The `export` command."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enformer_mm.checkpoints.model import ModelName, open_model
from enformer_mm.configuration.options import PathName, parse_dataset_options, wrap_in_list
from enformer_mm.data.source import DataSource
from enformer_mm.errors import UserError
from enformer_mm.files.atomic import wrap_write_errors
from enformer_mm.files.outputs import OutputDirectory
from enformer_mm.inference.export import ENCODERS, Export, encode_onnx
from enformer_mm.process import suppress_library_side_effects


@suppress_library_side_effects()
def export(
    model: ModelName,
    out: PathName,
    *,
    average_with: ModelName | Sequence[ModelName] = (),
    int8: bool = False,
    data: PathName | None = None,
    device: str | None = None,
    **data_options: Any,
) -> Export:
    """Export `model` to the single file `out`, in safetensors or ONNX format.

    Args:
        model: A MODEL with PyTorch weights.
        out: The file to write. Its suffix selects the format.
        average_with: Models that were fine-tuned from the same run. The file holds the mean of
            their weights and `model`'s.
        int8: Quantize to int8. For ONNX, this requires `data` for calibration.
        data: With `int8`, the dataset on whose validation split the quantization loss is measured.

    Returns:
        A path-like object that serves as MODEL, with the verification results in `notes`.
    """
    path, options = Path(out).expanduser(), parse_dataset_options(data, data_options)
    if (encode := ENCODERS.get(path.suffix.lower())) is None:
        raise UserError(f"{path}: the name must end in {' or '.join(ENCODERS)}.")
    if (data and not int8) or (int8 and not data and encode is encode_onnx):
        raise UserError(
            "--int8 and --data go together: quantization needs your frames to calibrate on."
        )
    if device not in (None, "cpu"):
        raise UserError(f"--device {device}: export always runs on the CPU.")
    model_names = model, *wrap_in_list(average_with or ())
    members = [open_model(name).require_trained_model("export") for name in model_names]
    trained_model, *other_models = members
    if other_models:
        from enformer_mm.checkpoints.averaging import average_weights

        trained_model = average_weights(trained_model, other_models)
    outputs = OutputDirectory(path.parent, data, options.get("negatives"))
    input_key = "\n".join(
        os.path.relpath(member.path.resolve(), path.parent.resolve()) for member in members
    )
    outputs.require_replaceable(input_key, [path.name])
    with wrap_write_errors(path), tempfile.TemporaryDirectory() as directory:
        source = DataSource.from_options(options) if data else None
        contents, notes = encode(trained_model, Path(directory), source, int8)
        with outputs, outputs.stage_files(input_key, path.name) as staging_directory:
            (staging_directory / path.name).write_bytes(contents)
    return Export(path, notes)
