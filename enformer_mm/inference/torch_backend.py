"""The optimized PyTorch backend."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from threading import Lock

import numpy as np
import torch
import torch.nn.functional as F

from enformer_mm.acceleration.cuda_graphs import GraphedMethod, supports_graph_capture
from enformer_mm.acceleration.plan import ExecutionMode, accelerate_network
from enformer_mm.checkpoints.model import TrainedModel
from enformer_mm.components.network import load_network
from enformer_mm.configuration.input_size import require_input_size
from enformer_mm.engine.distributed import choose_device
from enformer_mm.engine.precision import disable_tf32, get_autocast_dtype, uses_mixed_precision
from enformer_mm.inference.backend import Backend
from enformer_mm.postprocessing.maps import ModelOutput
from enformer_mm.postprocessing.resize import resize_frame

_CUDA_GRAPH_LOCK = Lock()
"""A CUDA graph has one set of buffers, and no other thread may use CUDA during its capture."""


class TorchBackend(Backend):
    """The backend for a model whose test pipeline is a square resize."""

    name = "torch"

    def __init__(
        self,
        model: TrainedModel,
        device: str | None = None,
        *,
        amp: bool = False,
        compiled: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        self.size, self.device = require_input_size(model.config), choose_device(device)
        self.use_amp = amp and uses_mixed_precision("mixed", self.device)
        is_gpu = self.device.type == "cuda"
        # On the CPU, a large frame's activations alone fill the cache.
        self.batch_size = 16 if is_gpu else 4 if self.size <= 256 else 1
        network = load_network(model).to(self.device)
        accelerate_network(
            network, ExecutionMode.INFERENCE, self.device, mixed=self.use_amp, compiled=compiled
        )
        self.network: Callable[[torch.Tensor], torch.Tensor] = network
        self._compiled_sizes: set[int] | None = set() if compiled else None
        if compiled:
            mode = "reduce-overhead" if is_gpu else None
            self.network = torch.compile(network, mode=mode, dynamic=False)
        elif cuda_graphs and is_gpu and supports_graph_capture(network):
            self.network = GraphedMethod(network, network)

    def __call__(self, images: Sequence[np.ndarray]) -> list[ModelOutput]:
        uses_graph = isinstance(self.network, GraphedMethod)
        # Capture in inference mode would make the CUDA random generator unusable for training.
        disable_grad = torch.no_grad if uses_graph else torch.inference_mode
        with _CUDA_GRAPH_LOCK if uses_graph else nullcontext(), disable_grad(), disable_tf32():
            pixels = self._pad_batch(self._resize_images(images)).permute(0, 3, 1, 2)
            with torch.autocast(self.device.type, get_autocast_dtype(self.device), self.use_amp):
                logits = self.network(pixels)
            return [ModelOutput(row) for row in logits[: len(images)].float().cpu().numpy()]

    def _resize_images(self, images: Sequence[np.ndarray]) -> torch.Tensor:
        """Return `images` as one (B, S, S, 3) float32 batch on the device."""
        if self.device.type == "cpu":
            return torch.from_numpy(np.stack([resize_frame(image, self.size) for image in images]))
        return torch.cat([resize_on_device(image, self.size, self.device) for image in images])

    def _pad_batch(self, batch: torch.Tensor) -> torch.Tensor:
        """Zero-pad `batch` to the next compiled batch size, if any, to avoid recompilation."""
        if self._compiled_sizes is None:
            return batch
        size = min(
            (
                compiled_size
                for compiled_size in self._compiled_sizes
                if compiled_size >= len(batch)
            ),
            default=len(batch),
        )
        self._compiled_sizes.add(size)
        return torch.cat([batch, batch.new_zeros(size - len(batch), *batch.shape[1:])])


def resize_on_device(image: np.ndarray, size: int, device: torch.device) -> torch.Tensor:
    """Resize `image` like `resize_frame`, and return a (1, `size`, `size`, 3) tensor on `device`.

    The frame is transferred as uint8, without blocking.
    """
    host_buffer = torch.empty(1, *image.shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    host_buffer.numpy()[0] = image
    pixels = host_buffer.to(device, non_blocking=True).permute(0, 3, 1, 2).float()
    return F.interpolate(pixels, (size, size), mode="bilinear").permute(0, 2, 3, 1)
