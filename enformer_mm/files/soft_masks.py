"""Recovery of the labels of a mask whose values are blurred by JPEG or by soft edges."""

import cv2
import numpy as np

from enformer_mm.files.mask_values import MaskValue

GREY_THRESHOLD = 128
"""The benchmark's threshold between polyp and background, for masks with white regions."""
NOISE_LEVEL = 32
_BRIGHT_LEVEL = 192
_MIN_LABEL_DISTANCE = 48
"""The minimum difference between the levels or colours of two distinct labels."""
_MAX_CLUSTER_COUNT = 8
type Seed = tuple[MaskValue, np.ndarray]
"""A label, and a mask of the pixels that certainly have it."""


def segment_soft_mask(
    levels: np.ndarray, colours: np.ndarray | None, *, is_lossy: bool
) -> tuple[np.ndarray, tuple[MaskValue, ...]]:
    """Return the `regions` and `values` of a `Mask` for blurred `levels` and `colours`.

    Each pixel takes the label of the nearest seed if it exceeds half of that label's brightness.
    """
    maximum = int(levels.max())
    left, top, width, height = cv2.boundingRect(
        (levels > min(NOISE_LEVEL, maximum // 4)).view(np.uint8)
    )
    window = np.s_[top : top + height, left : left + width]
    regions, cropped = np.zeros_like(levels), levels[window]
    seeds = (
        _find_grey_seeds(cropped, is_lossy)
        if colours is None
        else _find_colour_seeds(cropped, colours[window])
    )
    if len(seeds) == 1:
        regions[window] = cropped > _get_threshold(seeds[0][0])
    else:
        distances = [
            cv2.distanceTransform((~seed).view(np.uint8), cv2.DIST_L2, 3) for _, seed in seeds
        ]
        nearest_seed_indices = np.argmin(distances, axis=0)
        thresholds = np.array([_get_threshold(mask_value) for mask_value, _ in seeds])
        regions[window] = np.where(
            cropped > thresholds[nearest_seed_indices], nearest_seed_indices + 1, 0
        )
    return regions, tuple(mask_value for mask_value, _ in seeds)


def erode_mask(mask: np.ndarray, kernel_size: int = 5) -> np.ndarray:
    """Return the boolean `mask` eroded by a square kernel, with False outside the image."""
    kernel = np.ones((kernel_size, kernel_size), np.uint8)
    return cv2.erode(mask.view(np.uint8), kernel, borderValue=0).view(bool)


def _get_threshold(mask_value: MaskValue) -> int:
    """Return the level above which a pixel belongs to a region of `mask_value`."""
    return GREY_THRESHOLD if mask_value.value >= _BRIGHT_LEVEL else mask_value.value // 2


def _find_grey_seeds(levels: np.ndarray, is_lossy: bool) -> list[Seed]:
    """Return a `Seed` for each uniform grey level in `levels`, including the brightest region."""
    maximum = int(levels.max())
    seeds: list[Seed] = []
    if erode_mask(
        (levels > NOISE_LEVEL)
        & (levels < min(maximum - _MIN_LABEL_DISTANCE, _BRIGHT_LEVEL + NOISE_LEVEL))
    ).any():
        gradient = cv2.morphologyEx(levels, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
        is_uniform = (levels > NOISE_LEVEL) & (gradient <= (8 if is_lossy else 0))
        seeds = [
            (_make_grey_value(level), seed)
            for (level,), seed in _cluster_pixels(levels[..., None], is_uniform)
        ]
    if not any(mask_value.value >= maximum - 2 * _MIN_LABEL_DISTANCE for mask_value, _ in seeds):
        is_bright = levels > (maximum - _MIN_LABEL_DISTANCE if seeds else maximum // 2)
        level = _compute_masked_median(levels, is_bright) if is_lossy else maximum
        # Blurring keeps a small white region from reaching white.
        seeds.append(
            (
                _make_grey_value(255 if not is_lossy and maximum > GREY_THRESHOLD else level),
                is_bright,
            )
        )
    return seeds


def _make_grey_value(level: int) -> MaskValue:
    """Return an inexact grey `MaskValue` for `level`, rounded up to 255 if nearly white."""
    return MaskValue.from_grey(
        255 if level >= _BRIGHT_LEVEL + NOISE_LEVEL else level, is_exact=False
    )


def _find_colour_seeds(levels: np.ndarray, colours: np.ndarray) -> list[Seed]:
    """Return a `Seed` per hue in `colours`, ignoring brightness, since edge pixels are darker."""
    hues = cv2.divide(colours, cv2.merge([levels] * 3), scale=255)
    is_bright = levels > min(2 * NOISE_LEVEL, int(levels.max()) // 2)
    gradient = cv2.morphologyEx(hues, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    is_uniform = cv2.inRange(gradient, (0,) * 3, (_MIN_LABEL_DISTANCE,) * 3) > 0
    seed_masks = [
        seed_mask for _, seed_mask in _cluster_pixels(hues, erode_mask(is_bright) & is_uniform)
    ]
    seeds = []
    for seed_mask in seed_masks or [levels > levels.max() // 2]:
        red, green, blue = (
            _compute_masked_median(channel, seed_mask) for channel in cv2.split(colours)
        )
        maximum = max(red, green, blue)
        is_grey = maximum - min(red, green, blue) <= NOISE_LEVEL // 2
        seeds.append(
            (
                _make_grey_value(maximum)
                if is_grey
                else MaskValue((red, green, blue), maximum, is_exact=False),
                seed_mask,
            )
        )
    return seeds


def _cluster_pixels(
    pixels: np.ndarray, unassigned_mask: np.ndarray
) -> list[tuple[list[int], np.ndarray]]:
    """Cluster the (H, W, C) `pixels` in `unassigned_mask`; return (centre, bool mask) pairs."""
    clusters: list[tuple[list[int], np.ndarray]] = []
    while len(clusters) < _MAX_CLUSTER_COUNT and unassigned_mask.any():
        sample = pixels[unassigned_mask][
            :: max(int(np.count_nonzero(unassigned_mask)) // 256, 1)
        ].astype(int)
        neighbour_counts = (
            np.abs(sample[:, None] - sample).max(axis=2) <= _MIN_LABEL_DISTANCE // 4
        ).sum(axis=1)
        centre = sample[neighbour_counts.argmax()]
        is_near = (
            cv2.inRange(
                pixels,
                tuple(centre - 1.0 * _MIN_LABEL_DISTANCE),
                tuple(centre + 1.0 * _MIN_LABEL_DISTANCE),
            )
            > 0
        )
        if clusters and not erode_mask(unassigned_mask & is_near, 3).any():
            break  # The remainder is the blend where two regions touch.
        clusters.append((centre.tolist(), unassigned_mask & is_near))
        unassigned_mask = unassigned_mask & ~is_near
    return clusters


def _compute_masked_median(values: np.ndarray, mask: np.ndarray) -> int:
    cumulative_counts = cv2.calcHist([values], [0], mask.view(np.uint8), [256], [0, 256]).cumsum()
    return int(np.searchsorted(cumulative_counts, cumulative_counts[-1] / 2))
