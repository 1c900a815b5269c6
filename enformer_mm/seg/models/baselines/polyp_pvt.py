"""Polyp-PVT: Dong et al., 2021."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from mmseg.registry import MODELS
from torch import Tensor, nn

from enformer_mm.seg.models.base_head import PyramidHead
from enformer_mm.seg.models.baselines.attention import ChannelAttention, SpatialAttention
from enformer_mm.seg.models.baselines.partial_decoder import PartialDecoder
from enformer_mm.seg.models.blocks import make_conv_bn


class SimilarityAggregation(nn.Module):
    """A block that projects pixels onto 4×4 graph nodes, convolves the graph and projects back."""

    def __init__(self, channels: int, width: int = 16) -> None:
        super().__init__()
        self.state = nn.Conv2d(channels, width, 1)
        self.proj = nn.Conv2d(channels, width, 1)
        self.pool = nn.AdaptiveAvgPool2d(6)
        self.mix_nodes = nn.Conv1d(16, 16, 1)
        self.mix_channels = nn.Conv1d(width, width, 1, bias=False)
        self.extend = nn.Conv2d(width, channels, 1, bias=False)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        """Refine the feature map `x` by graph convolution.

        Args:
            x: (B, channels, h, w).
            gate: The weight of each pixel in the graph nodes, (B, 1, h, w).

        Returns:
            (B, channels, h, w).
        """
        proj = self.proj(x)
        anchors = self.pool(proj * gate)[..., 1:-1, 1:-1].flatten(2)
        assignment = (anchors.transpose(1, 2) @ proj.flatten(2)).softmax(dim=1)  # (B, 16, h·w)
        nodes = self.state(x).flatten(2) @ assignment.transpose(1, 2)
        nodes = self.mix_channels(
            self.mix_nodes(nodes.transpose(1, 2)).transpose(1, 2) - nodes
        ).relu()
        return x + self.extend((nodes @ assignment).reshape(proj.shape))


@MODELS.register_module()
class PolypPVTHead(PyramidHead):
    """The head of Polyp-PVT, which sums a coarse and a refined prediction.

    The three deeper levels produce the coarse prediction, and the finest level gates the
    refinement.

    Args:
        in_channels: The channels of the four levels at strides 4 to 32.
        channels: The channels of the decoder.
        **options: `num_classes` and the options of mmseg's `BaseDecodeHead`; see `PyramidHead`.
    """

    def __init__(self, in_channels: Sequence[int], channels: int = 32, **options: Any) -> None:
        super().__init__(in_channels, channels, **options)
        self.attention = nn.Sequential(ChannelAttention(in_channels[0], 16), SpatialAttention())
        self.reduce = nn.ModuleList(make_conv_bn(width, channels, 1) for width in in_channels)
        self.decoder = PartialDecoder(channels, channels)
        self.aggregation = SimilarityAggregation(channels)
        self.coarse_seg = nn.Conv2d(channels, self.out_channels, 1)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Predict the segmentation logits.

        Args:
            inputs: (B, C, h, w) feature maps, from which `in_index` selects the four levels.

        Returns:
            Logits at stride 8, (B, out_channels, H / 8, W / 8).
        """
        coarse, refined = self.compute_supervised_maps(inputs)
        return coarse + refined

    def get_class_layers(self) -> list[nn.Module]:
        """Return the classifier of the coarse prediction."""
        return [self.coarse_seg]

    def compute_supervised_maps(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the coarse and refined logits for `inputs`, each at stride 8.

        Each has shape (B, out_channels, H / 8, W / 8).
        """
        finest_level, *deeper_levels = self._transform_inputs(inputs)
        levels = [self.attention(finest_level), *deeper_levels]
        low_level_features, *deeper_levels = (
            reduce(x) for reduce, x in zip(self.reduce, levels, strict=True)
        )
        x = self.decoder(*deeper_levels)
        low_level_features = F.interpolate(
            low_level_features, x.shape[-2:], mode="bilinear", align_corners=True
        )
        return [
            self.coarse_seg(x),
            self.cls_seg(self.aggregation(x, low_level_features.softmax(dim=1)[:, 1:2])),
        ]
