"""Splitting of connected regions into lesions of one class each.

`class_probabilities` is always (K, H, W): the probability that a pixel is a lesion of each class.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from enformer_mm.data.samples import IGNORE_INDEX
from enformer_mm.postprocessing.boxes import Box
from enformer_mm.postprocessing.detection import ConnectedRegions, Polyp

_CONFIDENT_PROBABILITY = 0.95
"""The class probability, given a lesion, of a confident positive; 1 minus it for a negative."""
_MIN_FRAME_FRACTION, _REGION_FRACTION_RANGE = 0.002, (0.03, 0.2)
"""A component is a separate lesion if its confident pixels cover this fraction of the frame,
clipped to this range of fractions of its region."""


@dataclass(frozen=True)
class ClassMask:
    """A mask of class indices, with the class names."""

    labels: np.ndarray
    """(H, W) uint8: 0 for background, or a one-based index into `names`."""
    names: tuple[str, ...]


def get_lesion_mask(labels: np.ndarray) -> np.ndarray:
    """Return a bool mask of the pixels of `labels` that are neither 0 nor `IGNORE_INDEX`."""
    return labels if labels.dtype == bool else (labels > 0) & (labels != IGNORE_INDEX)


def classify_regions(
    regions: ConnectedRegions, is_selected: np.ndarray, class_probabilities: np.ndarray
) -> np.ndarray:
    """Return an (H, W) uint8 map of class indices for the `regions` flagged in `is_selected`.

    A lesion takes the class with the highest probability summed over its pixels. A region is one
    lesion unless it has large components with different high-confidence classes, such as a polyp
    and its snare.
    """
    labels = np.zeros(regions.shape, np.uint8)
    for index in np.flatnonzero(is_selected):
        box = _convert_bounds_to_box(regions.boxes[index])
        region = regions.labels[box.slices] == index + 1
        rows, columns = box.apply_offset(regions.window.left, regions.window.top).slices
        cropped = class_probabilities[:, rows, columns]
        min_pixel_count = np.clip(
            _MIN_FRAME_FRACTION * regions.frame_area,
            *np.multiply(_REGION_FRACTION_RANGE, region.sum()),
        )
        conditional_probabilities = cropped / np.maximum(
            cropped.sum(axis=0), np.finfo(np.float32).tiny
        )
        for lesion in _split_region(region, conditional_probabilities, min_pixel_count):
            labels[rows, columns][lesion] = 1 + cropped.sum(axis=(1, 2), where=lesion).argmax()
    return labels


def list_lesions(
    mask: ClassMask, levels: np.ndarray, class_probabilities: np.ndarray
) -> tuple[Polyp, ...]:
    """Return a `Polyp` per connected component of each class in `mask`, most confident first."""
    lesions = []
    for index, name in enumerate(mask.names):
        class_mask = (mask.labels == index + 1).view(np.uint8)
        _, components, stats, _ = cv2.connectedComponentsWithStats(class_mask)
        for component_index, (*bounds, area) in enumerate(stats[1:].tolist(), 1):
            box = _convert_bounds_to_box(bounds)
            inside = np.asarray(components)[box.slices] == component_index
            peak = int(levels[box.slices][inside].max()) / np.iinfo(levels.dtype).max
            sums = class_probabilities[(slice(None), *box.slices)][:, inside].sum(
                axis=1, dtype=float
            )
            class_confidence = float(sums[index] / (sums.sum() or 1))
            lesions.append(Polyp(box, area, peak, name, class_confidence=class_confidence))
    return tuple(sorted(lesions, key=lambda polyp: -polyp.confidence))


def _split_region(
    region: np.ndarray, conditional_probabilities: np.ndarray, min_pixel_count: float
) -> Iterator[np.ndarray]:
    """Split `region` by `conditional_probabilities`, and yield a bool mask for each lesion.

    Each split is one-vs-rest, so a polyp of uncertain class is still separated from an instrument.
    """
    pending_regions = [region]
    while pending_regions:
        candidate = pending_regions.pop()
        for probability in conditional_probabilities:
            positives, negatives = (
                candidate & (probability >= _CONFIDENT_PROBABILITY),
                candidate & (probability <= 1 - _CONFIDENT_PROBABILITY),
            )
            if min(np.count_nonzero(positives), np.count_nonzero(negatives)) < min_pixel_count:
                continue
            inside = _select_confident_components(
                candidate & (probability >= 0.5), positives, min_pixel_count
            )
            outside = _select_confident_components(candidate & ~inside, negatives, min_pixel_count)
            if inside.any() and outside.any():
                pending_regions += [
                    *_iter_components(outside),
                    *_iter_components(candidate & ~outside),
                ]
                break
        else:
            yield candidate


def _select_confident_components(
    mask: np.ndarray, confident: np.ndarray, min_pixel_count: float
) -> np.ndarray:
    """Return a mask of the components of `mask` with ≥ `min_pixel_count` `confident` pixels."""
    count, components = cv2.connectedComponents(mask.view(np.uint8))
    return (np.bincount(components[confident & mask], minlength=count) >= min_pixel_count)[
        np.asarray(components, int)
    ]


def _iter_components(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a boolean mask for each connected component of `mask`."""
    count, components = cv2.connectedComponents(mask.view(np.uint8))
    return (components == component_index for component_index in range(1, count))


def _convert_bounds_to_box(bounds: Sequence[int] | np.ndarray) -> Box:
    """Convert `bounds`, OpenCV's (x, y, width, height), to a `Box`."""
    x, y, width, height = map(int, bounds)
    return Box(x, y, x + width, y + height)
