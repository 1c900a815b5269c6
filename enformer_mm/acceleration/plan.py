"""The rewrite registry, and the entry point that selects and applies rewrites.

A rewrite computes the same function of the same weights. Most replace a layer's class with a
subclass, so state-dict keys are unchanged and copies and wrappers of the network still work.
"""

import enum
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from timm.models.coat import FactorAttnConvRelPosEnc
from torch import nn

from enformer_mm.acceleration import buffers, layers
from enformer_mm.acceleration.coat_attention import TokenMajorAttention
from enformer_mm.acceleration.fused_norm import FusedGroupNorm, supports_fused_norm
from enformer_mm.acceleration.recompute import enable_activation_checkpointing
from enformer_mm.acceleration.strips import StripGroupNorm


class ExecutionMode(enum.Enum):
    """The mode in which a rewritten network runs: training, inference or export."""

    TRAINING = enum.auto()
    """The state dict keeps its keys, and gradients stay the same."""
    INFERENCE = enum.auto()
    """The network will not be saved or trained again."""
    EXPORT = enum.auto()
    """As for `INFERENCE`, but restricted to rewrites that can be traced."""


@dataclass(frozen=True)
class ExecutionSettings:
    """The execution settings that determine whether a rewrite applies."""

    mode: ExecutionMode
    device: torch.device
    mixed: bool
    compiled: bool

    @property
    def eager_on_cpu(self) -> bool:
        """Whether the network runs on the CPU in eager mode."""
        return self.device.type == "cpu" and not self._is_traced

    @property
    def eager_on_gpu(self) -> bool:
        """Whether the network runs on a CUDA device in eager mode."""
        return self.device.type == "cuda" and not self._is_traced

    @property
    def channels_last(self) -> bool:
        """Whether convolutions use channels-last memory format."""
        training = self.mode is ExecutionMode.TRAINING
        return self.mixed if training else self.mode is ExecutionMode.INFERENCE

    @property
    def _is_traced(self) -> bool:
        return self.compiled or self.mode is ExecutionMode.EXPORT


_REWRITES: dict[type[nn.Module], list[Callable[[Any, ExecutionSettings], None]]] = defaultdict(list)


def register_rewrite[Rewrite: Callable[[Any, ExecutionSettings], None]](
    layer_type: type[nn.Module],
) -> Callable[[Rewrite], Rewrite]:
    """Return a decorator that registers a rewrite for layers of exactly `layer_type`.

    Subclasses do not match, since they may compute a different function.
    """

    def add_rewrite(rewrite: Rewrite) -> Rewrite:
        _REWRITES[layer_type].append(rewrite)
        return rewrite

    return add_rewrite


def accelerate_network(
    network: nn.Module,
    mode: ExecutionMode,
    device: torch.device,
    *,
    mixed: bool = False,
    compiled: bool = False,
    recompute: bool = False,
) -> None:
    """Apply every applicable rewrite to `network` in place.

    Args:
        network: The module to rewrite. It is in eval mode on return unless `mode` is `TRAINING`.
        mode: The execution mode: training, inference or export.
        device: The device that the network is on.
        mixed: Whether `network` will run under autocast.
        compiled: Whether `network` will run under `torch.compile`.
        recompute: Whether training uses activation checkpointing in the whole network, and not only
            in modules built with `with_cp=True`.
    """
    settings, training = (
        ExecutionSettings(mode, device, mixed, compiled),
        mode is ExecutionMode.TRAINING,
    )
    if not training:
        layers.fold_batch_norms(network.eval())
    if settings.channels_last:
        layers.convert_to_channels_last(network)
    if mixed and device.type == "cpu":
        layers.unfuse_attention(network)
    if mode is ExecutionMode.INFERENCE and settings.eager_on_cpu:
        buffers.raise_mmap_threshold()
    for layer in list(network.modules()):
        for rewrite in _REWRITES.get(type(layer), ()):
            rewrite(layer, settings)
    if training:
        checkpointed = [module for module in network.modules() if getattr(module, "with_cp", False)]
        for module in [network] if recompute else checkpointed:
            enable_activation_checkpointing(module)


@register_rewrite(nn.Sequential)
def _rewrite_sequential(sequence: nn.Sequential, settings: ExecutionSettings) -> None:
    layers.enable_inplace_relu(sequence)


@register_rewrite(nn.Linear)
def _rewrite_linear(layer: nn.Module, settings: ExecutionSettings) -> None:
    if settings.eager_on_cpu and not settings.mixed:
        training = settings.mode is ExecutionMode.TRAINING
        layer.__class__ = layers.OneDnnLinear if training else layers.PackedLinear


@register_rewrite(nn.GroupNorm)
def _rewrite_group_norm(layer: nn.GroupNorm, settings: ExecutionSettings) -> None:
    if settings.eager_on_cpu and settings.mode is ExecutionMode.INFERENCE:
        layer.__class__ = StripGroupNorm
    elif (
        settings.eager_on_gpu
        and settings.channels_last
        and layer.affine
        and supports_fused_norm(settings.device)
    ):
        layer.__class__ = FusedGroupNorm


@register_rewrite(FactorAttnConvRelPosEnc)
def _rewrite_coat_attention(layer: nn.Module, settings: ExecutionSettings) -> None:
    if settings.mode is ExecutionMode.EXPORT or (
        settings.mode is ExecutionMode.INFERENCE and settings.eager_on_cpu
    ):
        layer.__class__ = TokenMajorAttention
