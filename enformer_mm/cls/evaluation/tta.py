"""Flip TTA for classifiers."""

from mmpretrain.models import AverageClsScoreTTA
from mmpretrain.registry import MODELS

from enformer_mm.components.tta import FlipTTA


@MODELS.register_module()
class ClsFlipTTA(FlipTTA, AverageClsScoreTTA):
    """A test-time augmentation wrapper that averages a classifier's probabilities over four flips.

    Args:
        module: The classifier, or its config.
        data_preprocessor: Unused. The classifier's own data preprocessor runs on each flip.
    """
