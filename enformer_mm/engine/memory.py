"""Prediction of whether a training step on the CPU would run out of memory."""

import os

import torch
from mmengine.config import Config

from enformer_mm.acceleration.plan import ExecutionMode, accelerate_network
from enformer_mm.components.network import build_model
from enformer_mm.configuration.input_size import get_input_size
from enformer_mm.configuration.lookup import has_model_flag
from enformer_mm.engine.distributed import choose_device
from enformer_mm.engine.global_state import preserve_global_state

_PROBE_SIZE = 128
_MAX_BYTES_PER_PIXEL = 32_000
"""An upper bound on the activations of the shipped networks, so that small jobs skip measuring."""
_USABLE_MEMORY_FRACTION = 0.55
"""The remainder is for weights, gradients, frame caches and allocator fragmentation."""


def is_memory_insufficient(cfg: Config) -> bool:
    """Return whether one training step of `cfg` would exceed this node's RAM for activations.

    The activations are summed over the node's processes.
    Return False on a GPU, or if the model does not support `with_cp`.
    """
    size, is_cpu = get_input_size(cfg), choose_device(cfg.get("device")).type == "cpu"
    if not (size and is_cpu and hasattr(os, "sysconf")):
        return False
    if not has_model_flag(cfg, "model", "supports_with_cp"):
        return False
    node_count = int(os.environ.get("NNODES", 1))
    batches_per_step = cfg.optim_wrapper.get("accumulative_counts", 1) * node_count
    pixel_count = cfg.get("total_batch_size", 1) / batches_per_step * size**2
    bytes_per_pixel = _USABLE_MEMORY_FRACTION * get_physical_memory() / pixel_count
    if bytes_per_pixel >= _MAX_BYTES_PER_PIXEL:
        return False
    with preserve_global_state():
        return bytes_per_pixel < _measure_bytes_per_pixel(cfg)


def get_physical_memory() -> int:
    """Return the size of this machine's RAM in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _measure_bytes_per_pixel(cfg: Config) -> float:
    """Return the size in bytes per input pixel of the activations that `cfg.model` saves.

    Subtracting the bytes at batch size 1 from those at batch size 2 excludes the weights.
    """
    model = build_model(cfg)
    accelerate_network(model, ExecutionMode.TRAINING, torch.device("cpu"))
    model.eval()

    def measure_saved_bytes(batch_size: int) -> int:
        storages: dict[int, torch.UntypedStorage] = {}

        def record_storage(tensor: torch.Tensor) -> None:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda packed: packed):
            model(torch.zeros(batch_size, 3, _PROBE_SIZE, _PROBE_SIZE))
        return sum(storage.nbytes() for storage in storages.values())

    return (measure_saved_bytes(2) - measure_saved_bytes(1)) / _PROBE_SIZE**2
