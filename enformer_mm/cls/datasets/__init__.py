"""Classification datasets and training transforms."""

from enformer_mm.cls.datasets.kvasir import KvasirDataset
from enformer_mm.cls.datasets.paper_recipe import GastroFuseFrames

__all__ = ["GastroFuseFrames", "KvasirDataset"]
