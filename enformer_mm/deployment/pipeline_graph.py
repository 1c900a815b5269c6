"""A traceable module for a model with an upstream test pipeline, including its resizing."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from enformer_mm.checkpoints.model import TrainedModel
from enformer_mm.components.inference_pipeline import InferencePipeline
from enformer_mm.components.network import load_network
from enformer_mm.components.transforms import ResizeFrame
from enformer_mm.configuration.pipelines import SQUARE_RESIZE_HINT, uses_sliding_window
from enformer_mm.deployment.float32_lowering import Float32Lowering
from enformer_mm.deployment.resampling import (
    RESAMPLERS,
    Size,
    get_image_size,
    make_range,
    make_size,
)
from enformer_mm.errors import UserError

_PROBE_SHAPES = ((96, 128, 3), (700, 500, 3))


class PipelineGraph(nn.Module):
    """A traceable network that applies its config's test transforms to frames of any size."""

    def __init__(self, model: TrainedModel, lowering: Float32Lowering) -> None:
        super().__init__()
        self.network, pipeline = load_network(model), InferencePipeline(model.config)
        load_transform, *self.steps, _ = pipeline.steps.transforms
        shapes = {
            pipeline.compute_pixels(np.zeros(shape, np.uint8)).shape for shape in _PROBE_SHAPES
        }
        self.shape = shapes.pop() if len(shapes) == 1 else None
        """The shape of the network's input, or None if it depends on the frame."""
        self.lowering = lowering if self.shape else _DynamicSizeLowering()
        unsupported_features = [
            feature for transform in self.steps if (feature := _find_unsupported_feature(transform))
        ]
        if load_transform.to_float32:
            unsupported_features.append("to_float32")
        if uses_sliding_window(model.config) and not self.shape:
            unsupported_features.append("windows that slide over any size")
        if unsupported_features:
            raise UserError(
                f"{model.path}: its test pipeline has {' and '.join(unsupported_features)}, "
                f"which ONNX export lacks. {SQUARE_RESIZE_HINT}"
            )
        self.example = torch.zeros(1, *_PROBE_SHAPES[0], dtype=torch.uint8)
        self.axes = {
            "images": ("batch", "height", "width"),
            "probabilities": self.network.output_axes,
        }

    def forward(self, images: Tensor) -> Tensor:
        """Map (B, H, W, 3) uint8 RGB `images` to probabilities."""
        pixels, size = images, images.shape[1:3]
        for transform in self.steps:
            apply_transform = _get_traceable_transform(transform)
            assert apply_transform is not None  # `__init__` rejects other steps.
            pixels = apply_transform(transform, pixels)
        pixels = pixels.permute(0, 3, 1, 2).float()
        if self.shape:
            pixels = pixels.reshape(-1, *self.shape)
        with self.lowering, _AttentionLowering():
            logits = self.network.compute_test_logits(pixels, size)
        return self.network.compute_probabilities(logits, size)


class _DynamicSizeLowering(TorchFunctionMode):
    """The lowering of adaptive pooling, which ONNX lacks, for inputs of dynamic size.

    `Float32Lowering` would store the traced input size as a graph constant.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.adaptive_avg_pool2d or args[1] in (1, (1, 1)):
            return func(*args, **kwargs or {})
        x, size = args
        output_height, output_width = (size, size) if isinstance(size, int) else size
        return (
            _build_pooling_matrix(x.shape[2], output_height)
            @ x
            @ _build_pooling_matrix(x.shape[3], output_width).T
        )


class _AttentionLowering(TorchFunctionMode):
    """The lowering of `nn.MultiheadAttention`, which SegFormer uses, to matrix products.

    The ONNX exporter would otherwise store the token count as a graph constant.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.multi_head_attention_forward:
            return func(*args, **kwargs)
        (
            *inputs,
            embed_dim,
            head_count,
            weight,
            bias,
            key_bias,
            _,
            add_zero_attn,
            _,
            out_weight,
            out_bias,
        ) = args
        unsupported_options = (key_bias, kwargs["attn_mask"], kwargs["key_padding_mask"])
        if (
            add_zero_attn
            or weight is None
            or any(option is not None for option in unsupported_options)
        ):
            return func(*args, **kwargs)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        query, key, value = (  # From (tokens, B, C) to (B, heads, tokens, C / heads).
            F.linear(x, w, b)
            .reshape(-1, x.shape[1], head_count, embed_dim // head_count)
            .permute(1, 2, 0, 3)
            for x, w, b in zip(inputs, weight.chunk(3), biases, strict=True)
        )
        attention = (query * (embed_dim // head_count) ** -0.5 @ key.transpose(2, 3)).softmax(
            dim=-1
        )
        return F.linear(
            (attention @ value).permute(2, 0, 1, 3).flatten(2), out_weight, out_bias
        ), None


def _build_pooling_matrix(length: Any, bin_count: int) -> Tensor:
    """Return the (`bin_count`, `length`) matrix of 1-D adaptive average pooling."""
    indices, bins = torch.arange(length), torch.arange(bin_count)[:, None]
    is_in_bin = ((indices + 1) * bin_count > bins * length) & (
        indices * bin_count < (bins + 1) * length
    )
    return is_in_bin.float() / is_in_bin.float().sum(dim=1, keepdim=True)


def _get_traceable_transform(transform: Any) -> Callable[[Any, Tensor], Tensor] | None:
    """Return the traceable equivalent of `transform`, or None if there is none."""
    if type(transform) is ResizeFrame:
        return _apply_resize_frame
    return _TRACEABLE_TRANSFORMS.get(type(transform).__name__)


def _find_unsupported_feature(transform: Any) -> str | None:
    """Return a description of the feature of `transform` that cannot be exported, or None."""
    if _get_traceable_transform(transform) is None or getattr(transform, "auto_pad", False):
        return f"the step {type(transform).__name__}"
    backend, interpolation = _get_resampler_key(transform)
    return None if (backend, interpolation) in RESAMPLERS else f"{interpolation} resizing"


def _get_resampler_key(transform: Any) -> tuple[str, str]:
    interpolation = getattr(transform, "interpolation", None) or "bilinear"
    return getattr(transform, "backend", "cv2"), interpolation


def _resample_images(transform: Any, images: Tensor, size: Size) -> Tensor:
    return RESAMPLERS[_get_resampler_key(transform)](images, size)


def _apply_resize(transform: Any, images: Tensor) -> Tensor:
    height, width = get_image_size(images)
    if transform.scale:
        size = make_size(*transform.scale[::-1])
    else:
        scale_x, scale_y = transform.scale_factor
        size = (height * scale_y + 0.5).floor(), (width * scale_x + 0.5).floor()
    if transform.keep_ratio:
        factor = torch.minimum(
            torch.maximum(*size) / torch.maximum(height, width),
            torch.minimum(*size) / torch.minimum(height, width),
        )
        size = (height * factor + 0.5).floor(), (width * factor + 0.5).floor()
    return _resample_images(transform, images, size)


def _apply_resize_edge(transform: Any, images: Tensor) -> Tensor:
    height, width = get_image_size(images)
    short_side, long_side = torch.minimum(height, width), torch.maximum(height, width)
    edge = {"short": short_side, "long": long_side, "height": height, "width": width}[
        transform.edge
    ]
    size = (transform.scale * height / edge).floor(), (transform.scale * width / edge).floor()
    return _resample_images(transform, images, size)


def _apply_resize_to_multiple(transform: Any, images: Tensor) -> Tensor:
    height, width = (
        (side_length / transform.size_divisor).ceil() * transform.size_divisor
        for side_length in get_image_size(images)
    )
    return _resample_images(transform, images, (height, width))


def _apply_resize_frame(transform: Any, images: Tensor) -> Tensor:
    pixels = images.permute(0, 3, 1, 2).float()
    return F.interpolate(pixels, (transform.size,) * 2, mode="bilinear").permute(0, 2, 3, 1)


def _crop_centre(images: Tensor, size: Size) -> Tensor:
    for axis, (side_length, crop_length) in enumerate(
        zip(get_image_size(images), size, strict=True), start=1
    ):
        start = ((side_length - crop_length) / 2).float().round().clamp(min=0).double()
        end = torch.minimum((start + crop_length).floor(), side_length)
        images = images.index_select(axis, (start + make_range(end - start)).long())
    return images


def _apply_center_crop(transform: Any, images: Tensor) -> Tensor:
    return _crop_centre(images, make_size(*transform.crop_size[::-1]))


def _apply_efficientnet_crop(transform: Any, images: Tensor) -> Tensor:
    side_length = (
        transform.crop_size
        / (transform.crop_size + transform.crop_padding)
        * torch.minimum(*get_image_size(images))
    )
    return _resample_images(
        transform,
        _crop_centre(images, (side_length, side_length)),
        make_size(transform.crop_size, transform.crop_size),
    )


_TRACEABLE_TRANSFORMS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "Resize": _apply_resize,
    "ResizeEdge": _apply_resize_edge,
    "ResizeToMultiple": _apply_resize_to_multiple,
    "CenterCrop": _apply_center_crop,
    "EfficientNetCenterCrop": _apply_efficientnet_crop,
}
"""Traceable equivalents of upstream transforms, keyed by class name to avoid importing them."""
