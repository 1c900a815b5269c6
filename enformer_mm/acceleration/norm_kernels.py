"""Triton kernels for SiLU(GroupNorm(x)) and its gradients on channels-last feature maps.

torch's CUDA GroupNorm casts such a map to float32 and transposes it, and the next convolution
undoes both. Here each pass is three launches: per-channel sums, per-group coefficients, and one
elementwise kernel that applies the coefficients.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_PIXELS, TILE_CHANNELS = tl.constexpr(128), tl.constexpr(32)
"""The number of pixels and of channels in one tile."""
MAX_CHUNKS = tl.constexpr(256)
"""The maximum number of programs among which an image's pixels are divided."""


class GroupNormSiLU(torch.autograd.Function):
    """The autograd function of fused GroupNorm and SiLU."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, dtype: Any
    ) -> Tensor:
        """Compute SiLU(GroupNorm(x)).

        Args:
            ctx: The autograd context.
            x: (B, C, H, W).
            weight: GroupNorm's scale, (C,).
            bias: GroupNorm's shift, (C,).
            groups: The number of groups.
            eps: The constant added to the variance.
            dtype: The output's dtype.

        Returns:
            (B, C, H, W), channels-last.
        """
        x = x.contiguous(memory_format=torch.channels_last)
        # Rows: scale, shift, mean, 1/std.
        coefficients = x.new_empty(4, *x.shape[:2], dtype=torch.float32)
        _launch_group_kernel(
            _compute_group_statistics, x, None, coefficients, groups, weight, bias, eps
        )
        ctx.save_for_backward(x, weight, coefficients)
        ctx.groups = groups
        return _launch_tile_kernel(x, None, coefficients, None, torch.empty_like(x, dtype=dtype))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `x`, `weight` and `bias`."""
        x, weight, coefficients = ctx.saved_tensors
        grad = grad.contiguous(memory_format=torch.channels_last)
        # Rows: the coefficient of x and the constant in x's gradient; weight and bias gradients.
        grad_terms = torch.empty_like(coefficients)
        _launch_group_kernel(
            _compute_group_gradients, x, grad, coefficients, ctx.groups, weight, grad_terms
        )
        x_grad = _launch_tile_kernel(x, grad, coefficients, grad_terms, torch.empty_like(x))
        return x_grad, *grad_terms[2:].sum(dim=1), None, None, None


def _compute_tiling(x: Tensor) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """Return the launch grid for `x`, and (pixels per image, pixels per program, channels)."""
    batch_size, channels, height, width = x.shape
    pixel_count = height * width
    chunk_size = triton.cdiv(pixel_count, MAX_CHUNKS.value * TILE_PIXELS.value) * TILE_PIXELS.value
    grid = (
        triton.cdiv(channels, TILE_CHANNELS.value),
        triton.cdiv(pixel_count, chunk_size),
        batch_size,
    )
    return grid, (pixel_count, chunk_size, channels)


def _launch_group_kernel(
    kernel: Any,
    x: Tensor,
    grad: Tensor | None,
    coefficients: Tensor,
    groups: int,
    *kernel_arguments: Any,
) -> None:
    """Sum each channel of `x`, then launch `kernel` with one program per group and image."""
    grid, (pixel_count, chunk_size, channels) = _compute_tiling(x)
    sums, width = coefficients.new_empty(len(x), grid[1], 2, channels), channels // groups
    _sum_channels[grid](x, grad, coefficients, sums, pixel_count, chunk_size, channels)
    sizes = grid[1], width, float(pixel_count * width), max(triton.next_power_of_2(width), 8)
    kernel[groups, len(x)](sums, coefficients, *kernel_arguments, *sizes)


def _launch_tile_kernel(
    x: Tensor, grad: Tensor | None, coefficients: Tensor, grad_terms: Tensor | None, out: Tensor
) -> Tensor:
    """Launch the elementwise kernel, the backward one if `grad` is set, and return `out`."""
    grid, sizes = _compute_tiling(x)
    _apply_coefficients[grid](x, grad, coefficients, grad_terms, out, *sizes)
    return out


@triton.jit
def _sum_channels(
    x: tl.tensor, grad: tl.tensor, coefficients: tl.tensor, sums: tl.tensor,
    pixel_count: int, chunk_size: int, channels: int,
) -> None:  # fmt: skip
    """Store each channel's Σx and Σx² in `sums`.

    With `grad`, store Σg and Σgx instead, where g is the gradient of the SiLU's input.
    """
    first_sum = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    second_sum = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    if grad is not None:
        scale, shift = _load_coefficients(coefficients, channels)
    for start in range(0, chunk_size, TILE_PIXELS):
        offset, mask = _compute_tile_offsets(start, pixel_count, chunk_size, channels)
        values = tl.load(x + offset, mask, 0.0).to(tl.float32)
        factor = values
        if grad is not None:
            factor = tl.load(grad + offset, mask, 0.0) * _compute_silu_derivative(
                values * scale + shift
            )
        first_sum += factor
        second_sum += factor * values
    channel = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    pointer = (
        sums + (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * 2 * channels + channel
    )
    tl.store(pointer, tl.sum(first_sum, 0), channel < channels)
    tl.store(pointer + channels, tl.sum(second_sum, 0), channel < channels)


@triton.jit(do_not_specialize=["chunk_count", "width"])
def _compute_group_statistics(
    sums: tl.tensor, coefficients: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: float,
    chunk_count: int, width: int, element_count: float, block_size: tl.constexpr,
) -> None:  # fmt: skip
    """Store each channel's scale, shift, group mean and 1/std in `coefficients`."""
    first_sum, second_sum, channel, mask, offset, row_stride = _reduce_group_sums(
        sums, chunk_count, width, block_size
    )
    mean = tl.sum(first_sum) / element_count
    inverse_std = 1 / tl.sqrt(
        tl.maximum(tl.sum(second_sum) / element_count - mean * mean, 0.0) + eps
    )
    scale = tl.load(weight + channel, mask) * inverse_std
    tl.store(coefficients + offset, scale, mask)
    tl.store(coefficients + offset + row_stride, tl.load(bias + channel, mask) - mean * scale, mask)
    tl.store(coefficients + offset + 2 * row_stride, mean, mask)
    tl.store(coefficients + offset + 3 * row_stride, inverse_std, mask)


@triton.jit(do_not_specialize=["chunk_count", "width"])
def _compute_group_gradients(
    sums: tl.tensor, coefficients: tl.tensor, weight: tl.tensor, grad_terms: tl.tensor,
    chunk_count: int, width: int, element_count: float, block_size: tl.constexpr,
) -> None:  # fmt: skip
    """Store the coefficients of the input gradient and the parameter gradients in `grad_terms`."""
    bias_grad, second_sum, channel, mask, offset, row_stride = _reduce_group_sums(
        sums, chunk_count, width, block_size
    )
    mean = tl.load(coefficients + offset + 2 * row_stride, mask, 0.0)
    inverse_std = tl.load(coefficients + offset + 3 * row_stride, mask, 0.0)
    weight_grad = (second_sum - mean * bias_grad) * inverse_std
    scaled_weight = tl.load(weight + channel, mask, 0.0) / element_count
    factor = -inverse_std * inverse_std * tl.sum(scaled_weight * weight_grad)
    tl.store(grad_terms + offset, factor, mask)
    tl.store(
        grad_terms + offset + row_stride,
        -inverse_std * tl.sum(scaled_weight * bias_grad) - factor * mean,
        mask,
    )
    tl.store(grad_terms + offset + 2 * row_stride, weight_grad, mask)
    tl.store(grad_terms + offset + 3 * row_stride, bias_grad, mask)


@triton.jit
def _apply_coefficients(
    x: tl.tensor, grad: tl.tensor, coefficients: tl.tensor, grad_terms: tl.tensor, out: tl.tensor,
    pixel_count: int, chunk_size: int, channels: int,
) -> None:  # fmt: skip
    """Store the activation in `out`, or the input gradient if `grad` is set."""
    scale, shift = _load_coefficients(coefficients, channels)
    if grad is not None:
        factor, constant = _load_coefficients(grad_terms, channels)
    for start in range(0, chunk_size, TILE_PIXELS):
        offset, mask = _compute_tile_offsets(start, pixel_count, chunk_size, channels)
        values = tl.load(x + offset, mask, 0.0).to(tl.float32)
        normed = values * scale + shift
        if grad is None:
            result = normed * tl.sigmoid(normed)
        else:
            normed_grad = tl.load(grad + offset, mask, 0.0) * _compute_silu_derivative(normed)
            result = normed_grad * scale + values * factor + constant
        tl.store(out + offset, result, mask)


@triton.jit
def _compute_tile_offsets(start: int, pixel_count: int, chunk_size: int, channels: int) -> tuple:
    """Return the feature map offsets of the tile at pixel `start`, and their in-bounds mask."""
    pixel = tl.program_id(1) * chunk_size + start + tl.arange(0, TILE_PIXELS)[:, None]
    channel = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    offset = (tl.program_id(2).to(tl.int64) * pixel_count + pixel) * channels + channel
    return offset, (pixel < pixel_count) & (channel < channels)


@triton.jit
def _load_coefficients(coefficients: tl.tensor, channels: int) -> tuple:
    """Return the program's channels from the first two rows of the (4, B, C) `coefficients`."""
    channel = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    pointer, mask = coefficients + tl.program_id(2) * channels + channel, channel < channels
    return tl.load(pointer, mask, 0.0), tl.load(pointer + tl.num_programs(2) * channels, mask, 0.0)


@triton.jit
def _reduce_group_sums(
    sums: tl.tensor, chunk_count: int, width: int, block_size: tl.constexpr
) -> tuple:
    """Reduce `sums` over `chunk_count` chunks for the program's group and image.

    Return the two per-channel sums, the channel indices, their mask, offsets and the row stride.
    """
    channels, image_index = tl.num_programs(0) * width, tl.program_id(1)
    channel, mask = (
        tl.program_id(0) * width + tl.arange(0, block_size),
        tl.arange(0, block_size) < width,
    )
    chunk = tl.arange(0, MAX_CHUNKS)[:, None]
    pointer, chunk_mask = (
        sums + (image_index * chunk_count + chunk) * 2 * channels + channel,
        (chunk < chunk_count) & mask,
    )
    first_sum, second_sum = (
        tl.load(pointer, chunk_mask, 0.0),
        tl.load(pointer + channels, chunk_mask, 0.0),
    )
    offset, row_stride = image_index * channels + channel, tl.num_programs(1) * channels
    return tl.sum(first_sum, 0), tl.sum(second_sum, 0), channel, mask, offset, row_stride


@triton.jit
def _compute_silu_derivative(x: tl.tensor) -> tl.tensor:
    gate = tl.sigmoid(x)
    return gate * (1 + x * (1 - gate))
