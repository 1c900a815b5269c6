"""CoaT attention in token-major layout, without timm's transposes to head-major and back."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from timm.models.coat import ConvRelPosEnc, FactorAttnConvRelPosEnc
from torch import Tensor

_MAX_CHANNELS = 128
"""The channel count above which timm's attention is faster than the masked matrix products."""


class TokenMajorAttention(FactorAttnConvRelPosEnc):
    """Factorized attention that computes all heads in one block-diagonally masked product."""

    crpe: ConvRelPosEnc

    def forward(self, x: Tensor, size: tuple[int, int]) -> Tensor:
        """Apply factorized attention with convolutional relative position encoding.

        Args:
            x: The class token and the patch tokens, (B, 1 + H·W, C).
            size: The size (H, W) of the patch grid.

        Returns:
            (B, 1 + H·W, C).
        """
        channels = self.proj.in_features
        if channels > _MAX_CHANNELS:
            return super().forward(x, size)
        query, key, value = self.qkv(x).split(channels, dim=2)
        head_index = torch.arange(channels, device=x.device) // (channels // self.num_heads)
        weights = (key - key.amax(dim=1, keepdim=True)).exp()
        context = weights.transpose(1, 2) @ value / weights.sum(dim=1)[..., None]
        attended = query @ (context * (self.scale * (head_index[:, None] == head_index).to(x)))
        return self.proj(attended + query * self._compute_position_encoding(value, size))

    def _compute_position_encoding(self, value: Tensor, size: tuple[int, int]) -> Tensor:
        """Return the (B, 1 + H·W, C) position encoding of `value` for a patch grid of `size`.

        The depthwise convolutions are fused into one convolution with the largest kernel size. The
        class token's encoding is 0.
        """
        convs, channels = cast(list[Any], self.crpe.conv_list), self.proj.in_features
        radius = max(conv.padding[0] for conv in convs)
        kernel = torch.cat([F.pad(conv.weight, [radius - conv.padding[0]] * 4) for conv in convs])
        kernel = kernel.reshape(
            channels, 1, 2 * radius + 1, 2 * radius + 1
        )  # Static shape for ONNX.
        bias = torch.cat([conv.bias for conv in convs])
        grid = value[:, 1:].reshape(-1, *size, channels).permute(0, 3, 1, 2)
        grid = F.conv2d(grid, kernel, bias, padding=radius, groups=channels)
        return F.pad(
            grid.permute(0, 2, 3, 1).reshape(-1, size[0] * size[1], channels), (0, 0, 1, 0)
        )
