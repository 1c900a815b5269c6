"""Segmentation datasets and training transforms."""

from enformer_mm.seg.datasets.paper_recipe import EnFormerFrames
from enformer_mm.seg.datasets.polyp import LoadPolypMask, PolypDataset
from enformer_mm.seg.datasets.procedure_recipe import ProcedureFrames

__all__ = ["EnFormerFrames", "LoadPolypMask", "PolypDataset", "ProcedureFrames"]
