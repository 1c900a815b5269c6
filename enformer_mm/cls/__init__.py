"""The mmpretrain plugin. Importing it registers every component."""

import enformer_mm.compat.inferencer_scope
import enformer_mm.compat.multimodal
import enformer_mm.engine.runner  # noqa: F401
from enformer_mm.cls import datasets, evaluation, models, rewrites
from enformer_mm.cls.network import ClassifierNetwork as Network

__all__ = ["Network", "datasets", "evaluation", "models", "rewrites"]
