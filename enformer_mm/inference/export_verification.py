"""Comparison of an exported model with the original: numerical error and quantization loss."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from enformer_mm.checkpoints.model import TrainedModel
from enformer_mm.configuration.pipelines import SQUARE_RESIZE_HINT, has_square_resize
from enformer_mm.data.samples import Sample
from enformer_mm.data.source import DataSource
from enformer_mm.data.splits import split_table
from enformer_mm.data.synthetic import generate_frame
from enformer_mm.deployment.export import build_graph, embed_metadata
from enformer_mm.deployment.float32_lowering import Float32Lowering
from enformer_mm.deployment.graph import write_graph
from enformer_mm.errors import BUG_TYPES, UserError, wrap_errors
from enformer_mm.inference.evaluation import score_samples
from enformer_mm.inference.predictor import Predictor
from enformer_mm.tasks.model_info import ModelInfo

MAX_PROBABILITY_ERROR = 1e-3
CALIBRATION_IMAGE_COUNT = 32
VALIDATION_IMAGE_COUNT = 200


@dataclass(frozen=True)
class QuantizationSamples:
    """The calibration samples for quantization, and validation samples to measure its loss."""

    calibration: list[Sample]
    validation: list[Sample]

    @classmethod
    def from_source(cls, info: ModelInfo, source: DataSource) -> QuantizationSamples:
        """Return samples from only the training and validation splits of `source`."""
        splits = split_table(info.task.read_data(source))
        training_samples, validation_samples = (
            sorted(splits[name], key=lambda sample: sample.digest) for name in ("train", "val")
        )
        return cls(
            training_samples[:CALIBRATION_IMAGE_COUNT], validation_samples[:VALIDATION_IMAGE_COUNT]
        )

    def describe_quantization_loss(self, original: TrainedModel | Path, quantized: Path) -> str:
        """Return a message with the primary validation metric of `original` and `quantized`."""
        (metric, original_score), (_, quantized_score) = (
            _compute_primary_metric(model, self.validation) for model in (original, quantized)
        )
        return (
            f"In int8, {metric} on {len(self.validation)} validation images goes from "
            f"{original_score:.4f} to {quantized_score:.4f} "
            f"({quantized_score - original_score:+.4f})."
        )


def write_verified_float32_graph(model: TrainedModel, path: Path) -> float:
    """Write `model` to `path` as float32 ONNX, and return the maximum probability error.

    Raises:
        UserError: If the ONNX export fails, or the error exceeds `MAX_PROBABILITY_ERROR`.
    """
    graph = build_graph(model, Float32Lowering())
    hint = (
        ""
        if has_square_resize(model.config)
        else f" If its pipeline is the cause, {SQUARE_RESIZE_HINT}"
    )

    def format_message(error: Exception) -> str | None:
        if isinstance(error, OSError):
            return None
        cause = str(error).partition("\n")[0][:200]
        return f"{model.path}: does not export to ONNX ({cause}).{hint}"

    # The exporter and the runtime raise many unrelated types.
    with wrap_errors(Exception, format_message, bug_types=BUG_TYPES):
        write_graph(graph, path)
        embed_metadata(path, model.info)
        reference, exported = Predictor(model.to_torch_model(), "cpu"), Predictor(path, "cpu")
        max_error = _compute_max_error(reference, exported)
    if not max_error <= MAX_PROBABILITY_ERROR:
        raise UserError(
            f"The exported model differs from PyTorch by {max_error:.2g}, over the limit of "
            f"{MAX_PROBABILITY_ERROR}, so it was not saved. "
            f"One of its layers exports incorrectly.{hint}"
        )
    return max_error


def _compute_primary_metric(model: TrainedModel | Path, samples: list[Sample]) -> tuple[str, float]:
    """Return the name and the value of the task's primary metric, pooled over `samples`."""
    predictor = Predictor(model, "cpu")
    pooled_samples = [replace(sample, set_name="") for sample in samples]
    scores = predictor.task.summarise_scores(score_samples(predictor, pooled_samples), {})
    metric = predictor.task.primary_metric
    return metric, scores.sets[""].get(metric, float("nan"))


def _compute_max_error(reference: Predictor, exported: Predictor) -> float:
    """Return the maximum absolute error of `exported` against `reference` on synthetic frames."""
    frame, _ = generate_frame(np.random.default_rng(0))
    images = [frame, frame[::-1], frame.repeat(5, axis=0).repeat(3, axis=1)]
    images.append(frame.repeat(2, axis=0).repeat(3, axis=1)[3:, 7:])
    exported.batch_size = len(images)
    pairs = zip(reference(images), exported(images), strict=True)
    return float(
        np.max([np.abs(expected.values - actual.values).max() for expected, actual in pairs])
    )
