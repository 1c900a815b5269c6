"""EnFormer's fusion decoder, F."""

from collections.abc import Sequence

import torch
from mmseg.registry import MODELS
from torch import Tensor, nn

from enformer_mm.errors import UserError
from enformer_mm.seg.models.blocks import make_conv_bn, make_residual_block_pair, resize_like


class MixedResize(nn.Module):
    """A learned blend of bilinear and nearest resizing."""

    def __init__(self) -> None:
        super().__init__()
        self.mixing = nn.Parameter(torch.tensor(0.5))

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        """Resize the feature map `x` to the height and width of `target`.

        Args:
            x: (B, C, h, w).
            target: A tensor whose last two axes are (H, W).

        Returns:
            (B, C, H, W).
        """
        bilinear, nearest = resize_like(x, target), resize_like(x, target, "nearest")
        return self.mixing * bilinear + (1 - self.mixing) * nearest


@MODELS.register_module()
class FusionDecoder(nn.Module):
    """A decoder that fuses the encoders' features within each level, then across levels.

    Args:
        in_channels: The channels of each encoder's `num_levels` levels, finest first, concatenated
            in encoder order.
        channels: The channels of the intermediate and output feature maps.
        num_levels: The number of levels per encoder.
        groups: The number of GroupNorm groups, reduced where needed to divide the channels.
    """

    def __init__(
        self, in_channels: Sequence[int], channels: int = 64, num_levels: int = 4, groups: int = 32
    ) -> None:
        super().__init__()
        encoder_count, remainder = divmod(len(in_channels), num_levels)
        if remainder or not encoder_count:
            raise UserError(
                f"FusionDecoder got {len(in_channels)} inputs, but needs {num_levels} per encoder. "
                "Set the head's in_channels and in_index, or fusion.num_levels."
            )
        self.refine = nn.ModuleList(
            make_residual_block_pair(width, channels, groups) for width in in_channels
        )
        self.merge = nn.ModuleList(
            make_conv_bn(encoder_count * channels, channels, 1, relu=True)
            for _ in range(num_levels)
        )
        self.resize = nn.ModuleList(MixedResize() for _ in range(num_levels - 1))
        self.fuse = make_conv_bn(num_levels * channels, channels, 3, relu=True)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Fuse the encoders' levels.

        Args:
            inputs: One (B, C, h, w) feature map per entry of `in_channels`.

        Returns:
            (B, channels, h, w) at the size of the finest level.
        """
        refined = [refine(x) for refine, x in zip(self.refine, inputs, strict=True)]
        finest, *deeper = (
            merge(_concatenate_at_largest_size(refined[level :: len(self.merge)]))
            for level, merge in enumerate(self.merge)
        )
        resized = [resize(x, finest) for resize, x in zip(self.resize, deeper, strict=True)]
        return self.fuse(torch.cat([finest, *resized], dim=1))


def _concatenate_at_largest_size(maps: Sequence[Tensor]) -> Tensor:
    """Return the channel-wise concatenation of `maps`, each resized to the largest map's size."""
    largest = maps[0]
    for x in maps[1:]:
        largest = x if x.shape[-1] > largest.shape[-1] else largest
    return torch.cat([resize_like(x, largest) for x in maps], dim=1)
