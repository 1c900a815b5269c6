"""Batched data preprocessing. mmseg's runs per image, and synchronizes at each."""

from typing import Any

from mmseg.models import SegDataPreProcessor
from torch import Tensor

from enformer_mm.acceleration.plan import ExecutionMode, ExecutionSettings, register_rewrite
from enformer_mm.seg.models.baselines import MultiScalePreProcessor


class BatchPreProcessor(SegDataPreProcessor):
    """A `SegDataPreProcessor` that normalises a stacked batch in one operation."""

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        """Normalise a stacked batch, or fall back to mmseg's implementation.

        Args:
            data: A batch with `inputs`, (B, C, H, W) or a list of images, and `data_samples`.
            training: Whether the batch is for training.

        Returns:
            The batch, with normalised (B, C, H, W) `inputs` on the device.
        """
        inputs, samples = data["inputs"], data.get("data_samples")
        if not (isinstance(inputs, Tensor) and self._is_normalisation_only(inputs, training)):
            return super().forward(data, training)
        inputs = self.cast_data(inputs)
        if self.channel_conversion and inputs.shape[1] == 3:
            inputs = inputs.flip(1)
        inputs = (inputs.float() - self.mean) / self.std
        # In validation only the metric reads the masks, and it does so on the CPU.
        return {"inputs": inputs, "data_samples": self.cast_data(samples) if training else samples}

    def _is_normalisation_only(self, inputs: Tensor, training: bool) -> bool:
        """Return whether preprocessing `inputs` needs neither padding nor batch augmentation."""
        size = inputs.shape[2:]
        if not training:
            return self._enable_normalize and not self.test_cfg
        matches_size = tuple(self.size) == size if self.size else bool(self.size_divisor)
        needs_padding = not matches_size or any(side % (self.size_divisor or 1) for side in size)
        return self._enable_normalize and not (needs_padding or self.batch_augments)


class MultiScaleBatchPreProcessor(MultiScalePreProcessor, BatchPreProcessor):
    """A `MultiScalePreProcessor` with batched normalisation."""


@register_rewrite(MultiScalePreProcessor)
@register_rewrite(SegDataPreProcessor)
def _rewrite_preprocessor(preprocessor: SegDataPreProcessor, settings: ExecutionSettings) -> None:
    if settings.mode is ExecutionMode.TRAINING:
        is_multi_scale = isinstance(preprocessor, MultiScalePreProcessor)
        preprocessor.__class__ = (
            MultiScaleBatchPreProcessor if is_multi_scale else BatchPreProcessor
        )
