"""The weighted F-measure of Margolin et al. (CVPR 2014), computed only near the mask."""

import cv2
import numpy as np

from enformer_mm.postprocessing.detection import compute_bounding_box

BLUR_RADIUS = 3
_MAX_DISTANCE = 64
"""Beyond this distance in pixels a false positive's weight is within 1.4e-4 of 2."""
_KERNEL = np.ones((2 * BLUR_RADIUS + 1,) * 2, np.uint8)
_OFFSETS_BY_DISTANCE = np.array(
    sorted(
        (
            (y, x)
            for x in range(-4, 5)
            for y in range(-4, 5)
            if 0 < y * y + x * x <= 2 * BLUR_RADIUS**2
        ),
        key=lambda offset: offset[0] ** 2 + offset[1] ** 2,
    )
)


def compute_weighted_f_measure(
    levels: np.ndarray, values: np.ndarray, mask: np.ndarray, background_sum: float
) -> float:
    """Return the weighted F-measure of the map `values[levels]`.

    Args:
        levels: (H, W) uint8.
        values: (256,) normalized value of each level.
        mask: (H, W) bool ground truth.
        background_sum: The map's sum outside `mask`.
    """
    area = int(np.count_nonzero(mask))
    true_positives = area - _sum_foreground_error(levels, values, mask)
    false_positives = 2 * background_sum - _sum_distance_discount(levels, values, mask)
    # Digits beyond the ninth decimal vary with memory alignment.
    return round(2 * true_positives / (area + true_positives + false_positives), 9)


def _sum_foreground_error(levels: np.ndarray, values: np.ndarray, mask: np.ndarray) -> float:
    """Return the sum over `mask` of the minimum of each pixel's error and its blurred error."""
    window = compute_bounding_box(mask, BLUR_RADIUS).slices
    foreground = mask[window]
    errors = cv2.LUT(levels[window], (1 - values).astype(np.float32))
    # The blur reads only `BLUR_RADIUS` pixels beyond the mask, so only those need nearest errors.
    boundary_band = cv2.dilate(foreground.view(np.uint8), _KERNEL) > foreground
    padded = cv2.copyMakeBorder(foreground.view(np.uint8), 4, 4, 4, 4, cv2.BORDER_CONSTANT)
    flat_offsets = _OFFSETS_BY_DISTANCE @ (padded.shape[1], 1)
    flat_indices = np.flatnonzero(boundary_band)
    for start in range(0, len(flat_indices), 2**16):
        rows, columns = np.divmod(flat_indices[start : start + 2**16], boundary_band.shape[1])
        centres = (rows + 4) * padded.shape[1] + columns + 4
        row_offsets, column_offsets = _OFFSETS_BY_DISTANCE[
            padded.take(centres[:, None] + flat_offsets).argmax(axis=1)
        ].T
        errors[rows, columns] = errors[rows + row_offsets, columns + column_offsets]
    blurred = cv2.GaussianBlur(errors, _KERNEL.shape, 5, borderType=cv2.BORDER_CONSTANT)
    return cv2.mean(cv2.min(errors, blurred), foreground.view(np.uint8))[0] * np.count_nonzero(
        foreground
    )


def _sum_distance_discount(levels: np.ndarray, values: np.ndarray, mask: np.ndarray) -> float:
    """Return the sum of `values[levels]` outside `mask`, weighted by 0.5 ** (distance / 5)."""
    neighbourhood = compute_bounding_box(mask, _MAX_DISTANCE).slices
    levels, mask = levels[neighbourhood], mask[neighbourhood]
    is_nonzero = levels > np.searchsorted(values, 0, "right") - 1
    window = compute_bounding_box(is_nonzero | mask).slices
    levels, background = levels[window], ~mask[window]
    distances = cv2.distanceTransform(background.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    discounts = cv2.exp(distances * np.float32(np.log(0.5) / 5))
    probabilities = cv2.LUT(levels, values.astype(np.float32))
    return cv2.mean(probabilities * discounts, background.view(np.uint8))[0] * np.count_nonzero(
        background
    )
