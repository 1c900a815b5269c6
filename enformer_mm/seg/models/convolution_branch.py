"""The convolution branch (CB) of FCBFormer and EnFormer: a U-Net of residual blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from mmseg.registry import MODELS
from torch import Tensor, nn

from enformer_mm.components.channels import Encoder
from enformer_mm.errors import UserError
from enformer_mm.seg.models.blocks import ResidualBlock, make_residual_block_pair

WIDTHS = (32, 32, 64, 64, 128, 128)
STEPS_PER_LEVEL = 3


def _compute_layer_out_channels(widths: Sequence[int]) -> list[int]:
    """Return the output channels of each encoder step, three per entry of `widths`."""
    entry_widths = [widths[0], *widths[:-1]]
    return [
        step_width
        for entry_width, width in zip(entry_widths, widths, strict=True)
        for step_width in (entry_width, width, width)
    ]


@MODELS.register_module()
class CBEncoder(Encoder):
    """The encoder of the convolution branch, by default with six levels at strides 1 to 32.

    Each level is a 3×3 convolution, strided after the first level, and two residual blocks.

    Args:
        in_channels: The channels of the input image.
        widths: The output channels of each level.
        out_indices: The indices of the levels to return. The default yields 64, 64, 128 and 128
            channels at strides 4, 8, 16 and 32.
        groups: The number of GroupNorm groups, reduced where needed to divide the channels.
        with_cp: Whether `EnformerRunner` recomputes activations in the backward pass.
        init_cfg: mmengine's initialization config.
    """

    def __init__(
        self,
        in_channels: int = 3,
        widths: Sequence[int] = WIDTHS,
        out_indices: Sequence[int] = (2, 3, 4, 5),
        groups: int = 32,
        with_cp: bool = False,
        init_cfg: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        if not out_indices or max(out_indices) >= len(widths):
            raise UserError(
                f"CBEncoder got out_indices={out_indices}, but needs at least one index, "
                f"each below {len(widths)}, the length of widths."
            )
        self.widths, self.out_indices, self.with_cp = widths, out_indices, with_cp
        self.out_channels = [widths[level] for level in out_indices]
        self.steps = nn.ModuleList()
        # Levels after the last output would be unused parameters, which DDP rejects.
        for index, width in enumerate(_compute_layer_out_channels(widths[: max(out_indices) + 1])):
            if index % STEPS_PER_LEVEL:
                self.steps.append(ResidualBlock(in_channels, width, groups))
            else:
                self.steps.append(nn.Conv2d(in_channels, width, 3, 2 if index else 1, padding=1))
            in_channels = width

    def forward(self, x: Tensor, with_skips: bool = False) -> Any:
        """Extract the feature pyramid.

        Args:
            x: Normalised images, (B, in_channels, H, W).
            with_skips: Whether to also return the skip connections that `CBDecoder` needs.

        Returns:
            A tuple with one (B, widths[i], H / 2**i, W / 2**i) feature map per `i` in
            `out_indices`. With `with_skips`, a pair of that tuple and the list of every step's
            output.
        """
        levels, skips = [], []
        for index, step in enumerate(self.steps, start=1):
            x = step(x)
            if with_skips:
                skips.append(x)
            if index % STEPS_PER_LEVEL == 0:
                levels.append(x)
        outputs = tuple(levels[level] for level in self.out_indices)
        return (outputs, skips) if with_skips else outputs


@MODELS.register_module()
class CBDecoder(nn.Module):
    """The U-Net decoder of the convolution branch.

    Args:
        widths: The `widths` of the `CBEncoder`. `EnsembleSegmentor` supplies them.
    """

    def __init__(self, widths: Sequence[int] = WIDTHS) -> None:
        super().__init__()
        self.out_channels, channels = widths[0], widths[-1]
        self.bottom = make_residual_block_pair(channels, channels)
        self.steps = nn.ModuleList()
        for index, skip_width in reversed(list(enumerate(_compute_layer_out_channels(widths)))):
            width = widths[index // STEPS_PER_LEVEL]
            step = nn.Sequential(ResidualBlock(channels + skip_width, width))
            if index and index % STEPS_PER_LEVEL == 0:
                step.extend([nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)])
            self.steps.append(step)
            channels = width

    def forward(self, skips: Sequence[Tensor]) -> Tensor:
        """Decode the skip connections `skips` to a feature map at the input resolution.

        Args:
            skips: The (B, C, h, w) output of every step of `CBEncoder`, finest first.

        Returns:
            (B, widths[0], H, W).
        """
        x = self.bottom(skips[-1])
        for step, skip in zip(self.steps, reversed(skips), strict=True):
            x = step(torch.cat([x, skip], dim=1))
        return x
