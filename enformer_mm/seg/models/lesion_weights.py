"""Per-pixel loss weights that balance small lesions against large ones."""

from typing import Any

import cv2
import numpy as np
import torch
from mmseg.registry import TASK_UTILS
from mmseg.structures import BasePixelSampler
from torch import Tensor


@TASK_UTILS.register_module()
class LesionWeights(BasePixelSampler):
    """A pixel sampler that weights a lesion by √k if it has 1/k of the largest lesion's area.

    The weight map is dilated, because the loss would otherwise favour oversized masks.

    Args:
        context: The decode head, which mmseg supplies.
        most: The upper bound of the weight, which limits the effect of very small mask components.
    """

    def __init__(self, context: Any, most: float = 6.0) -> None:
        self.context, self.max_weight = context, most

    def sample(self, seg_logit: Tensor, seg_label: Tensor) -> Tensor:
        """Compute the loss weight of each pixel.

        Args:
            seg_logit: Logits, (B, C, H, W). Only their device is used.
            seg_label: Class indices, (B, 1, H, W).

        Returns:
            Weights, (B, H, W).
        """
        lesions = (seg_label[:, 0] > 0) & (seg_label[:, 0] != self.context.ignore_index)
        weights = np.stack([self._compute_weights(mask) for mask in lesions.byte().cpu().numpy()])
        return torch.from_numpy(weights).to(seg_logit.device)

    def _compute_weights(self, mask: np.ndarray) -> np.ndarray:
        _, labels, stats, _ = cv2.connectedComponentsWithStats(mask)
        areas = stats[1:, cv2.CC_STAT_AREA]
        lesion_weights = np.sqrt(areas.max(initial=0) / areas).clip(max=self.max_weight)
        kernel = np.ones((len(mask) // 24 | 1,) * 2, np.uint8)
        return cv2.dilate(
            np.array([1, *lesion_weights], np.float32)[np.asarray(labels, int)], kernel
        )
