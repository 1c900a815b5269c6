"""The interface through which `Predictor` runs a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from enformer_mm.postprocessing.maps import ModelOutput


class Backend(ABC):
    """A runtime that maps a batch of images to model outputs."""

    name: ClassVar[str]
    """The runtime's identifier. It is part of stored keys, so it must not change."""
    batch_size: int
    worker_count = 1
    """The number of concurrent calls that it is configured for."""

    @abstractmethod
    def __call__(self, images: Sequence[np.ndarray]) -> list[ModelOutput]:
        """Return one `ModelOutput` per (H, W, 3) uint8 RGB array in `images`."""

    def configure_for_throughput(self) -> Backend:
        """Return a backend for the same model, tuned for throughput instead of latency."""
        return self
