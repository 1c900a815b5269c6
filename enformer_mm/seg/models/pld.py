"""PLD+, the improved progressive locality decoder of FCBFormer's transformer branch."""

from collections.abc import Sequence

import torch
from mmseg.registry import MODELS
from torch import Tensor, nn

from enformer_mm.seg.models.blocks import make_residual_block_pair, resize_like


@MODELS.register_module()
class PLDPlus(nn.Module):
    """A decoder that applies local emphasis to each level and aggregates from coarse to fine.

    Args:
        in_channels: The channels of each level, finest first.
        channels: The channels of the intermediate and output feature maps.
    """

    def __init__(self, in_channels: Sequence[int], channels: int = 64) -> None:
        super().__init__()
        self.out_channels = channels
        self.emphasis = nn.ModuleList(
            make_residual_block_pair(width, channels) for width in in_channels
        )
        self.aggregation = nn.ModuleList(
            make_residual_block_pair(2 * channels, channels) for _ in in_channels[1:]
        )

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        """Decode a feature pyramid.

        Args:
            levels: One (B, C, h, w) feature map per entry of `in_channels`.

        Returns:
            (B, channels, h, w) at the size of the finest level.
        """
        *shallower, x = (
            resize_like(emphasise(level), levels[0], "nearest")
            for emphasise, level in zip(self.emphasis, levels, strict=True)
        )
        for index in reversed(range(len(shallower))):
            x = self.aggregation[index](torch.cat([shallower[index], x], dim=1))
        return x
