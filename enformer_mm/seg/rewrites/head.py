"""A mathematically equivalent prediction head that needs fewer operations.

The rewrites are differentiable, so they apply to training too.
"""

from collections.abc import Sequence
from itertools import compress, product
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from enformer_mm.acceleration.fused_norm import apply_norm_silu
from enformer_mm.acceleration.plan import ExecutionSettings, register_rewrite
from enformer_mm.acceleration.recompute import CheckpointedBlock
from enformer_mm.acceleration.strips import (
    StripGroupNorm,
    compute_moments,
    compute_scale_and_shift,
    convolve_strips,
)
from enformer_mm.seg.models.blocks import ResidualBlock
from enformer_mm.seg.models.fusion_head import FusionDecoderHead
from enformer_mm.seg.rewrites.block import apply_norm2_and_conv2, apply_norm_silu_conv, slice_rows
from enformer_mm.seg.rewrites.upsampled_conv import apply_upsampling_conv


class MemoryEfficientHead(FusionDecoderHead):
    """A `FusionDecoderHead` that defers upsampling and fuses its last two convolutions."""

    def predict_logits(self, maps: Sequence[Tensor]) -> Tensor:
        """Return the logits for `maps`, convolving before upsampling where their sizes allow it."""
        first_block, second_block = cast(Sequence[ResidualBlock], self.blocks)
        if self.training and isinstance(first_block, CheckpointedBlock):
            return super().predict_logits(maps)
        height, width = (min([x.shape[axis] for x in maps]) for axis in (2, 3))
        coarse_flags = [x.shape[2:] == (height, width) for x in maps]
        fine_flags = [x.shape[2:] == (height * self.upsample, width * self.upsample) for x in maps]
        if self.upsample > 1 and all(coarse_flags):
            x = apply_block_with_upsampling(first_block, _concatenate_maps(maps), self.upsample)
        elif coarse_flags == [not is_fine for is_fine in fine_flags] and isinstance(
            first_block.skip, nn.Conv2d
        ):
            x = apply_block_to_mixed_sizes(first_block, maps, coarse_flags, self.upsample)
        else:
            x = first_block(self._upsample_and_concatenate_maps(maps))
        return apply_block_and_classifier(second_block, self.conv_seg, x)


@register_rewrite(FusionDecoderHead)
def _rewrite_head(head: FusionDecoderHead, settings: ExecutionSettings) -> None:
    if head.savings and head.dropout is None:
        head.__class__ = MemoryEfficientHead


def apply_block_with_upsampling(block: ResidualBlock, coarse: Tensor, factor: int) -> Tensor:
    """Return `block(nearest(coarse))`, running `norm1` and `conv1` at the coarse size.

    GroupNorm and SiLU commute with nearest-neighbour upsampling.
    """
    use_pool = isinstance(block.norm2, StripGroupNorm)  # Eager inference on the CPU.
    conv = block.conv1
    y = apply_upsampling_conv(
        apply_norm_silu(block.norm1, coarse), conv.weight, conv.bias, factor, use_pool=use_pool
    )
    y = apply_norm_silu_conv(
        block.norm2, y, block.conv2.weight, block.conv2.bias, overwrite_input=True
    )
    return _add_upsampled_map(y, block.skip(coarse), factor, use_pool)


def apply_block_to_mixed_sizes(
    block: ResidualBlock, maps: Sequence[Tensor], is_coarse: Sequence[bool], factor: int
) -> Tensor:
    """Return the output of `block` for the concatenation of `maps`.

    The maps flagged in `is_coarse` are upsampled by `factor`.

    A convolution is a sum over input channels, so each size is convolved separately.
    """
    norm, conv, skip = block.norm1, block.conv1, cast(nn.Conv2d, block.skip)
    widths = [int(x.shape[1]) for x in maps]

    def group_by_size(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the coarse and the fine entries of `tensors`, as two concatenated tensors."""
        is_fine = [not flag for flag in is_coarse]
        return _concatenate_maps([*compress(tensors, is_coarse)]), _concatenate_maps(
            [*compress(tensors, is_fine)]
        )

    coarse, fine = group_by_size(maps)
    use_pool = isinstance(norm, StripGroupNorm)
    use_strips = isinstance(norm, StripGroupNorm) and norm.should_use_strips(fine)
    # A group may span channels of both sizes, so their statistics are combined.
    moments = [
        compute_moments(x) if use_strips else _compute_differentiable_moments(x) for x in maps
    ]
    mean, mean_square = (torch.cat([pair[index] for pair in moments], dim=1) for index in (0, 1))
    affine = compute_scale_and_shift(
        mean, mean_square, norm.num_groups, norm.weight, norm.bias, norm.eps
    )
    scale, shift, weight, skip_weights = (
        group_by_size(tensor.split(widths, dim=1)) for tensor in (*affine, conv.weight, skip.weight)
    )
    y = apply_upsampling_conv(
        F.silu(coarse * scale[0] + shift[0]), weight[0], conv.bias, factor, use_pool=use_pool
    )
    if use_strips:
        for rows, values in convolve_strips(fine, scale[1], shift[1], weight[1], None):
            y[:, :, rows].add_(values)
    else:
        y = F.conv2d(F.silu(fine * scale[1] + shift[1]), weight[1], padding=1).add_(y)
    y = apply_norm2_and_conv2(
        block, y, lambda rows: F.conv2d(slice_rows(fine, rows), skip_weights[1])
    )
    return _add_upsampled_map(y, F.conv2d(coarse, skip_weights[0], skip.bias), factor, use_pool)


def apply_block_and_classifier(block: ResidualBlock, classifier: nn.Conv2d, x: Tensor) -> Tensor:
    """Return `classifier(block(x))`, fusing the last 3×3 convolution with the 1×1 classifier.

    Convolution kernels with few output channels are slow, so the fused convolution runs as a 1×1
    convolution and nine shifted sums. May overwrite `x`.
    """
    conv, class_count = block.conv2, classifier.out_channels
    assert conv.bias is not None
    with torch.autocast(x.device.type, enabled=False):
        classifier_weight = classifier.weight.flatten(1)
        taps = (classifier_weight @ conv.weight.permute(2, 3, 0, 1)).reshape(
            9 * class_count, conv.in_channels, 1, 1
        )
        bias = F.linear(conv.bias, classifier_weight, classifier.bias)
    logits = F.conv2d(block.skip(x), classifier.weight, bias)
    y = apply_norm_silu_conv(
        block.norm1, x, block.conv1.weight, block.conv1.bias, overwrite_input=True
    )
    shifted = F.pad(apply_norm_silu_conv(block.norm2, y, taps).contiguous(), (1, 1, 1, 1)).split(
        class_count, dim=1
    )
    for tap, (row, column) in zip(shifted, product(range(3), repeat=2), strict=True):
        logits = logits + tap[..., row : row - 2 or None, column : column - 2 or None]
    return logits


def _concatenate_maps(maps: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(maps), dim=1) if len(maps) > 1 else maps[0]


def _compute_differentiable_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, C) per-channel mean and mean square of `x`, in at least float32.

    The reduction has two stages, for precision.
    """
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x.mean(dim=2).mean(dim=2), (x * x).mean(dim=2).mean(dim=2)


def _add_upsampled_map(y: Tensor, coarse: Tensor, factor: int, use_pool: bool) -> Tensor:
    """Add `coarse`, nearest-neighbour upsampled by `factor`, to `y` in place and return `y`."""
    if not use_pool:
        return y.add_(F.interpolate(coarse, scale_factor=factor))
    y.unflatten(3, (-1, factor)).unflatten(2, (-1, factor)).add_(coarse[:, :, :, None, :, None])
    return y
