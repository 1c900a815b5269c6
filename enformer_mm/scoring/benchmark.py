"""The benchmark metrics, as PraNet's MATLAB toolbox computes them.

All but the weighted F-measure derive from histograms of the map's 256 levels inside and outside
the mask, so each pixel is read once and not once per threshold.
"""

from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from enformer_mm.postprocessing.detection import compute_bounding_box
from enformer_mm.scoring.weighted_f import BLUR_RADIUS, compute_weighted_f_measure

THRESHOLDS = np.linspace(1, 0, 256)
_EPS = np.finfo(float).eps


@dataclass(frozen=True)
class BenchmarkScores:
    """One image's benchmark metrics, and its Dice and E-measure curves."""

    values: dict[str, float]
    dice_curve: np.ndarray
    e_curve: np.ndarray
    """Both curves have shape (256,), one value per entry of `THRESHOLDS`."""


def compute_benchmark_scores(levels: np.ndarray, mask: np.ndarray) -> BenchmarkScores:
    """Return the `BenchmarkScores` of the probability map `levels` against `mask`.

    Args:
        levels: (H, W) uint8 or uint16 probability map.
        mask: (H, W) bool ground truth with at least one foreground pixel.
    """
    levels, values = normalize_levels(levels)
    # Crop away the pixels that are 0 in both arrays, except for the margin that the blur reads.
    window = compute_bounding_box(levels | mask.view(np.uint8), BLUR_RADIUS)
    shape, levels, mask = mask.shape, levels[window.slices], mask[window.slices]
    row, column = _compute_centroid(mask)
    quadrant_slices = product(
        *((slice(None, boundary), slice(boundary, None)) for boundary in (row, column))
    )
    quadrants = np.array(
        [_count_levels(levels[slices], mask[slices]) for slices in quadrant_slices]
    )
    row, column = row + window.top, column + window.left
    quadrant_sizes = np.outer((row, shape[0] - row), (column, shape[1] - column)).ravel()
    quadrants[:, 0, 0] += quadrant_sizes - quadrants.sum(axis=(1, 2))
    background_counts, foreground_counts = counts = quadrants.sum(axis=0)
    area, pixel_count = foreground_counts.sum(), shape[0] * shape[1]

    cumulative_counts = np.pad(counts[:, ::-1].cumsum(axis=1)[:, ::-1], ((0, 0), (0, 1)))
    false_positives, true_positives = cumulative_counts[:, np.searchsorted(values, THRESHOLDS)]
    dice_curve = 2 * true_positives / (area + true_positives + false_positives)
    e_curve = _compute_e_measure(true_positives, false_positives, area, pixel_count)
    scores = {
        "mDice": dice_curve.mean(),
        "mIoU": (true_positives / (area + false_positives)).mean(),
        "wFm": compute_weighted_f_measure(levels, values, mask, background_counts @ values),
        "Sm": _compute_s_measure(quadrants, values),
        "mEm": e_curve.mean(),
        "MAE": (background_counts @ values + foreground_counts @ (1 - values)) / pixel_count,
    }
    return BenchmarkScores(
        {key: float(score) for key, score in scores.items()}, dice_curve, e_curve
    )


def normalize_levels(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `levels` as uint8, and the (256,) min-max normalized value of each level.

    The values span 0 to 1 unless the map is constant.
    """
    low, high = int(levels.min()), int(levels.max())
    if low == high:
        low, high = 0, np.iinfo(levels.dtype).max
    if levels.dtype == np.uint8:
        return levels, np.clip((np.arange(256) - low) / (high - low), 0, 1)
    lookup_table = np.zeros(2**16, np.uint8)
    lookup_table[low : high + 1] = np.linspace(0, 255, high - low + 1) + 0.5
    return lookup_table[levels], np.arange(256) / 255


def _compute_centroid(mask: np.ndarray) -> list[int]:
    """Return the 1-based row and column of the centroid of `mask`, with halves rounded up."""
    box = compute_bounding_box(mask)
    window = mask[box.slices].view(np.uint8)
    centroid = []
    for axis, start in ((1, box.top), (0, box.left)):
        weights = (
            cv2.reduce(window, axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel().astype(np.int64)
        )
        moment, area = weights @ np.arange(start + 1, start + 1 + len(weights)), weights.sum()
        centroid.append(int((2 * moment + area) // (2 * area)))
    return centroid


def _count_levels(levels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return (2, 256) pixel counts per level, outside and inside `mask`."""
    counts = np.zeros((2, 256))
    # OpenCV's float32 counts are exact up to 2²⁴.
    strip_height = max(2**24 // max(levels.shape[1], 1), 1)
    for top in range(0, len(levels) if levels.size else 0, strip_height):
        strip = [mask[top : top + strip_height].view(np.uint8), levels[top : top + strip_height]]
        counts += cv2.calcHist(strip, [0, 1], None, [2, 256], [0, 2, 0, 256])
    return counts


def _compute_e_measure(
    true_positives: np.ndarray,
    false_positives: np.ndarray,
    foreground_area: float,
    pixel_count: int,
) -> np.ndarray:
    """Return the E-measure per threshold, from `true_positives` and `false_positives`."""
    if foreground_area == pixel_count:
        return true_positives / max(pixel_count - 1, 1)
    predicted, actual = (
        (true_positives + false_positives) / pixel_count,
        foreground_area / pixel_count,
    )
    total = np.zeros_like(true_positives)
    for count, prediction_offset, truth_offset in (
        (true_positives, 1 - predicted, 1 - actual),
        (false_positives, 1 - predicted, -actual),
        (foreground_area - true_positives, -predicted, 1 - actual),
        (pixel_count - foreground_area - false_positives, -predicted, -actual),
    ):
        total += (
            count
            * (
                1
                + 2
                * prediction_offset
                * truth_offset
                / (prediction_offset**2 + truth_offset**2 + _EPS)
            )
            ** 2
            / 4
        )
    return total / (pixel_count - 1)


def _compute_s_measure(quadrants: np.ndarray, values: np.ndarray) -> float:
    """Return the structure measure from the (4, 2, 256) level histograms in `quadrants`."""
    background_counts, foreground_counts = quadrants.sum(axis=0)
    pixel_count = quadrants.sum()
    if not background_counts.any():
        return foreground_counts @ values / pixel_count
    object_term = foreground_counts.sum() * _compute_object_score(foreground_counts, values)
    object_term += background_counts.sum() * _compute_object_score(background_counts, 1 - values)
    region_term = sum(
        quadrant.sum() * _compute_region_score(quadrant, values)
        for quadrant in quadrants
        if quadrant.any()
    )
    return max((object_term + region_term) / (2 * pixel_count), 0)


def _compute_moments(counts: np.ndarray, values: np.ndarray) -> tuple[float, float]:
    """Return the mean and sample variance of `values` weighted by the histogram `counts`."""
    if np.count_nonzero(counts) == 1:  # Avoid rounding error: the variance must be exactly 0.
        return values[counts.argmax()], 0.0
    mean = counts @ values / counts.sum()
    return mean, counts @ (values - mean) ** 2 / (counts.sum() - 1)


def _compute_object_score(counts: np.ndarray, values: np.ndarray) -> float:
    """Return the S-measure's object similarity for the (256,) level histogram `counts`."""
    mean, variance = _compute_moments(counts, values)
    return 2 * mean / (mean**2 + 1 + np.sqrt(variance))


def _compute_region_score(counts: np.ndarray, values: np.ndarray) -> float:
    """Return the structural similarity of one quadrant from its (2, 256) histogram `counts`."""
    map_mean, map_variance = _compute_moments(counts.sum(axis=0), values)
    mask_mean, mask_variance = _compute_moments(counts.sum(axis=1), np.array([0.0, 1.0]))
    denominator = (map_mean**2 + mask_mean**2) * (map_variance + mask_variance)
    if not (map_variance and mask_variance):
        return float(denominator == 0)
    covariance = counts[1] @ (values - map_mean) / (counts.sum() - 1)
    return 4 * map_mean * mask_mean * covariance / (denominator + _EPS)
