"""The fusion decoder and the prediction head, as one mmseg decode head."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from torch import Tensor, nn

from enformer_mm.seg.models.base_head import PyramidHead
from enformer_mm.seg.models.blocks import make_residual_block_pair
from enformer_mm.seg.models.classes import LesionClassifier, join_logits, split_logits
from enformer_mm.seg.models.presence import (
    PresenceGate,
    compute_joint_logits,
    compute_presence_loss,
)


@MODELS.register_module()
class FusionDecoderHead(PyramidHead):
    """The paper's head S(d₁…d_K, F(e)), which takes decoder outputs and fused encoder levels.

    Args:
        in_channels: The channels of the inputs that `in_index` selects: encoder levels, then
            decoder outputs.
        channels: The channels of the fusion module's output and of the last blocks.
        num_decoded: The number of inputs that are decoder outputs.
        fusion: The config of the module that fuses the levels, or None if there are only decoder
            outputs.
        upsample: The factor by which the coarsest map is upsampled before the last blocks. The
            paper's value, 4, restores the input size. With 1, the last blocks need 1/16 of the
            computation and the logits are resized instead.
        groups: The number of GroupNorm groups in the last blocks.
        presence_index: The index of the input from which to predict whether the frame contains a
            polyp, or None. The presence probability multiplies the lesion probability. With several
            classes, setting `presence_index` also adds a `LesionClassifier`.
        presence_weight: The weight of the presence loss.
        false_alarm_cost: The weight of a polyp-free frame in the presence loss, relative to 1 for a
            frame with a polyp.
        savings: Whether `accelerate_network` may rewrite the last blocks to need fewer operations.
        with_cp: Whether `EnformerRunner` recomputes activations in the backward pass.
        **options: `num_classes` and the options of mmseg's `BaseDecodeHead`; see `PyramidHead`.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        channels: int = 64,
        num_decoded: int = 0,
        fusion: Mapping[str, Any] | None = MappingProxyType({"type": "FusionDecoder"}),
        upsample: int = 4,
        groups: int = 32,
        presence_index: int | None = None,
        presence_weight: float = 0.25,
        false_alarm_cost: float = 1.0,
        savings: bool = True,
        with_cp: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(in_channels, channels, **options)
        self.num_levels = len(in_channels) - num_decoded
        self.upsample, self.savings, self.with_cp = upsample, savings, with_cp
        self.presence_index, self.presence_weight = presence_index, presence_weight
        self.false_alarm_cost = false_alarm_cost
        block_in_channels = sum(in_channels[self.num_levels :])
        self.fusion = self.presence = self.class_judge = None
        if fusion:
            level_channels = in_channels[: self.num_levels]
            self.fusion = MODELS.build(
                {"in_channels": level_channels, "channels": channels, **fusion}
            )
            block_in_channels += channels
        self.blocks = make_residual_block_pair(block_in_channels, channels, groups)
        if presence_index is not None:
            self.presence = PresenceGate(in_channels[presence_index])
            if self.out_channels > 2:
                self.class_judge = LesionClassifier(in_channels, self.out_channels - 1)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Predict the segmentation logits, gated by the presence probability if there is one.

        Args:
            inputs: (B, C, h, w) feature maps, indexed by `in_index`.

        Returns:
            Logits, (B, out_channels, upsample · h, upsample · w), where h and w are the smallest
            size among the decoder outputs and the fusion module's output.
        """
        logits, presence_logits = self._compute_outputs(inputs)
        if presence_logits is None:
            return logits
        lesion_logits, class_logits = split_logits(logits)
        lesion_logits = compute_joint_logits(lesion_logits, presence_logits)
        return lesion_logits if self.out_channels == 1 else join_logits(lesion_logits, class_logits)

    def loss(
        self, inputs: Sequence[Tensor], samples: list[Any], train_cfg: Any
    ) -> dict[str, Tensor]:
        """Compute the segmentation losses and, with `presence_index`, the presence loss.

        Args:
            inputs: (B, C, h, w) feature maps, indexed by `in_index`.
            samples: B data samples, each with a (1, H, W) `gt_sem_seg`.
            train_cfg: Unused; required by mmseg's interface.

        Returns:
            A dict of scalar losses keyed by name. The presence loss is `loss_presence`.
        """
        logits, presence_logits = self._compute_outputs(inputs)
        target = self._stack_batch_gt(samples).squeeze(1)
        losses = self.compute_losses([logits], target)
        if presence_logits is not None:
            lesion_logits, ignored = split_logits(logits)[0], target == self.ignore_index
            loss = compute_presence_loss(
                presence_logits, lesion_logits, target, ignored, self.false_alarm_cost
            )
            losses["loss_presence"] = self.presence_weight * loss
        return losses

    def get_class_layers(self) -> list[nn.Module]:
        """Return a list of the `LesionClassifier`'s output layer; empty without a classifier."""
        return [self.class_judge.classify] if self.class_judge else []

    def predict_logits(self, maps: Sequence[Tensor]) -> Tensor:
        """Return the logits for `maps`: upsample, concatenate, apply RB² and `cls_seg`."""
        return self.cls_seg(self.blocks(self._upsample_and_concatenate_maps(maps)))

    def _upsample_and_concatenate_maps(self, maps: Sequence[Tensor]) -> Tensor:
        size = [min([x.shape[axis] for x in maps]) * self.upsample for axis in (2, 3)]
        maps = [x if list(x.shape[2:]) == size else F.interpolate(x, size) for x in maps]
        return torch.cat(maps, dim=1) if len(maps) > 1 else maps[0]

    def _compute_outputs(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        """Return the ungated segmentation logits and the presence logits for `inputs`.

        The presence logits are (B, 1, 1, 1), or None without a presence gate.
        """
        inputs = self._transform_inputs(inputs)
        maps = list(inputs[self.num_levels :])
        if self.fusion is not None:
            maps.append(self.fusion(inputs[: self.num_levels]))
        logits = self.predict_logits(maps)
        if self.presence is None or self.presence_index is None:
            return logits, None
        lesion_logits, class_logits = split_logits(logits)
        if class_logits is not None and self.class_judge is not None:
            classifier_logits = self.class_judge(inputs, tuple(map(int, logits.shape[-2:])))
            logits = join_logits(lesion_logits, class_logits + classifier_logits)
        return logits, self.presence(inputs[self.presence_index], lesion_logits)
