"""Base classes of this package's decode heads: one-channel defaults and deep supervision."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor, nn

from enformer_mm.components.channels import Encoder


def get_output_channels(num_classes: int) -> int:
    """Return a head's output channel count for `num_classes`, which includes the background."""
    return 1 if num_classes <= 2 else num_classes


class PredictingEncoder(Encoder):
    """A backbone that outputs only logits, with the channel count set by its `classes` argument."""

    def get_class_layers(self) -> list[nn.Module]:
        """Return the layers that have one output channel per class."""
        raise NotImplementedError


class PyramidHead(BaseDecodeHead):
    """A multi-input decode head that uses one sigmoid channel for binary segmentation.

    Args:
        in_channels: The channel count of each input feature map.
        channels: The input channels of `conv_seg`.
        num_classes: The number of classes, including the background.
        **options: Passed to mmseg's `BaseDecodeHead`. By default `in_index` selects the first
            `len(in_channels)` inputs, `threshold` is 0.5, `dropout_ratio` is 0, and `loss_decode`
            is `DiceBCELoss`.
    """

    def __init__(
        self, in_channels: Sequence[int], channels: int, num_classes: int = 2, **options: Any
    ) -> None:
        defaults = {
            "in_index": list(range(len(in_channels))),
            "input_transform": "multiple_select",
            "out_channels": get_output_channels(num_classes),
            "threshold": 0.5,
            "dropout_ratio": 0,
            "loss_decode": {"type": "DiceBCELoss"},
            "init_cfg": None,
        }
        with warnings.catch_warnings():  # mmseg calls its own deprecated `build_` functions.
            warnings.filterwarnings("ignore", "``build_")
            super().__init__(
                list(in_channels), channels, num_classes=num_classes, **defaults | options
            )

    def get_class_layers(self) -> list[nn.Module]:
        """Return the layers, other than `conv_seg`, that have one output channel per class."""
        return []

    def compute_supervised_maps(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the (B, out_channels, h, w) logit maps for `inputs` that enter the loss."""
        return [self(inputs)]

    def loss(
        self, inputs: Sequence[Tensor], samples: list[Any], train_cfg: Any
    ) -> dict[str, Tensor]:
        """Compute the losses, summed over the supervised maps.

        Args:
            inputs: (B, C, h, w) feature maps.
            samples: B data samples, each with a (1, H, W) `gt_sem_seg`.
            train_cfg: Unused; required by mmseg's interface.

        Returns:
            A dict of scalar losses keyed by name.
        """
        return self.compute_losses(
            self.compute_supervised_maps(inputs), self._stack_batch_gt(samples).squeeze(1)
        )

    def compute_losses(self, maps: Sequence[Tensor], target: Tensor) -> dict[str, Tensor]:
        """Return the losses keyed by name, summed over `maps` resized to the (B, H, W) `target`.

        Unlike mmseg's `loss_by_feat`, this method omits pixel accuracy, which is incorrect for one
        output channel.
        """
        has_several_losses = isinstance(self.loss_decode, nn.ModuleList)
        losses: dict[str, Any] = {}
        for logits in maps:
            logits = logits.float()
            if logits.shape[-2:] != target.shape[-2:]:
                size = target.shape[-2:]
                logits = F.interpolate(
                    logits, size, mode="bilinear", align_corners=self.align_corners
                )
            weight = self.sampler.sample(logits, target[:, None]) if self.sampler else None
            for loss in self.loss_decode if has_several_losses else [self.loss_decode]:
                value = loss(logits, target, weight=weight, ignore_index=self.ignore_index)
                losses[loss.loss_name] = losses.get(loss.loss_name, 0) + value
        return losses
