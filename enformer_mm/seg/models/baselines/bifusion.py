"""The BiFusion module of TransFuse (Zhang et al., MICCAI 2021)."""

from collections.abc import Sequence

import torch
from mmseg.registry import MODELS
from torch import Tensor, nn

from enformer_mm.seg.models.baselines.attention import ChannelAttention, SpatialAttention
from enformer_mm.seg.models.blocks import ResidualBlock, make_conv_bn, resize_like


class BiFusionBlock(nn.Module):
    """A block that fuses transformer and CNN features by attention and an elementwise product.

    Channel attention applies to the transformer features, spatial attention to the CNN features.
    """

    def __init__(self, transformer_channels: int, convolution_channels: int) -> None:
        super().__init__()
        self.channel_attention = ChannelAttention(transformer_channels, 4)
        self.spatial_attention = SpatialAttention()
        self.from_transformer = make_conv_bn(transformer_channels, convolution_channels, 1)
        self.from_convolution = make_conv_bn(convolution_channels, convolution_channels, 1)
        self.product = make_conv_bn(convolution_channels, convolution_channels, 3, relu=True)
        self.join = ResidualBlock(
            transformer_channels + 2 * convolution_channels, convolution_channels
        )

    def forward(self, transformer: Tensor, convolution: Tensor) -> Tensor:
        """Fuse the `transformer` and `convolution` feature maps of one level.

        Args:
            transformer: (B, transformer_channels, h, w).
            convolution: (B, convolution_channels, h, w).

        Returns:
            (B, convolution_channels, h, w).
        """
        product = self.product(
            self.from_transformer(transformer) * self.from_convolution(convolution)
        )
        attended = [self.channel_attention(transformer), self.spatial_attention(convolution)]
        return self.join(torch.cat([*attended, product], dim=1))


class GatedUpsampling(nn.Module):
    """A block that upsamples a deep feature map and merges it with a gated shallow feature map."""

    def __init__(self, deep_channels: int, shallow_channels: int, out_channels: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            make_conv_bn(deep_channels + shallow_channels, shallow_channels, 1, relu=True),
            make_conv_bn(shallow_channels, 1, 1),
        )
        self.join = ResidualBlock(deep_channels + shallow_channels, out_channels)

    def forward(self, deep: Tensor, shallow: Tensor) -> Tensor:
        """Merge the adjacent levels `deep` and `shallow` at the size of `shallow`.

        Args:
            deep: (B, deep_channels, h / 2, w / 2).
            shallow: (B, shallow_channels, h, w).

        Returns:
            (B, out_channels, h, w).
        """
        deep = resize_like(deep, shallow)
        gate = self.gate(torch.cat([deep, shallow], dim=1)).sigmoid()
        return self.join(torch.cat([deep, gate * shallow], dim=1))


@MODELS.register_module()
class BiFusion(nn.Module):
    """TransFuse's fusion module, for the `fusion` argument of `FusionDecoderHead`.

    Args:
        in_channels: The channels of the transformer's single feature map, then those of the CNN
            encoder's levels, finest first.
        channels: The output channels.
    """

    def __init__(self, in_channels: Sequence[int], channels: int = 64) -> None:
        super().__init__()
        transformer, *levels = in_channels
        widths = [*levels[:-1], transformer]  # Transformer channels at each level.
        finer_indices = range(len(levels) - 1)
        self.enlarge = nn.ModuleList(ResidualBlock(widths[i + 1], widths[i]) for i in finer_indices)
        self.blocks = nn.ModuleList(map(BiFusionBlock, widths, levels, strict=True))
        self.upsample = nn.ModuleList(
            GatedUpsampling(levels[i + 1], levels[i], levels[i] if i else channels)
            for i in finer_indices
        )

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Fuse the transformer's feature map with each CNN level, from coarse to fine.

        Args:
            inputs: One (B, C, h, w) feature map per entry of `in_channels`.

        Returns:
            (B, channels, h, w) at the size of the finest CNN level.
        """
        transformer, *levels = inputs
        x = self.blocks[-1](transformer, levels[-1])
        for i in reversed(range(len(levels) - 1)):
            transformer = self.enlarge[i](resize_like(transformer, levels[i]))
            x = self.upsample[i](x, self.blocks[i](transformer, levels[i]))
        return x
