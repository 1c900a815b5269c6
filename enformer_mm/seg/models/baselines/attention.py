"""The channel and spatial attention modules of CBAM (Woo et al., ECCV 2018)."""

import torch
from torch import Tensor, nn


class ChannelAttention(nn.Module):
    """A channel gate computed from the spatial mean and maximum, with reduction ratio `ratio`."""

    def __init__(self, channels: int, ratio: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(channels, channels // ratio, 1, bias=False)
        self.fc2 = nn.Conv2d(channels // ratio, channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Multiply each channel of `x` by its attention weight.

        Args:
            x: (B, channels, H, W).

        Returns:
            (B, channels, H, W).
        """
        mean, maximum = x.mean(dim=(2, 3), keepdim=True), x.amax(dim=(2, 3), keepdim=True)
        return x * self.fc2(self.fc1(mean).relu() + self.fc1(maximum).relu()).sigmoid()


class SpatialAttention(nn.Module):
    """A pixel gate computed by a 7×7 convolution of the mean and maximum over channels."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Multiply each pixel of `x` by its attention weight.

        Args:
            x: (B, C, H, W).

        Returns:
            (B, C, H, W).
        """
        pooled_features = torch.cat(
            [x.mean(dim=1, keepdim=True), x.amax(dim=1, keepdim=True)], dim=1
        )
        return x * self.conv(pooled_features).sigmoid()
