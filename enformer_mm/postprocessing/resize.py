"""Resizing of frames and masks to a network's input size, and quantization of its output."""

import cv2
import numpy as np

MAX_LEVEL = 65535
"""The level that denotes probability 1 in a saved map."""
FLIPS = ((), (-1,), (-2,), (-2, -1))
"""The views of test-time augmentation, as axes of a (…, H, W) array."""


def resize_frame(image: np.ndarray, size: int) -> np.ndarray:
    """Resize the (H, W, 3) `image` to a (`size`, `size`, 3) float32 array.

    Interpolation is bilinear and unquantized, so that an ONNX graph can reproduce it exactly.
    """
    return cv2.resize(image.astype(np.float32), (size, size), interpolation=cv2.INTER_LINEAR)


def resize_mask(labels: np.ndarray, size: int | tuple[int, int]) -> np.ndarray:
    """Return uint8 `labels` resized bilinearly per class, on the sampling grid of `resize_frame`.

    `size` is a side length, or a width and a height.
    """
    shape = size if isinstance(size, tuple) else (size, size)
    resized = np.zeros(shape[::-1], np.uint8)
    for label in np.flatnonzero(cv2.calcHist([labels], [0], None, [256], [0, 256]))[::-1]:
        if label:
            resized[cv2.resize((labels == label) * np.uint8(255), shape) > 127] = label
    return resized


def quantize_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Round `probabilities` in [0, 1] to uint16 levels from 0 to `MAX_LEVEL`."""
    return (probabilities * np.float32(MAX_LEVEL) + np.float32(0.5)).astype(np.uint16)
