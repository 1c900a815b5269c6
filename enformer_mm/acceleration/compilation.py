"""`torch.compile` and CUDA graphs for training, applied to tensor-to-tensor methods only.

mmengine would compile the whole step, including data samples, version checks and the optimizer.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from enformer_mm.acceleration.cuda_graphs import GraphedMethod, supports_graph_capture
from enformer_mm.acceleration.recompute import CheckpointedBlock

TENSOR_METHODS: dict[type[nn.Module], str] = {}
"""Maps a module class to the method that runs its layers in training. Plugins add entries."""


def compile_for_training(
    network: nn.Module, options: Mapping[str, Any] | None, *, graphs: bool = False
) -> None:
    """Replace the `TENSOR_METHODS` of `network` in place with compiled or CUDA graph versions.

    Args:
        network: The module to modify. Any copy of it must be made before this call.
        options: Keyword arguments of `torch.compile`, or None to skip compilation.
        graphs: Whether to replay kernels from CUDA graphs, if the network supports capture.
    """
    # Inductor's `mode` and `options` may enable CUDA graphs themselves.
    has_inductor_options = bool(options and options.keys() & {"mode", "options"})
    is_incompatible = has_inductor_options or any(map(_is_graph_incompatible, network.modules()))
    graphs = graphs and supports_graph_capture(network) and not is_incompatible
    for module in network.modules():
        if base := next((base for base in type(module).__mro__ if base in TENSOR_METHODS), None):
            optimized = method = getattr(module, TENSOR_METHODS[base])
            if options is not None:
                optimized = torch.compile(optimized, **{"dynamic": False, **options})
            # Not for losses, which have no parameters and may be called many times per step.
            if graphs and any(True for _ in module.parameters()):
                optimized = GraphedMethod(module, optimized)
            if optimized is not method:
                setattr(module, TENSOR_METHODS[base], _dispatch_by_mode(module, optimized, method))


def _dispatch_by_mode(
    module: nn.Module, optimized: Callable[..., Any], method: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a function that calls `optimized` in training mode and `method` in eval mode.

    Validation is too short to amortize recompiling for eval mode and its batch sizes.
    """
    return lambda *args, **kwargs: (optimized if module.training else method)(*args, **kwargs)


def _is_graph_incompatible(layer: nn.Module) -> bool:
    return isinstance(layer, CheckpointedBlock | nn.SyncBatchNorm) or getattr(
        layer, "with_cp", False
    )
