"""Losses for one sigmoid channel or any number of softmax channels."""

import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from torch import Tensor, nn

from enformer_mm.seg.models.classes import split_logits

CLASS_LOSS_WEIGHT = 0.25
_SPATIAL_AXES = (-2, -1)
type CaseCount = Tensor | int
"""The number of (image, class) pairs that a loss averages over."""


class OverlapLoss(nn.Module):
    """The base class of losses that add cross-entropy to an overlap term.

    Subclasses define the binary loss in `combine_terms`. With several classes, each class present
    in an image is a separate binary case: lesion versus background, excluding the pixels of other
    classes. A large instrument therefore does not outweigh a small polyp, and class uncertainty
    does not penalize the mask. Classification is a second term.
    """

    def __init__(self, loss_weight: float, loss_name: str, class_loss_weight: float) -> None:
        super().__init__()
        self.loss_weight, self.loss_name = loss_weight, loss_name
        self.class_loss_weight = class_loss_weight

    def forward(
        self, logits: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = 255
    ) -> Tensor:
        """Compute the loss.

        Args:
            logits: (B, C, H, W), with one sigmoid channel or C softmax channels.
            target: Class indices, (B, H, W).
            weight: Per-pixel weights, (B, H, W), or None.
            ignore_index: The value of `target` that marks pixels to exclude.

        Returns:
            The scalar loss, multiplied by `loss_weight`.
        """
        lesion_logits, class_logits = split_logits(logits.float())
        valid = target != ignore_index
        pixel_weight = (valid if weight is None else valid * weight).float()[:, None]
        target = (target * valid)[:, None]
        target_mask = (target > 0).float()
        cross_entropy = F.binary_cross_entropy_with_logits(
            lesion_logits, target_mask, reduction="none"
        )
        if class_logits is None:
            loss = self.combine_terms(
                cross_entropy, lesion_logits.sigmoid(), target_mask, pixel_weight, len(target_mask)
            )
            return self.loss_weight * loss
        class_indices = torch.arange(1, 1 + class_logits.shape[1], device=target.device).view(
            -1, 1, 1
        )
        class_masks = (target == class_indices).float()
        is_present = class_masks.amax(_SPATIAL_AXES, keepdim=True)
        # An image without lesions also counts as one case.
        case_mask = is_present + (class_indices == 1) * (1 - is_present.amax(dim=1, keepdim=True))
        pixel_weight = pixel_weight * case_mask * (class_masks + 1 - target_mask)
        loss = self.combine_terms(
            cross_entropy, lesion_logits.sigmoid(), class_masks, pixel_weight, case_mask.sum()
        )
        loss = loss + self.class_loss_weight * _compute_class_cross_entropy(
            class_logits, class_masks * pixel_weight
        )
        return self.loss_weight * loss

    def combine_terms(
        self,
        cross_entropy: Tensor,
        probabilities: Tensor,
        target_mask: Tensor,
        weight: Tensor,
        case_count: CaseCount,
    ) -> Tensor:
        """Return the binary loss, averaged over `case_count` cases.

        `cross_entropy` and `probabilities` are (B, 1, H, W). `target_mask` and `weight` are
        (B, K, H, W), and `weight` is zero outside the cases.
        """
        raise NotImplementedError


def _compute_class_cross_entropy(logits: Tensor, class_masks: Tensor) -> Tensor:
    """Return the cross-entropy of `logits` for `class_masks`, averaged over cases, not pixels.

    Each of the n cases of one class in a batch has weight 1/√n. This upweights a rare class less
    than a weight of 1/n, which would bias uncertain lesions towards that class.
    """
    areas = class_masks.sum(_SPATIAL_AXES)
    entropies = -(logits.log_softmax(dim=1) * class_masks).sum(_SPATIAL_AXES) / areas.clamp(
        min=1e-6
    )
    is_present = (areas > 0).float()
    weights = is_present * is_present.sum(dim=0).clamp(min=1).rsqrt()
    return (entropies * weights).sum() / weights.sum().clamp(min=1)


@MODELS.register_module()
class DiceBCELoss(OverlapLoss):
    """A weighted sum of binary cross-entropy and per-image soft Dice loss.

    Args:
        smooth: The constant added to the numerator and denominator of the Dice ratio.
        dice_on_empty: Whether images without a lesion contribute to the Dice term.
        loss_weight: The factor applied to the whole loss.
        loss_name: The key of the loss. mmengine optimizes only keys that contain 'loss'.
        entropy_on_empty: Whether images without a lesion contribute to the cross-entropy. If this
            and `dice_on_empty` are both False, the loss trains only localization, and a presence
            output must predict whether there is a polyp.
        entropy_share: The cross-entropy weight; the Dice weight is `1 - entropy_share`. Smaller
            values give probabilities closer to 0 and 1.
        class_loss_weight: With several classes, the weight of the classification term.
    """

    def __init__(
        self,
        smooth: float = 0.7,
        dice_on_empty: bool = True,
        loss_weight: float = 1.0,
        loss_name: str = "loss_dice_bce",
        entropy_on_empty: bool = True,
        entropy_share: float = 0.5,
        class_loss_weight: float = CLASS_LOSS_WEIGHT,
    ) -> None:
        super().__init__(loss_weight, loss_name, class_loss_weight)
        self.smooth, self.dice_on_empty = smooth, dice_on_empty
        self.entropy_on_empty, self.entropy_share = entropy_on_empty, entropy_share

    def combine_terms(
        self,
        cross_entropy: Tensor,
        probabilities: Tensor,
        target_mask: Tensor,
        weight: Tensor,
        case_count: CaseCount,
    ) -> Tensor:
        """Return the scalar weighted sum of the mean `cross_entropy` and the mean Dice loss."""
        intersection = (probabilities * target_mask * weight).sum(_SPATIAL_AXES)
        total = ((probabilities + target_mask) * weight).sum(_SPATIAL_AXES)
        smooth = max(self.smooth, 1e-12)  # An absent class must have Dice 1, not 0/0.
        dice_loss = 1 - (2 * intersection + smooth) / (total + smooth)
        if not self.dice_on_empty:
            dice_loss = dice_loss * (target_mask.sum(_SPATIAL_AXES) > 0)
        if not self.entropy_on_empty:
            weight = weight * (target_mask.sum((1, *_SPATIAL_AXES), keepdim=True) > 0)
        mean_entropy = (cross_entropy * weight).sum() / weight.sum().clamp(min=1)
        mean_dice = dice_loss.sum() / case_count
        return self.entropy_share * mean_entropy + (1 - self.entropy_share) * mean_dice


@MODELS.register_module()
class StructureLoss(OverlapLoss):
    """PraNet's loss: cross-entropy plus IoU loss, both weighted up to sixfold near boundaries.

    Args:
        loss_weight: The factor applied to the whole loss.
        loss_name: The key of the loss. mmengine optimizes only keys that contain 'loss'.
        class_loss_weight: With several classes, the weight of the classification term.
    """

    def __init__(
        self,
        loss_weight: float = 1.0,
        loss_name: str = "loss_structure",
        class_loss_weight: float = CLASS_LOSS_WEIGHT,
    ) -> None:
        super().__init__(loss_weight, loss_name, class_loss_weight)

    def combine_terms(
        self,
        cross_entropy: Tensor,
        probabilities: Tensor,
        target_mask: Tensor,
        weight: Tensor,
        case_count: CaseCount,
    ) -> Tensor:
        """Return the boundary-weighted `cross_entropy` plus IoU loss, averaged over the cases."""
        # A separable 31×31 box filter.
        local_mean = F.avg_pool2d(
            F.avg_pool2d(target_mask, (31, 1), 1, (15, 0)), (1, 31), 1, (0, 15)
        )
        weight = weight * (1 + 5 * torch.abs(local_mean - target_mask))
        cross_entropy = (cross_entropy * weight).sum(_SPATIAL_AXES) / weight.sum(
            _SPATIAL_AXES
        ).clamp(min=1)
        intersection = (probabilities * target_mask * weight).sum(_SPATIAL_AXES)
        union = ((probabilities + target_mask) * weight).sum(_SPATIAL_AXES) - intersection
        return (cross_entropy + 1 - (intersection + 1) / (union + 1)).sum() / case_count
