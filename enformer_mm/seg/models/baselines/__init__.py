"""The models that the EnFormer paper compares against."""

from enformer_mm.seg.models.baselines.bifusion import BiFusion
from enformer_mm.seg.models.baselines.multi_scale import MultiScalePreProcessor
from enformer_mm.seg.models.baselines.polyp_pvt import PolypPVTHead
from enformer_mm.seg.models.baselines.pranet import PraNetHead
from enformer_mm.seg.models.baselines.smp import LogitsHead, SmpNetwork

__all__ = [
    "BiFusion",
    "LogitsHead",
    "MultiScalePreProcessor",
    "PolypPVTHead",
    "PraNetHead",
    "SmpNetwork",
]
