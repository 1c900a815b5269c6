"""Equalization of the input channels of a ViT's linear layers, to reduce quantization error.

The idea is SmoothQuant's. A class or register token is several times larger than any
patch in a few channels, and would set the range for all. Those channels are scaled down in the
LayerNorm, and up again in the next weights, which leaves the function unchanged.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

_PEAK_QUANTILE = 0.9
"""The quantile of the channels' peaks above which they are scaled down."""


@torch.no_grad()
def rescale_outlier_channels(network: nn.Module, run_calibration: Callable[[], object]) -> None:
    """Rescale the outlier channels of each ViT block of `network` in place.

    `run_calibration` must run forward passes of `network`, during which hooks record each channel's
    maximum absolute activation.
    """
    blocks: list[Any] = [layer for layer in network.modules() if type(layer) is Block]
    next_linear = {block.norm1: block.attn.qkv for block in blocks} | {
        block.norm2: block.mlp.fc1 for block in blocks
    }
    peaks = {norm: torch.zeros_like(norm.weight) for norm in next_linear}

    def record_peaks(norm: nn.Module, inputs: Any, tokens: Tensor) -> None:
        peaks[norm] = peaks[norm].maximum(tokens.abs().amax(dim=(0, 1)))

    with ExitStack() as hooks:
        for norm in next_linear:
            hooks.enter_context(norm.register_forward_hook(record_peaks))
        run_calibration()
    for norm, linear in next_linear.items():
        scale = (peaks[norm] / peaks[norm].quantile(_PEAK_QUANTILE)).clamp(min=1)
        norm.weight /= scale
        norm.bias /= scale
        linear.weight *= scale
