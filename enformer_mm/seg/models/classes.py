"""Multi-class logits, factorized into lesion versus background and the lesion's class."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def split_logits(logits: Tensor) -> tuple[Tensor, Tensor | None]:
    """Split a head's `logits` into (B, 1, H, W) lesion logits and (B, K, H, W) class logits.

    The head has one sigmoid channel, or a softmax over the background and K classes. The class
    logits are None unless K > 1.
    """
    if logits.shape[1] == 1:
        return logits, None
    if logits.shape[1] == 2:
        return logits[:, 1:] - logits[:, :1], None
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits[:, 1:].logsumexp(dim=1, keepdim=True) - logits[:, :1], logits[:, 1:]


def join_logits(lesion_logits: Tensor, class_logits: Tensor | None) -> Tensor:
    """Return softmax logits, background first, from `lesion_logits` and `class_logits`.

    This is the inverse of `split_logits`.
    """
    foreground = (
        lesion_logits if class_logits is None else lesion_logits + class_logits.log_softmax(dim=1)
    )
    return torch.cat([torch.zeros_like(lesion_logits), foreground], dim=1)


class LesionClassifier(nn.Module):
    """A classifier that predicts class logits directly from the encoders' feature maps.

    A narrow decoder trained to segment any polyp discards the features that distinguish classes,
    and short fine-tuning does not recover them. The output is initialized to zero.
    """

    def __init__(self, in_channels: Sequence[int], classes: int, channels: int = 128) -> None:
        super().__init__()
        self.hidden = nn.Sequential(
            nn.BatchNorm2d(sum(in_channels)),
            nn.Conv2d(sum(in_channels), channels, 1),
            nn.GELU(),
        )
        self.classify = nn.Conv2d(channels, classes, 1)
        for parameter in self.classify.parameters():
            nn.init.zeros_(parameter)

    def forward(self, levels: Sequence[Tensor], size: Sequence[int]) -> Tensor:
        """Predict class logits at the resolution of the coarsest of `levels`; resize to `size`.

        Args:
            levels: One (B, C, h, w) feature map per entry of `in_channels`.
            size: The output size (H, W).

        Returns:
            (B, classes, H, W).
        """
        height, width = (min([int(x.shape[axis]) for x in levels]) for axis in (2, 3))
        grid = height, width
        pooled = [x if x.shape[2:] == grid else F.adaptive_avg_pool2d(x, grid) for x in levels]
        logits = self.classify(self.hidden(torch.cat(pooled, dim=1)))
        return F.interpolate(logits, size, mode="bilinear")
