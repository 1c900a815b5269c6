"""Lowering for a graph that will be quantized."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from enformer_mm.acceleration.strips import compute_scale_and_shift
from enformer_mm.deployment.float32_lowering import Float32Lowering, get_static_shape, to_constant

_TALL_MAP = 128
_ROW_STRIDE = 5
"""The row stride of GroupNorm's statistics for heights above `_TALL_MAP`: the only inexact
lowering. It is coprime with a network's strides, whose periodic patterns would bias them."""


class Int8Lowering(Float32Lowering):
    """The lowering to channels-last operations, the layout of quantized convolutions."""

    def lower_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Return the lowered result of `func`, or None if no rule applies.

        Lower residual additions and nearest-neighbour resizing; delegate all other calls to the
        base class.
        """
        if func is Tensor.add_ and not kwargs and _are_same_shape_feature_maps(*args):
            total = _from_rows(_to_rows(args[0]) + _to_rows(args[1]), *get_static_shape(args[0]))
            args[0].copy_(total)  # Pruned from the graph, unless the caller reads it.
            return total
        if func is F.interpolate and kwargs["mode"] == "nearest" and args[0].ndim == 4:
            return _resize_nearest(args[0], kwargs)
        return super().lower_call(func, args, kwargs)

    def lower_group_norm(self, x: Tensor, groups: int, **affine: Any) -> Tensor:
        """Return the GroupNorm of (B, C, H, W) `x`, computed in the (B, H, W * C) layout.

        Broadcasting over a row is faster than over one pixel's channels.
        """
        channels, height, width = get_static_shape(x)
        rows = _to_rows(x)
        sampled_rows = rows[:, _ROW_STRIDE // 2 :: _ROW_STRIDE] if height > _TALL_MAP else rows
        mean, mean_square = (
            _average_rows(_average_rows(values).reshape(-1, width, channels))
            for values in (sampled_rows, sampled_rows * sampled_rows)
        )
        scale, shift = (
            values.reshape(-1, 1, channels).repeat(1, 1, width)
            for values in compute_scale_and_shift(mean, mean_square, groups, **affine)
        )
        return _from_rows(rows * scale + shift, channels, height, width)

    def lower_pointwise_conv(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        """Return the 1×1 convolution of `x` with `matrix`, as a channels-last linear layer."""
        return F.linear(x.permute(0, 2, 3, 1), matrix, bias).permute(0, 3, 1, 2)


def _are_same_shape_feature_maps(first: Tensor, second: Any) -> bool:
    return first.ndim == 4 and isinstance(second, Tensor) and first.shape == second.shape


def _resize_nearest(x: Tensor, resize_options: dict[str, Any]) -> Tensor:
    """Return the nearest-neighbour resize of (B, C, H, W) `x` with `resize_options`.

    The source pixel indices are computed by resizing an index map, and are then gathered from `x`.
    """
    channels, height, width = get_static_shape(x)
    pixel_indices = torch.arange(height * width).float().view(1, 1, height, width)
    source_indices = F.interpolate(pixel_indices, **resize_options).long()
    pixels = _to_rows(x).reshape(-1, height * width, channels)
    resized = pixels.index_select(1, to_constant(source_indices.flatten()))
    return _from_rows(resized, channels, *get_static_shape(source_indices)[1:])


def _to_rows(x: Tensor) -> Tensor:
    """Convert `x` from (B, C, H, W) to (B, H, W * C)."""
    channels, height, width = get_static_shape(x)
    return x.permute(0, 2, 3, 1).reshape(-1, height, width * channels)


def _from_rows(rows: Tensor, channels: int, height: int, width: int) -> Tensor:
    """Convert `rows` from (B, H, W * C) to (B, C, H, W)."""
    return rows.reshape(-1, height, width, channels).permute(0, 3, 1, 2)


def _average_rows(x: Tensor) -> Tensor:
    """Return the mean of `x` over axis 1, computed as a multithreaded matrix product."""
    row_count = int(x.shape[1])
    return x.new_full((1, row_count), 1 / row_count) @ x
