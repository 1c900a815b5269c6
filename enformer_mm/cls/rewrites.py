"""Rewrites of the classification plugin's layers, registered on import."""

from mmpretrain.models import ImageClassifier

from enformer_mm.acceleration.compilation import TENSOR_METHODS
from enformer_mm.acceleration.layers import convert_to_channels_last
from enformer_mm.acceleration.plan import ExecutionMode, ExecutionSettings, register_rewrite
from enformer_mm.cls.models.branches import DeepCNN, SequentialCNN, ShallowCNN

TENSOR_METHODS[ImageClassifier] = "extract_feat"


@register_rewrite(DeepCNN)
@register_rewrite(ShallowCNN)
def _rewrite_branch(branch: SequentialCNN, settings: ExecutionSettings) -> None:
    """Convert `branch` to channels-last memory format if `settings` specify eager CPU training.

    Float32 training otherwise stays NCHW for GroupNorm, which the GastroFuse-Net branches do not
    contain.
    """
    if settings.mode is ExecutionMode.TRAINING and settings.eager_on_cpu:
        convert_to_channels_last(branch)
