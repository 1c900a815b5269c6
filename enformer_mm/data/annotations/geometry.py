"""Measurements of polygons and boxes: area, rectangularity, bounds and overlap."""

import cv2
import numpy as np
from numpy.typing import ArrayLike

type Bounds = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels. Right and bottom are exclusive."""

_MIN_AREA = 0.25
"""In square pixels. Above the round-off error of collinear points, and below one pixel."""
_MIN_RECTANGLE_SIDE = 4
"""In pixels. The true outline of a region a few pixels wide is often a rectangle."""
_RECTANGLE_TOLERANCE = 0.02
"""As a fraction of the diagonal. It covers the quantization of an oriented box's corners."""


def has_area(points: np.ndarray) -> bool:
    """Return whether the convex hull of (N, 2) `points` has an area of at least `_MIN_AREA`.

    The hull is used so that a self-intersecting polygon is accepted.
    """
    if len(points) < 3:
        return False
    return cv2.contourArea(cv2.convexHull(points.astype(np.float32))) >= _MIN_AREA


def measure_rectangle(points: np.ndarray) -> tuple[int, int] | None:
    """Return the side lengths if (N, 2) `points` are a rectangle at any angle, or else None."""
    corners = points[(points != np.roll(points, 1, axis=0)).any(axis=1)]
    if len(corners) != 4:
        return None
    a, b, c, d = corners
    diagonals = np.hypot(*(c - a)), np.hypot(*(d - b))
    side_lengths = round(np.hypot(*(b - a))), round(np.hypot(*(c - b)))
    # A quadrilateral is a rectangle if its diagonals have one length and one midpoint.
    deviation = max(abs(diagonals[0] - diagonals[1]), np.hypot(*(a + c - b - d)) / 2)
    is_rectangle = deviation <= _RECTANGLE_TOLERANCE * diagonals[0]
    return (
        (min(side_lengths), max(side_lengths))
        if is_rectangle and min(side_lengths) >= _MIN_RECTANGLE_SIDE
        else None
    )


def compute_bounds(mask: np.ndarray) -> Bounds:
    """Return the bounding box of the nonzero pixels of the (H, W) `mask`."""
    left, top, width, height = cv2.boundingRect(np.ascontiguousarray(mask, np.uint8))
    return left, top, left + width, top + height


def compute_overlap(first: ArrayLike, second: ArrayLike, *, of_smaller: bool = False) -> np.ndarray:
    """Return the IoU of `first` and `second`, two broadcastable (…, 4) arrays of `Bounds`.

    With `of_smaller`, the intersection is divided by the smaller box's area instead of the union.
    """
    boxes_a, boxes_b = np.asarray(first, float), np.asarray(second, float)
    side_lengths = np.minimum(boxes_a[..., 2:], boxes_b[..., 2:]) - np.maximum(
        boxes_a[..., :2], boxes_b[..., :2]
    )
    intersection = side_lengths.clip(0).prod(axis=-1)
    area_a, area_b = ((box[..., 2:] - box[..., :2]).prod(axis=-1) for box in (boxes_a, boxes_b))
    denominator = np.minimum(area_a, area_b) if of_smaller else area_a + area_b - intersection
    return intersection / np.maximum(denominator, 1e-9)
