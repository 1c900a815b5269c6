"""Trace-time replacement of operations that ONNX lacks, or runs slowly, by equivalent ones."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from enformer_mm.acceleration.strips import compute_scale_and_shift

MIN_CONV_CHANNELS = 16
"""The channel block size of ONNX Runtime's convolution kernels."""
_SMALL_MAP = 2**17
"""The maximum element count of a feature map whose GroupNorm is faster without lowering."""


class Float32Lowering(TorchFunctionMode):
    """The lowering for float32 ONNX Runtime, whose layout between convolutions is NCHW."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lowered = self.lower_call(func, args, kwargs or {})
        return func(*args, **kwargs or {}) if lowered is None else lowered

    def lower_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Return `func(*args, **kwargs)` in lowered operations, or None if no rule applies."""
        if func is F.adaptive_avg_pool2d and args[1] not in (1, (1, 1)):
            return _compute_average_pool(args[0], args[1])
        if func is F.interpolate and kwargs["mode"] == "area":
            return _compute_average_pool(args[0], kwargs["size"])
        if func is F.interpolate and kwargs["antialias"]:
            # A ViT's position embedding, resized to the input size, is the same for every image.
            return to_constant(func(*args, **kwargs))
        if func is Tensor.softmax and args[0].ndim == 4 and kwargs.get("dim") == 2:
            # CoaT's softmax over tokens, which ONNX Runtime would transpose to the last axis.
            exponentials = (args[0] - args[0].amax(dim=2, keepdim=True)).exp()
            return exponentials / exponentials.sum(dim=2, keepdim=True)
        if func is F.group_norm and kwargs["weight"] is not None and _is_large_feature_map(args[0]):
            return self.lower_group_norm(*args, **kwargs)
        if (
            func is F.conv2d
            and len(args) == 3
            and _is_narrow_pointwise_kernel(args[1])
            and not any(kwargs.values())
        ):
            return self.lower_pointwise_conv(args[0], args[1].flatten(1), args[2])
        return None

    def lower_group_norm(self, x: Tensor, groups: int, **affine: Any) -> Tensor:
        """Return the GroupNorm of the (B, C, H, W) tensor `x` with `groups` groups.

        The reduction has two stages for precision. Dot products avoid allocating `x * x`.
        """
        channels, height, width = get_static_shape(x)
        block_height = math.gcd(height, 8)
        blocks = x.reshape(-1, channels, height // block_height, 1, block_height * width)
        mean, mean_square = (
            sums.sum(dim=2) / (height * width)
            for sums in (blocks.sum(dim=4), blocks @ blocks.transpose(3, 4))
        )
        scale, shift = compute_scale_and_shift(mean, mean_square, groups, **affine)
        return x * scale + shift

    def lower_pointwise_conv(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        """Return the 1×1 convolution of (B, C, H, W) `x` as a product with (C', C) `matrix`."""
        channels, height, width = get_static_shape(x)
        output = matrix.expand(x.shape[0], -1, -1) @ x.reshape(-1, channels, height * width)
        output = output.reshape(-1, int(matrix.shape[0]), height, width)
        return output if bias is None else output + bias[:, None, None]


def get_static_shape(x: Tensor) -> tuple[int, ...]:
    """Return the shape of `x` without the batch size, as constants of the trace."""
    return tuple(map(int, x.shape[1:]))


def to_constant(x: Tensor) -> Tensor:
    """Return `x` as a constant of the trace, without the operations that produced it."""
    return torch.from_numpy(x.detach().numpy())


def _is_large_feature_map(x: Tensor) -> bool:
    return x.ndim == 4 and math.prod(get_static_shape(x)) > _SMALL_MAP


def _is_narrow_pointwise_kernel(kernel: Tensor) -> bool:
    return kernel.shape[0] < MIN_CONV_CHANNELS and kernel.shape[2:] == (1, 1)


def _compute_average_pool(x: Tensor, size: Any) -> Tensor:
    output_height, output_width = (size, size) if isinstance(size, int) else size
    return (
        _build_pooling_matrix(int(x.shape[2]), output_height)
        @ x
        @ _build_pooling_matrix(int(x.shape[3]), output_width).T
    )


def _build_pooling_matrix(length: int, bin_count: int) -> Tensor:
    """Return the (`bin_count`, `length`) matrix of 1-D adaptive average pooling."""
    bins = [
        range(i * length // bin_count, -(-(i + 1) * length // bin_count)) for i in range(bin_count)
    ]
    return torch.tensor(
        [[(j in indices) / len(indices) for j in range(length)] for indices in bins]
    )
