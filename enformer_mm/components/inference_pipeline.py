"""A config's test pipeline, applied to arrays instead of files."""

from contextlib import AbstractContextManager
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope

from enformer_mm.components.building import wrap_config_errors
from enformer_mm.configuration.pipelines import SQUARE_RESIZE_HINT, build_array_pipeline
from enformer_mm.errors import BUG_TYPES, wrap_errors


class InferencePipeline:
    """The test pipeline of `cfg`, for (H, W, 3) uint8 RGB frames."""

    def __init__(self, cfg: Config) -> None:
        self.name = cfg.name
        with DefaultScope.overwrite_default_scope(cfg.default_scope), wrap_config_errors():
            self.steps = Compose(build_array_pipeline(cfg))

    def __call__(self, image: np.ndarray) -> dict[str, Any]:
        """Return a dict with the packed `inputs` and `data_samples` for `image`."""
        return self.steps({"img": cv2.cvtColor(image, cv2.COLOR_RGB2BGR)})

    def compute_pixels(self, image: np.ndarray) -> torch.Tensor:
        """Return the model's input for `image`, as (3, h, w) float32 RGB."""
        with self.wrap_errors(image):
            return self(image)["inputs"].flip(0).float()

    def wrap_errors(self, image: np.ndarray) -> AbstractContextManager[None]:
        """Return a context manager that converts errors on `image` to `UserError`.

        Many upstream networks accept only specific input sizes, and raise arbitrary exception types
        for other sizes.
        """

        def format_message(error: Exception) -> str:
            cause = str(error).partition("\n")[0] or type(error).__name__
            return (
                f"{self.name}: fails on a {image.shape[1]}×{image.shape[0]} frame under its own "
                f"test pipeline ({cause}). If the size is the cause, {SQUARE_RESIZE_HINT}"
            )

        error_types = AssertionError, AttributeError, LookupError, RuntimeError, TypeError
        return wrap_errors(error_types, format_message, bug_types=BUG_TYPES)
