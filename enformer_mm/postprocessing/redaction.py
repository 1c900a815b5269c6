"""Blanking of everything outside the field of view, where recorders print patient data."""

import cv2
import numpy as np

from enformer_mm.postprocessing.backgrounds import (
    compute_channel_maximum,
    compute_contrast,
    make_kernel,
)
from enformer_mm.postprocessing.views import find_views

_SAMPLE_GRID_SIZE = (64, 64)
_MAX_MASK_AGE = 12
"""The number of frames after which the mask is recomputed."""


def compute_view_mask(image: np.ndarray) -> np.ndarray:
    """Return an (H, W) uint8 mask that is nonzero inside every view of the RGB `image`."""
    views, contrast = find_views(image)
    mask = np.zeros_like(contrast)
    for view in views:
        mask |= view * np.uint8(255)
    # A pixel between a sample inside a view and one outside it may be text, so it is excluded.
    return cv2.threshold(cv2.resize(mask, image.shape[1::-1]), 240, 255, cv2.THRESH_BINARY)[1]


def redact_frame(image: np.ndarray) -> np.ndarray:
    """Return a copy of the (H, W, 3) RGB `image` that is black outside the field of view."""
    return cv2.copyTo(image, compute_view_mask(image))


class VideoRedactor:
    """A redactor of consecutive frames, which caches the view mask until the layout changes."""

    def __init__(self) -> None:
        self._mask: np.ndarray | None = None
        self._mask_age = 0

    def redact_frame(self, image: np.ndarray) -> np.ndarray:
        """Return a copy of `image`, the next RGB frame, that is black outside the field of view."""
        samples = _sample_pixel_grid(image)
        if self._mask is None or self._is_mask_stale(samples):
            self._mask, self._mask_age = compute_view_mask(image), 0
            mask_samples = _sample_pixel_grid(self._mask)
            self._is_inside, self._is_outside = (
                mask_samples > 0,
                cv2.dilate(mask_samples, make_kernel(3)) == 0,
            )
            self._reference_samples, self._was_textured = samples, compute_contrast(samples) > 4
        self._previous_samples = samples
        self._mask_age += 1
        return cv2.copyTo(image, self._mask)

    def _is_mask_stale(self, samples: np.ndarray) -> bool:
        """Return whether the cached mask has expired, or `samples` indicate a layout change."""
        has_changed = compute_channel_maximum(cv2.absdiff(samples, self._reference_samples)) > 12
        became_flat = (compute_contrast(samples) <= 2) & (self._was_textured | has_changed)
        has_changed_abruptly = (
            compute_channel_maximum(cv2.absdiff(samples, self._previous_samples)) > 32
        )
        # A panel that is not flat still replaces nearly all of a row or column at once.
        changed_line_fraction = max(
            np.max(
                (has_changed_abruptly & self._is_inside).sum(axis)
                / self._is_inside.sum(axis).clip(32)
            )
            for axis in (0, 1)
        )
        return bool(
            self._mask_age >= _MAX_MASK_AGE
            or np.mean(has_changed & self._is_outside) > 0.005
            or np.mean(became_flat & self._is_inside) > 0.005
            or changed_line_fraction > 0.8
        )


def _sample_pixel_grid(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, _SAMPLE_GRID_SIZE, interpolation=cv2.INTER_NEAREST_EXACT)
