"""The mmsegmentation plugin. Importing it registers every component."""

import enformer_mm.compat.sticky_array_loader
import enformer_mm.engine.runner  # noqa: F401
from enformer_mm.seg import datasets, evaluation, models, rewrites
from enformer_mm.seg.network import SegmentorNetwork as Network

__all__ = ["Network", "datasets", "evaluation", "models", "rewrites"]
