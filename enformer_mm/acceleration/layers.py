"""Rewrites of generic torch and timm layers."""

from functools import cached_property
from itertools import pairwise

import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

_TYPICAL_TOKEN_COUNT = 256


def unfuse_attention(network: nn.Module) -> None:
    """Set `fused_attn` to False in every timm attention layer of `network`.

    For bfloat16 on the CPU, torch's fused kernel is half as fast as explicit matrix products.
    """
    for layer in network.modules():
        if getattr(layer, "fused_attn", False):
            layer.fused_attn = False  # type: ignore[assignment]


def convert_to_channels_last(network: nn.Module) -> None:
    """Convert the `Conv2d` weights of `network` to channels-last memory format, in place."""
    for layer in network.modules():  # Layer by layer: mmengine's `to` expects a device.
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)


def fold_batch_norms(network: nn.Module) -> None:
    """Fold each `BatchNorm2d` of `network` into the preceding `Conv2d`, in place.

    Applies only to containers known to call their children in registration order.
    """
    for parent in list(network.modules()):
        if type(parent) in (nn.Sequential, BasicBlock, Bottleneck):
            for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
                if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                    setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                    setattr(parent, norm_name, nn.Identity())


def enable_inplace_relu(sequence: nn.Sequential) -> None:
    """Set `inplace` on each ReLU in `sequence` that follows a `Conv2d` or `BatchNorm2d`."""
    layers = [layer for layer in sequence if not isinstance(layer, nn.Identity)]
    for previous_layer, layer in pairwise(layers):
        if type(layer) is nn.ReLU and isinstance(previous_layer, nn.Conv2d | nn.BatchNorm2d):
            layer.inplace = True


class OneDnnLinear(nn.Linear):
    """A linear layer run as a 1×1 oneDNN convolution, twice as fast as torch's BLAS on AMD CPUs."""

    def forward(self, x: Tensor) -> Tensor:
        """Apply the linear layer, through oneDNN if it supports `x`.

        Args:
            x: (..., in_features).

        Returns:
            (..., out_features).
        """
        if not _can_use_onednn(x):
            return super().forward(x)
        pixels = x.reshape(1, 1, -1, self.in_features).contiguous().permute(0, 3, 1, 2)
        y = torch.mkldnn_convolution(
            pixels, self.weight[..., None, None], self.bias, (0, 0), (1, 1), (1, 1), 1
        )
        return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], self.out_features)


class PackedLinear(nn.Linear):
    """A linear layer with frozen weights, which are reordered to oneDNN's layout only once."""

    @cached_property
    def packed_weight(self) -> Tensor:
        """The weight in oneDNN's layout."""
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.detach(), _TYPICAL_TOKEN_COUNT)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the linear layer, with the packed weight if no gradient is needed.

        Args:
            x: (..., in_features).

        Returns:
            (..., out_features).
        """
        if not _can_use_onednn(x) or torch.is_grad_enabled():
            return super().forward(x)
        return torch.ops.mkldnn._linear_pointwise(x, self.packed_weight, self.bias, "none", [], "")


def _can_use_onednn(x: Tensor) -> bool:
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_cpu_enabled()
    return is_float32 and torch.backends.mkldnn.is_available()
