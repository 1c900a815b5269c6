"""Encoding of a model in each export format, and the result of `export`.

torch and the exporter are imported only once a model is encoded.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from enformer_mm.checkpoints import portable
from enformer_mm.checkpoints.model import TrainedModel
from enformer_mm.data.source import DataSource
from enformer_mm.report.display import Block, Displayable


@dataclass(frozen=True, repr=False)
class Export(Displayable):
    """The result of `export`: a path-like object that is accepted as a MODEL argument."""

    path: Path
    notes: list[str] = field(default_factory=list)
    """The results of verification, and the change in score from quantization."""

    def __fspath__(self) -> str:
        return str(self.path)

    def get_blocks(self) -> list[Block]:
        """Return one text block with `notes` and the exported file's path and size."""
        summary = f"Saved {self.path} ({self.path.stat().st_size / 1e6:.1f} MB)."
        return ["\n".join([*self.notes, summary])]


def encode_safetensors(
    model: TrainedModel, temporary_directory: Path, source: DataSource | None, int8: bool
) -> tuple[bytes, list[str]]:
    """Return the safetensors bytes of `model`, and a list of notes.

    The notes report the metric degradation from quantization on `source`. The list is empty if
    `source` is None.
    """
    from enformer_mm.components.network import load_network
    from enformer_mm.configuration.serialization import serialize_config

    config = serialize_config(model.config, model.info, model.path)
    weights = load_network(model).model.state_dict()
    contents = portable.encode_model(
        weights, model.info, config, model.checkpoint.validation_digests, int8=int8
    )
    if not source:
        return contents, []
    from enformer_mm.inference.export_verification import QuantizationSamples

    (int8_path := temporary_directory / "int8.safetensors").write_bytes(contents)
    samples = QuantizationSamples.from_source(model.info, source)
    return contents, [samples.describe_quantization_loss(model.to_torch_model(), int8_path)]


def encode_onnx(
    model: TrainedModel, temporary_directory: Path, source: DataSource | None, int8: bool
) -> tuple[bytes, list[str]]:
    """Return the verified ONNX bytes of `model`, and a list of verification notes.

    If `int8` is set, quantize the graph with calibration images from `source`.
    """
    from enformer_mm.deployment.export import write_int8_graph
    from enformer_mm.inference.export_verification import (
        QuantizationSamples,
        write_verified_float32_graph,
    )

    samples = QuantizationSamples.from_source(model.info, source) if int8 and source else None
    float32_path = temporary_directory / "float32.onnx"
    max_error = write_verified_float32_graph(model, float32_path)
    notes = [f"In float32, the probabilities are within {max_error:.1e} of PyTorch's."]
    if not samples:
        return float32_path.read_bytes(), notes
    write_int8_graph(model, int8_path := temporary_directory / "int8.onnx", samples.calibration)
    notes.append(samples.describe_quantization_loss(float32_path, int8_path))
    return int8_path.read_bytes(), notes


ENCODERS: dict[
    str, Callable[[TrainedModel, Path, DataSource | None, bool], tuple[bytes, list[str]]]
] = {".safetensors": encode_safetensors, ".onnx": encode_onnx}
"""The encoder for each file suffix."""
