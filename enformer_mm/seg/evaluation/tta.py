"""Flip TTA for segmentors."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.structures import PixelData
from mmseg.registry import MODELS

from enformer_mm.components.tta import FlipTTA
from enformer_mm.postprocessing.resize import FLIPS


@MODELS.register_module()
class SegFlipTTA(FlipTTA):
    """A test-time augmentation wrapper that averages a segmentor's probabilities over four flips.

    Args:
        module: The segmentor, or its config.
        data_preprocessor: Unused. The segmentor's own data preprocessor runs on each flip.
    """

    def merge_preds(self, data_samples_list: Sequence[Sequence[Any]]) -> list[Any]:
        """Undo each view's flip and average the probabilities.

        Args:
            data_samples_list: For each image, one data sample per flip, with (C, H, W)
                `seg_logits`.

        Returns:
            One data sample per image, with (C, H, W) `seg_logits` and (1, H, W) `pred_sem_seg`.
        """
        for views in data_samples_list:
            maps = torch.stack(
                [view.seg_logits.data.flip(axes) for view, axes in zip(views, FLIPS, strict=True)]
            )
            if maps.shape[1] == 1:  # Already probabilities.
                merged = maps.mean(dim=0)
                labels = (merged > self.module.decode_head.threshold).to(merged)
            else:
                merged = maps.softmax(dim=1).mean(dim=0).clamp(min=1e-12).log()
                labels = merged.argmax(dim=0, keepdim=True)
            views[0].seg_logits, views[0].pred_sem_seg = (
                PixelData(data=merged),
                PixelData(data=labels),
            )
        return [views[0] for views in data_samples_list]
