"""The convolution branch's decoder for CPU inference, without upsampled copies."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from enformer_mm.acceleration.plan import ExecutionMode, ExecutionSettings, register_rewrite
from enformer_mm.acceleration.strips import allocate_feature_map
from enformer_mm.seg.models.convolution_branch import CBDecoder
from enformer_mm.seg.rewrites.upsampled_conv import apply_upsampling_conv


class MemoryEfficientDecoder(CBDecoder):
    """A `CBDecoder` that uses pooled buffers and fuses upsampling with the next convolution."""

    def forward(self, skips: Sequence[Tensor]) -> Tensor:
        """Decode the skip connections `skips` to a feature map at the input resolution.

        Args:
            skips: The (B, C, h, w) output of every step of `CBEncoder`, finest first.

        Returns:
            (B, widths[0], H, W).
        """
        x = self.bottom(skips[-1])
        for (block, *upsampling), skip in zip(cast(Any, self.steps), reversed(skips), strict=True):
            concat_buffer = allocate_feature_map(x, x.shape[1] + skip.shape[1], x.shape[2])
            x = block(torch.cat([x, skip], dim=1, out=concat_buffer))
            if upsampling:
                x = apply_upsampling_conv(
                    x, upsampling[-1].weight, upsampling[-1].bias, 2, use_pool=True
                )
        return x


@register_rewrite(CBDecoder)
def _rewrite_decoder(decoder: CBDecoder, settings: ExecutionSettings) -> None:
    if settings.mode is ExecutionMode.INFERENCE and settings.eager_on_cpu:
        decoder.__class__ = MemoryEfficientDecoder
