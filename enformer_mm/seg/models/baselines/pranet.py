"""PraNet: Fan et al., MICCAI 2020."""

from collections.abc import Sequence
from typing import Any

import torch
from mmseg.registry import MODELS
from torch import Tensor, nn

from enformer_mm.errors import UserError
from enformer_mm.seg.models.base_head import PyramidHead
from enformer_mm.seg.models.baselines.partial_decoder import PartialDecoder
from enformer_mm.seg.models.blocks import make_conv_bn, resize_like


class ReceptiveFieldBlock(nn.Module):
    """Parallel dilated convolution branches with a residual connection (RFB)."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList([nn.Sequential(make_conv_bn(in_channels, channels, 1))])
        self.branches.extend(
            nn.Sequential(
                make_conv_bn(in_channels, channels, 1),
                make_conv_bn(channels, channels, (1, size)),
                make_conv_bn(channels, channels, (size, 1)),
                make_conv_bn(channels, channels, 3, dilation=size),
            )
            for size in (3, 5, 7)
        )
        self.join = make_conv_bn(4 * channels, channels, 3)
        self.skip = make_conv_bn(in_channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the branches to `x` and merge their outputs.

        Args:
            x: (B, in_channels, h, w).

        Returns:
            (B, channels, h, w).
        """
        return (
            self.join(torch.cat([branch(x) for branch in self.branches], dim=1)) + self.skip(x)
        ).relu()


@MODELS.register_module()
class PraNetHead(PyramidHead):
    """The head of PraNet: a coarse prediction, refined at each level by reverse attention.

    Args:
        in_channels: The channels of the three levels at strides 8, 16 and 32.
        channels: The output channels of each receptive field block.
        **options: `num_classes` and the options of mmseg's `BaseDecodeHead`; see `PyramidHead`.
    """

    def __init__(self, in_channels: Sequence[int], channels: int = 32, **options: Any) -> None:
        if len(in_channels) != 3:
            raise UserError(
                f"PraNetHead got {len(in_channels)} inputs, but needs 3, at strides 8, 16 and 32. "
                "Set its in_index, or the encoder's out_indices."
            )
        super().__init__(in_channels, 3 * channels, **options)
        self.fields = nn.ModuleList(ReceptiveFieldBlock(width, channels) for width in in_channels)
        self.decoder = PartialDecoder(channels, 3 * channels)
        # Width, kernel, number of layers, and the last kernel; shallow to deep.
        branch_specs = ((64, 3, 2, 3), (64, 3, 2, 3), (256, 5, 3, 1))
        self.corrections = nn.ModuleList(
            nn.Sequential(
                make_conv_bn(level_channels, width, 1),
                *(make_conv_bn(width, width, kernel, relu=True) for _ in range(layer_count)),
                make_conv_bn(width, self.out_channels, output_kernel),
            )
            for level_channels, (width, kernel, layer_count, output_kernel) in zip(
                in_channels, branch_specs, strict=True
            )
        )

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Predict the segmentation logits.

        Args:
            inputs: (B, C, h, w) feature maps, from which `in_index` selects the three levels.

        Returns:
            Logits at stride 8, (B, out_channels, H / 8, W / 8).
        """
        return self.compute_supervised_maps(inputs)[-1]

    def get_class_layers(self) -> list[nn.Module]:
        """Return the last layer of each reverse attention branch."""
        return [list(correction.children())[-1] for correction in self.corrections]

    def compute_supervised_maps(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the coarse logits for `inputs`, then the refined logits at strides 32, 16, 8."""
        levels = self._transform_inputs(inputs)
        maps = [
            self.cls_seg(
                self.decoder(*(field(x) for field, x in zip(self.fields, levels, strict=True)))
            )
        ]
        for index in reversed(range(len(levels))):
            prediction = resize_like(maps[-1], levels[index])
            background = (
                1 - prediction.sigmoid()
                if self.out_channels == 1
                else prediction.softmax(dim=1)[:, :1]
            )
            maps.append(prediction + self.corrections[index](background * levels[index]))
        return maps
