"""Multi-scale training, as in PraNet and Polyp-PVT."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.structures import PixelData
from mmseg.models import SegDataPreProcessor
from mmseg.registry import MODELS

from enformer_mm.seg.models.ensemble import SIZE_DIVISOR


@MODELS.register_module()
class MultiScalePreProcessor(SegDataPreProcessor):
    """A data preprocessor that resizes each training batch by a randomly chosen scale.

    Args:
        scales: The candidate scale factors. Sizes are rounded to multiples of 32.
        **options: Passed to `SegDataPreProcessor`.
    """

    def __init__(self, scales: Sequence[float] = (0.75, 1, 1.25), **options: Any) -> None:
        super().__init__(**options)
        self.scales = scales

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        """Preprocess a batch and, in training, resize its images and masks.

        Args:
            data: A batch with B `inputs` of shape (3, H, W), and their `data_samples`.
            training: Whether the batch is for training.

        Returns:
            The batch, with (B, 3, h, w) `inputs` and, in training, (1, h, w) masks.
        """
        data = super().forward(data, training)
        if training:
            scale = self.scales[int(torch.randint(len(self.scales), ()))]
            size = [
                round(side * scale / SIZE_DIVISOR) * SIZE_DIVISOR
                for side in data["inputs"].shape[-2:]
            ]
            data["inputs"] = F.interpolate(data["inputs"], size, mode="bilinear")
            for sample in data["data_samples"]:
                labels = F.interpolate(
                    sample.gt_sem_seg.data[None].float(), size, mode="nearest-exact"
                )
                sample.gt_sem_seg = PixelData(data=labels[0].long())
        return data
