"""A residual block that allocates fewer large intermediate feature maps."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from enformer_mm.acceleration.fused_norm import apply_norm_silu
from enformer_mm.acceleration.plan import ExecutionSettings, register_rewrite
from enformer_mm.acceleration.recompute import register_recomputable_block
from enformer_mm.acceleration.strips import StripGroupNorm, allocate_feature_map, convolve_strips
from enformer_mm.seg.models.blocks import ResidualBlock

type Addend = Callable[[slice], Tensor]
"""Returns a slice of a feature map's rows, so that the whole map is never materialized."""
ALL_ROWS = slice(None)


@register_recomputable_block
class MemoryEfficientBlock(ResidualBlock):
    """A `ResidualBlock` that uses fused or strip-wise normalisation where it is available."""

    def forward(self, x: Tensor) -> Tensor:
        """Apply the residual block to `x`, with fewer intermediate allocations.

        Args:
            x: (B, in_channels, H, W).

        Returns:
            (B, out_channels, H, W).
        """
        y = apply_norm_silu_conv(self.norm1, x, self.conv1.weight, self.conv1.bias)
        return apply_norm2_and_conv2(self, y, lambda rows: self.skip(slice_rows(x, rows)))


def apply_norm2_and_conv2(block: ResidualBlock, y: Tensor, skip: Addend) -> Tensor:
    """Return `block.conv2(SiLU(block.norm2(y)))` plus the addend `skip`. May overwrite `y`."""
    return apply_norm_silu_conv(
        block.norm2, y, block.conv2.weight, block.conv2.bias, overwrite_input=True, addend=skip
    )


def slice_rows(x: Tensor, rows: slice) -> Tensor:
    """Return the slice `rows` of the (B, C, H, W) feature map `x`, or `x` for `ALL_ROWS`."""
    return x if rows.start is None else x[:, :, rows]


def apply_norm_silu_conv(
    norm: nn.Module,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    overwrite_input: bool = False,
    addend: Addend | None = None,
) -> Tensor:
    """Return the same-padded convolution of SiLU(`norm(x)`) with `weight`, plus any `addend`.

    Set `overwrite_input` only if nothing else reads `x`.
    """
    if not (isinstance(norm, StripGroupNorm) and norm.should_use_strips(x)):
        y = F.conv2d(apply_norm_silu(norm, x), weight, bias, padding=int(weight.shape[-1]) // 2)
        return y if addend is None else y.add_(addend(ALL_ROWS))
    y = (
        x
        if overwrite_input and len(weight) == x.shape[1]
        else allocate_feature_map(x, len(weight), x.shape[2])
    )
    for rows, values in convolve_strips(x, *norm.compute_affine_parameters(x), weight, bias):
        if addend is None:
            y[:, :, rows] = values
        else:
            torch.add(values, addend(rows), out=y[:, :, rows])
    return y


@register_rewrite(ResidualBlock)
def _rewrite_block(block: ResidualBlock, settings: ExecutionSettings) -> None:
    block.__class__ = MemoryEfficientBlock
