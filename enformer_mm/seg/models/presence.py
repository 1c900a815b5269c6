"""Frame-level prediction of whether the segmented region is a polyp."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PresenceGate(nn.Module):
    """A module that predicts one polyp presence logit per frame, pooled over the predicted mask."""

    def __init__(self, in_channels: int, channels: int = 128) -> None:
        super().__init__()
        self.judge = nn.Sequential(
            nn.Conv2d(in_channels, channels, 1), nn.GELU(), nn.Conv2d(channels, 1, 1)
        )

    def forward(self, features: Tensor, mask_logits: Tensor) -> Tensor:
        """Predict whether each frame contains a polyp.

        Args:
            features: (B, in_channels, h, w).
            mask_logits: The lesion logits, (B, 1, H, W).

        Returns:
            One logit per frame, (B, 1, 1, 1).
        """
        pixel_logits = F.interpolate(self.judge(features), mask_logits.shape[-2:], mode="bilinear")
        return _compute_masked_mean(pixel_logits, mask_logits).view(-1, 1, 1, 1)


def compute_presence_loss(
    presence: Tensor, mask_logits: Tensor, target: Tensor, ignored: Tensor, false_alarm_cost: float
) -> Tensor:
    """Return the binary cross-entropy of the `presence` logits, for a (B, H, W) `target`.

    Negative frames are weighted by `false_alarm_cost`. The fraction of `mask_logits` on `ignored`
    pixels is not known to be a false positive, so it is not penalized.
    """
    has_lesion = ((target > 0) & ~ignored).flatten(1).any(dim=1).float()
    ignored_mask = F.interpolate(
        ignored[:, None].float(), mask_logits.shape[-2:], mode="nearest-exact"
    )
    negative_weight = (1 - has_lesion) * (1 - _compute_masked_mean(ignored_mask, mask_logits))
    frame_weight = has_lesion + false_alarm_cost * negative_weight
    return F.binary_cross_entropy_with_logits(presence.flatten().float(), has_lesion, frame_weight)


def _compute_masked_mean(values: Tensor, mask_logits: Tensor) -> Tensor:
    """Return each frame's mean of `values`, weighted by sigmoid(`mask_logits`), as (B,)."""
    weights = F.logsigmoid(mask_logits.detach().float()).flatten(1).softmax(dim=1)
    return (values.flatten(1) * weights).sum(dim=1)


def compute_joint_logits(first_logits: Tensor, second_logits: Tensor) -> Tensor:
    """Return the logit of sigmoid(`first_logits`) · sigmoid(`second_logits`)."""
    return -torch.stack(
        torch.broadcast_tensors(-first_logits, -second_logits, -first_logits - second_logits)
    ).logsumexp(dim=0)
