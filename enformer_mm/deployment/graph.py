"""Traceable modules for a model, and their export as an ONNX graph."""

import inspect
import io
import warnings
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from enformer_mm.acceleration.plan import ExecutionMode, accelerate_network
from enformer_mm.checkpoints.model import TrainedModel
from enformer_mm.components.network import load_network
from enformer_mm.configuration.input_size import require_input_size
from enformer_mm.deployment.float32_lowering import Float32Lowering
from enformer_mm.deployment.pipeline_graph import PipelineGraph


class NetworkGraph(nn.Module):
    """A traceable module that maps already resized frames to the logits of `model`."""

    def __init__(self, model: TrainedModel, lowering: Float32Lowering) -> None:
        super().__init__()
        self.size, self.lowering = require_input_size(model.config), lowering
        self.network = load_network(model)
        accelerate_network(self.network, ExecutionMode.EXPORT, torch.device("cpu"))
        self.example = torch.zeros(1, self.size, self.size, 3)
        self.axes: dict[str, tuple[str | None, ...]] = {"images": ("batch",), "logits": ("batch",)}
        """The names of the dynamic axes, keyed by input name and then by output name."""

    def forward(self, images: Tensor) -> Tensor:
        """Map (B, S, S, 3) float32 RGB `images` to logits."""
        with self.lowering:
            return self.network(images.permute(0, 3, 1, 2))


class EndToEndGraph(NetworkGraph):
    """A traceable network that resizes frames of any size like `postprocessing.resize`."""

    def __init__(self, model: TrainedModel, lowering: Float32Lowering) -> None:
        super().__init__(model, lowering)
        self.example = torch.zeros(1, 48, 80, 3, dtype=torch.uint8)
        self.axes = {
            "images": ("batch", "height", "width"),
            "probabilities": self.network.output_axes,
        }

    def forward(self, images: Tensor) -> Tensor:
        """Map (B, H, W, 3) uint8 RGB `images` to probabilities."""
        size = (self.size, self.size)
        pixels = F.interpolate(images.permute(0, 3, 1, 2).float(), size, mode="bilinear")
        with self.lowering:
            logits = self.network(pixels)
        return self.network.compute_probabilities(logits, images.shape[1:3])


def write_graph(graph: NetworkGraph | PipelineGraph, path: Path) -> None:
    """Trace `graph` to `path`, with standard operators only and with constants folded."""
    onnx_buffer, (input_name, output_name) = io.BytesIO(), graph.axes
    # Use the tracing exporter, which is fast and exists in every supported torch version.
    export_options: dict[str, Any] = (
        {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    )
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            graph.eval(),
            (graph.example,),
            onnx_buffer,  # type: ignore[arg-type]
            input_names=[input_name],
            output_names=[output_name],
            dynamic_axes={
                key: {i: name for i, name in enumerate(axes) if name}
                for key, axes in graph.axes.items()
            },
            opset_version=17,
            **export_options,
        )
    session_options = onnxruntime.SessionOptions()
    session_options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session_options.optimized_model_filepath, session_options.log_severity_level = str(path), 3
    try:
        onnxruntime.InferenceSession(
            onnx_buffer.getvalue(), session_options, ["CPUExecutionProvider"]
        )
    except Exception:  # No common base class. Rewriting raises OSError if the disk is full.
        path.write_bytes(onnx_buffer.getbuffer())
        raise
