"""Detection of a recorder's borders and panels by their uniformity, whatever their colour."""

from collections.abc import Iterator

import cv2
import numpy as np

EDGE_CONTRAST = 24
"""The intensity range of a 3×3 neighbourhood from which it counts as an edge."""
_FLATNESS_THRESHOLDS = (2, 6, 14)
"""Contrast limits: low ones separate panels from tissue; high ones allow noise and gradients."""
_MIN_AREA_FRACTION = 0.001
_MIN_SPAN_FRACTION = 0.45
_MIN_MARGIN_FRACTION = 0.15
_MAX_REGION_COUNT = 12
_MAX_FIT_PIXELS = 400
_MIN_TEXT_DIFFERENCE = 16
"""A smaller deviation from a region's colour is compression error, not text."""
_BLACK_LEVEL = 4
_DARK_LEVEL = 32


def compute_channel_maximum(image: np.ndarray) -> np.ndarray:
    """Return the (H, W) per-pixel maximum of an RGB `image`, faster than `image.max(axis=2)`."""
    red, green, blue = cv2.split(image)
    return cv2.max(cv2.max(red, green), blue)


def make_kernel(size: int) -> np.ndarray:
    """Return a `size` × `size` uint8 structuring element of ones."""
    return np.ones((size, size), np.uint8)


def compute_contrast(image: np.ndarray) -> np.ndarray:
    """Return the (H, W) 3×3 morphological gradient of `image`, maximized over its channels."""
    return compute_channel_maximum(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, make_kernel(3)))


def detect_background(
    sampled: np.ndarray, averaged: np.ndarray, contrast: np.ndarray
) -> np.ndarray:
    """Return an (H, W) bool mask of the pixels that have the colour of a border or panel.

    Args:
        sampled: The RGB frame downsampled without filtering, which keeps the gaps inside text.
        averaged: The frame at the same size with filtering, which reduces noise.
        contrast: `compute_contrast(averaged)`.
    """
    background = _detect_dark_border(sampled, contrast)
    for transpose in (np.asarray, cv2.transpose):
        known_background = transpose(background.view(np.uint8)).view(bool)
        background |= transpose(_detect_horizontal_bars(transpose(sampled), known_background)).view(
            bool
        )
    ringing = cv2.erode(contrast, make_kernel(3)) // 4  # Compression error between strokes.
    for threshold in _FLATNESS_THRESHOLDS:
        for indices, is_peripheral in _iter_flat_regions(contrast <= threshold, background):
            if not (is_peripheral or threshold == _FLATNESS_THRESHOLDS[0]):
                continue
            if (expected := _fit_background_colours(indices, averaged, is_peripheral)) is None:
                continue
            difference = compute_channel_maximum(cv2.absdiff(sampled, expected))
            tolerance = 3 + 2 * int(np.median(difference.take(indices)))
            matches = cv2.subtract(difference, ringing) <= tolerance
            panel = _select_component(matches, indices)
            left, top, width, height = cv2.boundingRect(panel)
            window = slice(top, top + height), slice(left, left + width)
            side_count = _count_straight_sides(panel[window])
            is_text = (panel > matches) & (difference >= _MIN_TEXT_DIFFERENCE)
            is_title_card = _get_margin_pixels(panel).mean() > 0.75 and is_text.mean() > 0.002
            if not is_title_card and _is_mucosa_contact_view(panel, averaged):
                continue
            if _is_peripheral((left, top, width, height), panel.shape):
                is_aligned = (
                    side_count >= 2 or _get_margin_pixels(panel).mean() >= _MIN_MARGIN_FRACTION
                )
                if is_aligned and _has_step_edge(panel, difference, background | matches):
                    background |= matches
            elif side_count == 4 and threshold == _FLATNESS_THRESHOLDS[0]:  # A text box.
                background[window] |= matches[window]
    return background


def _detect_dark_border(sampled: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Return a bool mask of the pixels of `sampled` that are black or match the border colour.

    The border is detected without an edge test, since the adjacent tissue may be equally dark.
    """
    brightness = compute_channel_maximum(sampled)
    matches = brightness <= _BLACK_LEVEL
    is_border = _get_margin_pixels((brightness <= _DARK_LEVEL) & (contrast < EDGE_CONTRAST))
    if is_border.mean() < _MIN_MARGIN_FRACTION:
        return matches
    difference = compute_channel_maximum(
        cv2.absdiff(
            sampled, _make_median_colour_image(_get_margin_pixels(sampled)[is_border], sampled)
        )
    )
    median_difference = int(np.median(_get_margin_pixels(difference)[is_border]))
    matches |= difference <= 3 + min(median_difference, 4)
    # Dark tissue has the same colour locally, but is neither as flat nor beside text.
    is_flat = contrast <= 2 + 2 * int(np.median(_get_margin_pixels(contrast)[is_border]))
    matches &= is_flat | (cv2.dilate(contrast, make_kernel(3)) >= 2 * EDGE_CONTRAST)
    return matches | (brightness <= _DARK_LEVEL // 2) & (contrast <= _FLATNESS_THRESHOLDS[0])


def _get_margin_pixels(array: np.ndarray) -> np.ndarray:
    """Return the pixels of the three outermost rows and columns of `array`, concatenated."""
    sides = array[:3], array[-3:], array[:, :3], array[:, -3:]
    return np.concatenate([side.reshape(-1, *array.shape[2:]) for side in sides])


def _detect_horizontal_bars(sampled: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return a uint8 mask of the top and bottom bars of `sampled`: runs of near-uniform rows.

    Rows are tested separately, since the colour may vary by row and a bar with text may contain no
    uniform region.
    """
    height, width = background.shape
    sampled_columns = sampled[:, :: max(width // 24, 1)]
    medians = np.sort(sampled_columns, axis=1, kind="stable")[
        :, sampled_columns.shape[1] // 2, None
    ]
    difference = compute_channel_maximum(cv2.absdiff(sampled, cv2.resize(medians, (width, height))))
    matches = (difference <= 5).view(np.uint8)
    is_uniform = np.count_nonzero(matches, axis=1) >= 0.4 * width
    bars = np.zeros_like(matches)
    for rows in (np.arange(height), np.arange(height)[::-1]):
        uniform_count = np.cumsum(is_uniform[rows])
        is_end = is_uniform[rows] & (uniform_count >= 0.6 * np.arange(1, height + 1))
        length = 1 + np.flatnonzero(is_end).max(initial=-1)
        bar = rows[:length]
        if not 1 < length < 0.45 * height or (matches[bar] > background[bar]).mean() < 0.1:
            continue
        panel = np.zeros_like(matches)
        panel[bar] = 1
        colour = _make_median_colour_image(medians[bar[-2]], sampled)
        if _has_step_edge(panel, compute_channel_maximum(cv2.absdiff(sampled, colour)), background):
            bars[bar] = matches[bar]
    return bars


def _make_median_colour_image(colours: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return an image with the size of `reference`, filled with the median of (N, 3) `colours`."""
    median = np.median(colours, axis=0).round().astype(np.uint8)
    return cv2.merge([np.full(reference.shape[:2], level) for level in median])


def _iter_flat_regions(
    flat: np.ndarray, background: np.ndarray
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield `(indices, is_peripheral)` for the largest components of `flat` outside `background`.

    `indices` is a sample of the component's flattened pixel indices. `is_peripheral` is whether it
    touches the frame's edge or satisfies `_is_peripheral`.
    """
    _, labels = cv2.connectedComponents(flat.view(np.uint8), connectivity=4, ltype=cv2.CV_16U)
    areas = np.bincount(labels[flat], minlength=1)
    for label in np.argsort(-areas)[:_MAX_REGION_COUNT].tolist():
        if areas[label] < max(_MIN_AREA_FRACTION * flat.size, 16):
            return
        region_mask = labels == label
        indices = np.flatnonzero(region_mask)[:: -(-areas[label] // _MAX_FIT_PIXELS)]
        if background.take(indices).mean() < 0.9:
            left, top, width, height = cv2.boundingRect(region_mask.view(np.uint8))
            margin = min(left, top, flat.shape[1] - left - width, flat.shape[0] - top - height)
            yield indices, not margin or _is_peripheral((left, top, width, height), flat.shape)


def _is_peripheral(bounds: tuple[int, int, int, int], shape: tuple[int, ...]) -> bool:
    """Return whether `bounds` is in a corner of a frame of `shape`, or spans a minimum length.

    `bounds` is (left, top, width, height). The minimum is `_MIN_SPAN_FRACTION` of either axis.
    """
    left, top, width, height = bounds
    is_in_corner = left in (0, shape[1] - width) and top in (0, shape[0] - height)
    return is_in_corner or max(width / shape[1], height / shape[0]) >= _MIN_SPAN_FRACTION


def _fit_background_colours(
    indices: np.ndarray, image: np.ndarray, allow_gradient: bool
) -> np.ndarray | None:
    """Fit a constant colour, or a gradient if `allow_gradient`, to `image` at flat `indices`.

    Return the fit as an RGB array of the size of `image`, or None if the residual is too large.
    """
    height, width = image.shape[:2]
    rows, columns = np.divmod(indices, width)
    colours = image[rows, columns].astype(np.float32)
    neighbours = (
        image[(rows + 1).clip(max=height - 1), (columns + 1).clip(max=width - 1)] / 2
        + image[(rows - 1).clip(0), (columns - 1).clip(0)] / 2
    )
    noise = np.abs(colours - neighbours).mean()
    if np.abs(colours - colours.mean(axis=0)).mean() <= max(0.6, 1.1 * noise):
        return _make_median_colour_image(colours, image)
    if not allow_gradient:
        return None
    terms = _get_quadratic_terms((columns + 0.5) / width, (rows + 0.5) / height)
    for term_count in (3, 6):  # A plane extrapolates better, so it comes first.
        weights = np.linalg.lstsq(terms[:, :term_count], colours)[0]
        if np.abs(colours - terms[:, :term_count] @ weights).mean() <= max(1.2, 1.1 * noise):
            grid_y, grid_x = (np.mgrid[:48, :48] + 0.5) / 48
            coarse_colours = _get_quadratic_terms(grid_x, grid_y)[..., :term_count] @ weights
            return cv2.resize(coarse_colours.clip(0, 255).round().astype(np.uint8), (width, height))
    return None


def _get_quadratic_terms(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the six monomials of `x` and `y` up to degree 2, stacked along the last axis."""
    return np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=-1)


def _select_component(matches: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return a uint8 mask of the component of `matches` that contains the most `indices`.

    A morphological closing first fills the holes caused by text in `matches`.
    """
    closed = cv2.morphologyEx(matches.view(np.uint8), cv2.MORPH_CLOSE, make_kernel(7))
    _, labels = cv2.connectedComponents(closed)
    label = np.bincount(labels.take(indices), minlength=2)[1:].argmax() + 1
    return (labels == label).view(np.uint8)


def _count_straight_sides(mask: np.ndarray) -> int:
    """Return the number of sides of `mask`, from 0 to 4, that are mostly nonzero."""
    return sum(side.mean() > 0.75 for side in (mask[0], mask[-1], mask[:, 0], mask[:, -1]))


def _has_step_edge(panel: np.ndarray, difference: np.ndarray, excluded: np.ndarray) -> bool:
    """Return whether the colour distance `difference` has a step edge at the boundary of `panel`.

    Overexposed or smooth tissue has a gradual transition instead. Pixels in `excluded` are ignored.
    """
    distance = cv2.distanceTransform(1 - panel, cv2.DIST_C, 3)
    near_differences, far_differences = (
        difference[(distance == steps) & ~excluded] for steps in (2, 6)
    )
    if len(far_differences) <= len(near_differences) / 4 or not len(near_differences):
        return True
    return bool(np.median(near_differences) >= max(0.7 * np.median(far_differences), 16))


def _is_mucosa_contact_view(region: np.ndarray, image: np.ndarray) -> bool:
    """Return whether `region` is red in `image` and covers its centre, as on mucosal contact."""
    centre = tuple(slice(side // 3, side - side // 3) for side in region.shape)
    red, green, blue, _ = cv2.mean(image, region)
    return bool(red > max(green, blue) + 16 and region[centre].mean() > 0.6)
