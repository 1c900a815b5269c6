"""The building blocks of the EnFormer family."""

import math

import torch.nn.functional as F
from torch import Tensor, nn


class ResidualBlock(nn.Module):
    """The paper's RB: GroupNorm, SiLU and a 3×3 convolution, twice, plus a skip connection."""

    def __init__(self, in_channels: int, out_channels: int, groups: int = 32) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(math.gcd(groups, in_channels), in_channels)
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.norm2 = nn.GroupNorm(math.gcd(groups, out_channels), out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        has_equal_channels = in_channels == out_channels
        self.skip = nn.Identity() if has_equal_channels else nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the residual block to `x`.

        Args:
            x: (B, in_channels, H, W).

        Returns:
            (B, out_channels, H, W).
        """
        y = self.conv1(F.silu(self.norm1(x)))
        return self.conv2(F.silu(self.norm2(y))) + self.skip(x)


def make_residual_block_pair(
    in_channels: int, out_channels: int, groups: int = 32
) -> nn.Sequential:
    """Return the paper's RB²: two residual blocks from `in_channels` to `out_channels`."""
    return nn.Sequential(
        ResidualBlock(in_channels, out_channels, groups),
        ResidualBlock(out_channels, out_channels, groups),
    )


def make_conv_bn(
    in_channels: int,
    out_channels: int,
    kernel: int | tuple[int, int],
    *,
    dilation: int = 1,
    relu: bool = False,
) -> nn.Sequential:
    """Return an `nn.Sequential` of a convolution, BatchNorm and, if `relu` is set, ReLU.

    The convolution has kernel size `kernel`, same padding and no bias.
    """
    rows, columns = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = (rows // 2 * dilation, columns // 2 * dilation)
    return nn.Sequential(
        nn.Conv2d(
            in_channels, out_channels, kernel, padding=padding, dilation=dilation, bias=False
        ),
        nn.BatchNorm2d(out_channels),
        *([nn.ReLU()] if relu else []),
    )


def resize_like(x: Tensor, reference: Tensor, mode: str = "bilinear") -> Tensor:
    """Return `x` resized to the height and width of `reference`, or `x` itself if they match."""
    return (
        x
        if x.shape[-2:] == reference.shape[-2:]
        else F.interpolate(x, reference.shape[-2:], mode=mode)
    )
