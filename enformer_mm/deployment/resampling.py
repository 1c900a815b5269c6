"""OpenCV's and Pillow's resizing of 8-bit images, in operators that trace to ONNX at any size.

Both libraries compute in fixed point, and Pillow also widens its filter when it downsamples. ONNX's
`Resize` would differ by a grey level or more from the input that an upstream model was tested on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

type Size = tuple[Tensor, Tensor]
"""Height and width as (1,) float64 tensors. The exporter would cast scalars to float32."""
_OPENCV_FIXED_POINT_SCALE, _PILLOW_FIXED_POINT_SCALE = 2**11, 2**22


def get_image_size(images: Tensor) -> Size:
    """Return the height and width of (B, H, W, 3) `images`."""
    return make_size(images.shape[1], images.shape[2])


def make_size(height: float | Tensor, width: float | Tensor) -> Size:
    """Return `height` and `width` as a traceable `Size`."""
    one = torch.ones(1, dtype=torch.float64)
    return one * height, one * width


def _resize_opencv_bilinear(images: Tensor, size: Size) -> Tensor:
    (height, width), rows = get_image_size(images), []
    left, x = _compute_opencv_grid(width, size[1])
    top, y = _compute_opencv_grid(height, size[0])
    x = x * ((left >= 0) & (left < width - 1))
    for row, row_weight in ((top, 1 - y), (top + 1, y)):
        source_rows = _select_clamped_indices(images, 1, row)
        interpolated = sum(
            _select_clamped_indices(source_rows, 2, column).int() * _to_fixed_point(weight)[:, None]
            for column, weight in ((left, 1 - x), (left + 1, x))
        )
        rows.append(
            _shift_right(
                _shift_right(interpolated, 4) * _to_fixed_point(row_weight)[:, None, None], 16
            )
        )
    return _shift_right(rows[0] + rows[1] + 2, 2).to(torch.uint8)


def _resize_opencv_bicubic(images: Tensor, size: Size) -> Tensor:
    """Resize `images` to `size` with OpenCV's bicubic kernel, in floating point.

    Intermediate values are not rounded, because the outputs of different OpenCV builds already
    differ by one intensity level.
    """
    for axis in (2, 1):
        base_indices, offset = _compute_opencv_grid(
            get_image_size(images)[axis - 1], size[axis - 1]
        )
        taps = torch.arange(-1, 3)
        weights = _evaluate_cubic_kernel(offset[:, None] - taps, -0.75)
        images = _apply_filter(images, axis, base_indices[:, None] + taps, weights)
    return images.round().clamp(0, 255).to(torch.uint8)


def _resize_pillow(
    kernel: Callable[[Tensor], Tensor], support: int, images: Tensor, size: Size
) -> Tensor:
    for axis in (2, 1):
        source_length, target_length = get_image_size(images)[axis - 1], size[axis - 1]
        filter_scale = (source_length / target_length).clamp(min=1)
        centres = (make_range(target_length)[:, None] + 0.5) * (source_length / target_length)
        indices = (centres - support * filter_scale + 0.5).floor() + make_range(
            (support * filter_scale).ceil() * 2 + 1
        )
        weights = kernel((indices - centres + 0.5) / filter_scale) * (
            (indices >= 0) & (indices < source_length)
        )
        weights = (weights / weights.sum(dim=1, keepdim=True) * _PILLOW_FIXED_POINT_SCALE).round()
        sums = _apply_filter(images, axis, indices, weights) / _PILLOW_FIXED_POINT_SCALE + 0.5
        images = sums.floor().clamp(0, 255).to(torch.uint8)
    return images


def _evaluate_triangle_kernel(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp(min=0)


def _evaluate_cubic_kernel(distance: Tensor, a: float = -0.5) -> Tensor:
    x = distance.abs()
    inner_weights, outer_weights = (
        ((a + 2) * x - (a + 3)) * x * x + 1,
        (((x - 5) * x + 8) * x - 4) * a,
    )
    return inner_weights * (x < 1) + outer_weights * ((x >= 1) & (x < 2))


def _compute_opencv_grid(source_length: Tensor, target_length: Tensor) -> tuple[Tensor, Tensor]:
    """Return the source indices and fractional offsets for resizing to `target_length`.

    Each index is the floor of a target pixel's centre on an axis of `source_length` pixels.
    """
    centres = ((make_range(target_length) + 0.5) * (source_length / target_length) - 0.5).float()
    return centres.floor(), centres - centres.floor()


def make_range(count: Tensor) -> Tensor:
    """Return `arange(count)` as a float64 tensor; `count` is a tensor of shape (1,)."""
    return torch.arange(count.long()[0]).double()  # type: ignore[call-overload]


def _to_fixed_point(weights: Tensor) -> Tensor:
    return (weights * _OPENCV_FIXED_POINT_SCALE).round().int()


def _shift_right(values: Any, bits: int) -> Tensor:
    return torch.div(values, 2**bits, rounding_mode="trunc")


def _select_clamped_indices(images: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Return the slices of `images` at `indices` along `axis`, with `indices` clamped to bounds."""
    last_index = get_image_size(images)[axis - 1] - 1
    return images.index_select(
        axis, torch.minimum(indices.double().clamp(min=0), last_index).long()
    )


def _apply_filter(images: Tensor, axis: int, indices: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sums of `images` along `axis`.

    `indices` and `weights` have the shape (target pixels, taps).
    """
    rows = images.transpose(1, 2) if axis == 2 else images  # Gathering rows is faster.
    batch_size, _, length, channels = rows.shape
    taps = (
        _select_clamped_indices(rows, 1, indices.flatten())
        .reshape(batch_size, *indices.shape, -1)
        .to(weights.dtype)
    )
    sums = (weights[:, None] @ taps).reshape(batch_size, -1, length, channels)
    return sums.transpose(1, 2) if axis == 2 else sums


RESAMPLERS: dict[tuple[str, str], Callable[[Tensor, Size], Tensor]] = {
    ("cv2", "bilinear"): _resize_opencv_bilinear,
    ("cv2", "bicubic"): _resize_opencv_bicubic,
    ("pillow", "bilinear"): partial(_resize_pillow, _evaluate_triangle_kernel, 1),
    ("pillow", "bicubic"): partial(_resize_pillow, _evaluate_cubic_kernel, 2),
}
"""Resize functions for (B, H, W, 3) uint8 images, keyed by mmcv's (backend, interpolation)."""
