"""The classification metric and test-time augmentation."""

from enformer_mm.cls.evaluation.metric import GastroMetric
from enformer_mm.cls.evaluation.tta import ClsFlipTTA

__all__ = ["ClsFlipTTA", "GastroMetric"]
