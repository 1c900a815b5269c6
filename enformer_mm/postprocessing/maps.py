"""Model outputs, and the probability maps that they yield at the frame's resolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from enformer_mm.postprocessing.boxes import Box
from enformer_mm.postprocessing.detection import compute_bounding_box

_QUANTIZATION_MARGIN = 1e-4
"""An upper bound on what 16-bit quantization can add to a probability."""


@dataclass(frozen=True)
class ModelOutput:
    """A model's logits or probabilities for one frame."""

    values: np.ndarray
    """float32. A classifier's is (C,). A segmentor's is (1, h, w) at any resolution, for any
    lesion. With K classes it is (1 + K, h, w): each class's logit given a lesion, or its
    probability."""
    are_logits: bool = True

    @classmethod
    def from_probabilities(cls, values: np.ndarray) -> ModelOutput:
        """Return a `ModelOutput` for the probabilities in `values`.

        `values` is (C,) for a classifier, (h, w) for one class, or (1 + K, h, w) with the
        background first.
        """
        if values.ndim == 3:
            values = np.concatenate([1 - values[:1], values[1:]])
        return cls(values[None] if values.ndim == 2 else values, are_logits=False)

    def flip_axes(self, axes: tuple[int, ...]) -> ModelOutput:
        """Return the output flipped along the spatial `axes`; a classifier's is unchanged."""
        return replace(self, values=np.flip(self.values, axes)) if self.values.ndim > 1 else self


@dataclass(frozen=True)
class ProbabilityMap:
    """The mean of `outputs` that each cover `window`, computed only for the requested boxes."""

    outputs: Sequence[ModelOutput]
    window: Box

    def find_support(self, threshold: float) -> Box | None:
        """Return a box that contains every pixel at or above `threshold`, or None if empty."""
        min_probability = threshold - _QUANTIZATION_MARGIN
        min_logit = (
            math.log(min_probability / (1 - min_probability)) if min_probability > 0 else -math.inf
        )
        bounds = []
        for output in self.outputs:
            is_above = output.values[0] >= (min_logit if output.are_logits else min_probability)
            if is_above.any():
                box = compute_bounding_box(np.ascontiguousarray(is_above), margin=1)
                bounds.append(np.reshape(box, (2, 2)) * self.window.size / is_above.shape[::-1])
        if not bounds:
            return None
        corners = np.floor(np.min(bounds, axis=0)[0]), np.ceil(np.max(bounds, axis=0)[1])
        return Box(*(np.array(corners, int) + self.window[:2]).ravel().tolist())

    def compute_probabilities(self, box: Box) -> np.ndarray:
        """Return the (h, w) float32 lesion probabilities in `box`, which lies in `window`."""
        return _average_maps(
            [self._compute_lesion_probabilities(output, box) for output in self.outputs]
        )

    def compute_class_probabilities(self, box: Box) -> np.ndarray:
        """Return (K, h, w) class probabilities in `box`, which sum to `compute_probabilities`."""
        if len(self.outputs[0].values) == 1:
            return self.compute_probabilities(box)[None]
        maps = []
        for output in self.outputs:
            values = np.stack(
                [self._resize_and_crop(channel, box) for channel in output.values[1:]]
            )
            if output.are_logits:
                np.exp(values - values.max(axis=0), out=values)
                values *= self._compute_lesion_probabilities(output, box) / values.sum(axis=0)
            maps.append(values)
        return _average_maps(maps)

    def _compute_lesion_probabilities(self, output: ModelOutput, box: Box) -> np.ndarray:
        values = self._resize_and_crop(output.values[0], box)
        return compute_sigmoid(values) if output.are_logits else values

    def _resize_and_crop(self, values: np.ndarray, box: Box) -> np.ndarray:
        """Return `values` resized to `window` and cropped to `box`."""
        rows, columns = box.apply_offset(-self.window.left, -self.window.top).slices
        width, height = self.window.size
        if values.shape == (height, width):
            return values[rows, columns]
        # Bilinear resizing is separable, so the columns outside need no second pass.
        strip = cv2.resize(values, (width, len(values)))[:, columns]
        return cv2.resize(strip, (strip.shape[1], height))[rows]


def _average_maps(maps: Sequence[np.ndarray]) -> np.ndarray:
    return maps[0] if len(maps) == 1 else np.mean(maps, axis=0)


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the sigmoid of `logits`, computed with tanh so that it cannot overflow."""
    values = logits * np.float32(0.5)
    np.tanh(values, out=values)
    values += 1
    values *= 0.5
    return values
