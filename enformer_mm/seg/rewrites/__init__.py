"""Rewrites of the segmentation plugin's layers, registered on import."""

from mmseg.models import EncoderDecoder
from mmseg.models.decode_heads.decode_head import BaseDecodeHead

from enformer_mm.acceleration.compilation import TENSOR_METHODS
from enformer_mm.seg.models.base_head import PyramidHead
from enformer_mm.seg.models.fusion_head import FusionDecoderHead
from enformer_mm.seg.models.losses import OverlapLoss
from enformer_mm.seg.rewrites import block, decoder, head, preprocessor

TENSOR_METHODS.update(
    {
        EncoderDecoder: "extract_feat",
        BaseDecodeHead: "forward",
        PyramidHead: "compute_supervised_maps",
        FusionDecoderHead: "_compute_outputs",
        OverlapLoss: "forward",
    }
)

__all__ = ["block", "decoder", "head", "preprocessor"]
