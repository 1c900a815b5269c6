"""Polyp segmentation and endoscopy classification on mmsegmentation and mmpretrain.

Each subcommand of `enformer` is a function here. They are imported on first use, so importing
this package is fast and does not require torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from enformer_mm.errors import UserError
from enformer_mm.version import __version__

if TYPE_CHECKING:
    from enformer_mm.inference.predictor import Predictor
    from enformer_mm.jobs.check import check
    from enformer_mm.jobs.compare import compare
    from enformer_mm.jobs.config import config
    from enformer_mm.jobs.convert import convert
    from enformer_mm.jobs.crossval import crossval
    from enformer_mm.jobs.demo import demo
    from enformer_mm.jobs.explain import explain
    from enformer_mm.jobs.export import export
    from enformer_mm.jobs.predict import predict
    from enformer_mm.jobs.score import score
    from enformer_mm.jobs.sweep import sweep
    from enformer_mm.jobs.test import test
    from enformer_mm.jobs.train import train

__all__ = [
    "Predictor",
    "UserError",
    "__version__",
    "check",
    "compare",
    "config",
    "convert",
    "crossval",
    "demo",
    "explain",
    "export",
    "predict",
    "score",
    "sweep",
    "test",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "inference.predictor" if name == "Predictor" else f"jobs.{name}"
    return getattr(import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return __all__
