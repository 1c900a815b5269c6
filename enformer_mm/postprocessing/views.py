"""Segmentation of a recorded frame into its endoscopic views and everything else."""

import cv2
import numpy as np

from enformer_mm.postprocessing.backgrounds import (
    EDGE_CONTRAST,
    compute_contrast,
    detect_background,
    make_kernel,
)

_WORKING_SIZE = 320
_MAX_STROKE_FRACTION = 0.06
"""The maximum width of a text stroke, as a fraction of the frame's shorter side."""
_MIN_VIEW_FRACTION = 0.007
_MAX_MEDIAN_CONTRAST = 56
_MIN_STRAIGHT_FRACTION = 0.3


def find_views(image: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Return a list of uint8 0/1 masks, one per view in the RGB `image`, and the contrast map.

    Each array covers the whole frame, at a resolution of at most `_WORKING_SIZE` pixels per side.
    """
    sampled, averaged = _downsample_frame(image)
    contrast = compute_contrast(averaged)
    foreground = (~detect_background(sampled, averaged, contrast)).view(np.uint8)
    if foreground.all():
        return [foreground], contrast
    kernel = make_kernel(max(int(_MAX_STROKE_FRACTION * min(contrast.shape)), 4) | 1)
    opened_mask = cv2.dilate(cv2.erode(foreground, kernel, borderValue=0), kernel)  # Removes text.
    is_edge = contrast >= EDGE_CONTRAST
    text_mask = (foreground > cv2.dilate(opened_mask, make_kernel(5))) & is_edge
    _, labels, stats, _ = cv2.connectedComponentsWithStats(opened_mask, connectivity=4)
    areas = stats[1:, cv2.CC_STAT_AREA] / opened_mask.size
    is_near_edge = cv2.dilate(is_edge.view(np.uint8), make_kernel(5)).view(bool)
    views: list[np.ndarray] = []
    for index in np.argsort(-areas)[: np.sum(areas >= _MIN_VIEW_FRACTION)]:
        region = (labels == index + 1).view(np.uint8)
        interior = cv2.erode(region, make_kernel(3)).view(bool)
        if areas[index] < 0.15 and np.median(contrast[interior]) > _MAX_MEDIAN_CONTRAST:
            continue  # A block of text.
        if views and not _is_outline_on_edges(region.view(bool) & ~interior, is_near_edge):
            merged = _fill_convex_hull(views[0] | region)
            if not text_mask[merged > views[0]].any():
                views[0] = merged  # Dark tissue had divided one view.
                continue
        _trim_protrusions(region, len(kernel))
        views.append(_fill_concavities(region, foreground, text_mask, is_near_edge))
    return views, contrast


def has_sharp_outline(view: np.ndarray, contrast: np.ndarray) -> bool:
    """Return whether most of the outline of the mask `view` lies on edges in `contrast`.

    Both arguments are results of `find_views`.
    """
    outline = view > cv2.erode(view, make_kernel(3))
    return _is_outline_on_edges(outline, cv2.dilate(contrast, make_kernel(3)) >= EDGE_CONTRAST)


def _downsample_frame(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return nearest-neighbour and area-averaged downsamplings of `image` to `_WORKING_SIZE`."""
    scale = _WORKING_SIZE / max(image.shape[:2])
    if scale >= 1:
        return image, image
    height, width = (max(round(side * scale), 1) for side in image.shape[:2])
    sampled = cv2.resize(image, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    oversampled = cv2.resize(image, (2 * width, 2 * height))
    return sampled, cv2.resize(oversampled, (width, height), interpolation=cv2.INTER_AREA)


def _is_outline_on_edges(outline: np.ndarray, is_near_edge: np.ndarray) -> bool:
    """Return whether more than half of the pixels of `outline` are set in `is_near_edge`."""
    return bool(2 * np.count_nonzero(outline & is_near_edge) > np.count_nonzero(outline))


def _fill_convex_hull(mask: np.ndarray) -> np.ndarray:
    """Return a copy of the uint8 `mask` with its convex hull set to 1."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.fillConvexPoly(mask.copy(), cv2.convexHull(np.vstack(contours)), 1)


def _fill_concavities(
    region: np.ndarray, foreground: np.ndarray, text_mask: np.ndarray, is_near_edge: np.ndarray
) -> np.ndarray:
    """Return a uint8 mask of the convex hull of `region`, excluding concavities in a panel.

    The hull restores tissue that has a background's colour, such as a dark lumen. Two adjacent
    views also form a concavity, which has a sharp outline and contains only background or text.
    """
    contours, _ = cv2.findContours(region, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    filled = cv2.drawContours(np.zeros_like(region), contours, -1, 1, cv2.FILLED)
    hull = _fill_convex_hull(filled)
    count, labels = cv2.connectedComponents(hull - filled, connectivity=4)
    is_concavity = hull > filled
    outline = cv2.dilate(filled, make_kernel(3)) > filled

    def count_pixels(mask: np.ndarray) -> np.ndarray:
        return np.bincount(labels[is_concavity & mask], minlength=count)

    foreground_fraction = count_pixels(foreground > 0) / count_pixels(is_concavity).clip(1)
    is_panel = foreground_fraction < np.where(count_pixels(text_mask), 0.7, 0.3)
    is_panel &= 2 * count_pixels(outline & is_near_edge) > count_pixels(outline)
    hull[is_panel.take(labels)] = 0
    return hull


def _trim_protrusions(region: np.ndarray, max_depth: int) -> None:
    """Zero in place the protrusions up to `max_depth` pixels from a straight side of `region`.

    Text characters adjacent to a view cause these protrusions.
    """
    for rotation_count in range(4):
        rotated = np.rot90(region, rotation_count)
        rows = np.flatnonzero(rotated.any(axis=1))
        starts = rotated.argmax(axis=1)[rows]
        side = np.bincount(starts).argmax()
        if np.mean(starts == side) >= _MIN_STRAIGHT_FRACTION:
            rotated[rows[starts >= side - max_depth], :side] = 0
