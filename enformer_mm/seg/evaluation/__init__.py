"""The segmentation metric and test-time augmentation."""

from enformer_mm.seg.evaluation.metric import PolypMetric
from enformer_mm.seg.evaluation.tta import SegFlipTTA

__all__ = ["PolypMetric", "SegFlipTTA"]
