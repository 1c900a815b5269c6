"""Writing of a model as one self-contained ONNX file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import torch

from enformer_mm.augmentation.colour import adjust_colour
from enformer_mm.checkpoints import checksum
from enformer_mm.checkpoints.model import TrainedModel
from enformer_mm.configuration.pipelines import has_square_resize
from enformer_mm.data.samples import Sample
from enformer_mm.data.synthetic import CLASSES, generate_frame
from enformer_mm.deployment.float32_lowering import Float32Lowering
from enformer_mm.deployment.graph import EndToEndGraph, NetworkGraph, write_graph
from enformer_mm.deployment.int8_lowering import Int8Lowering
from enformer_mm.deployment.pipeline_graph import PipelineGraph
from enformer_mm.deployment.quantization import quantize_graph
from enformer_mm.deployment.smoothing import rescale_outlier_channels
from enformer_mm.files.images import read_image
from enformer_mm.postprocessing.resize import resize_frame
from enformer_mm.tasks.model_info import ModelInfo


def write_int8_graph(model: TrainedModel, path: Path, calibration_samples: list[Sample]) -> None:
    """Write the end-to-end int8 graph of `model` to `path`, using `calibration_samples`."""
    write_graph(build_graph(model, Int8Lowering()), path)
    quantize_graph(
        path, lambda: ({"images": read_image(sample.image)[None]} for sample in calibration_samples)
    )
    embed_metadata(path, model.info)


def write_int8_network(model: TrainedModel, path: Path, *, has_vnni: bool) -> None:
    """Write the int8 network of `model`, without resizing, to `path`.

    Calibration uses synthetic frames. `has_vnni` selects the weight format for the target CPU.
    """
    graph = NetworkGraph(model, Int8Lowering())
    frames = [resize_frame(frame, graph.size)[None] for frame in _generate_calibration_frames()]
    rescale_outlier_channels(
        graph, lambda: [graph(torch.from_numpy(frame)) for frame in frames[:4]]
    )
    write_graph(graph, path)
    quantize_graph(path, lambda: ({"images": frame} for frame in frames), has_vnni=has_vnni)
    embed_metadata(path, model.info)


def build_graph(model: TrainedModel, lowering: Float32Lowering) -> EndToEndGraph | PipelineGraph:
    """Return the traceable module that maps uint8 frames to the probabilities of `model`."""
    return (EndToEndGraph if has_square_resize(model.config) else PipelineGraph)(model, lowering)


def _generate_calibration_frames() -> Iterator[np.ndarray]:
    """Yield synthetic frames with random colour jitter and saturated pixels.

    These augmentations widen the calibration ranges, to avoid clipping real frames' activations.
    """
    rng = np.random.default_rng(0)
    for finding in CLASSES * 3:
        frame = adjust_colour(
            generate_frame(rng, finding)[0],
            brightness=rng.uniform(0.7, 1.4),
            hue=rng.uniform(-0.1, 0.1),
        )
        frame[rng.random(frame.shape[:2]) < 0.002] = 255
        yield frame


def embed_metadata(path: Path, info: ModelInfo) -> None:
    """Add `info` and a checksum to the ONNX file at `path`."""
    graph = onnx.load(path)
    onnx.helper.set_model_props(graph, info.to_metadata() | checksum.METADATA)
    path.write_bytes(checksum.embed_checksum(graph.SerializeToString()))
