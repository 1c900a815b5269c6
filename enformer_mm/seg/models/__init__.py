"""Segmentors, encoders, decoders, heads and losses, registered in mmseg's registries."""

from mmseg.registry import MODELS

from enformer_mm.components.timm_encoder import TimmEncoder
from enformer_mm.seg.models import baselines
from enformer_mm.seg.models.convolution_branch import CBDecoder, CBEncoder
from enformer_mm.seg.models.ensemble import EnsembleSegmentor
from enformer_mm.seg.models.fusion_decoder import FusionDecoder
from enformer_mm.seg.models.fusion_head import FusionDecoderHead
from enformer_mm.seg.models.lesion_weights import LesionWeights
from enformer_mm.seg.models.losses import DiceBCELoss, StructureLoss
from enformer_mm.seg.models.pld import PLDPlus

MODELS.register_module(module=TimmEncoder)

__all__ = [
    "CBDecoder",
    "CBEncoder",
    "DiceBCELoss",
    "EnsembleSegmentor",
    "FusionDecoder",
    "FusionDecoderHead",
    "LesionWeights",
    "PLDPlus",
    "StructureLoss",
    "TimmEncoder",
    "baselines",
]
