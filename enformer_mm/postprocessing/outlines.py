"""Conversion of a mask to polygons with few enough vertices to edit by hand."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from enformer_mm.data.annotations.labelme import LabelMeGeometry
from enformer_mm.data.annotations.shapes import Polygons, pack_floats

_MIN_DICE = 0.985
"""The minimum Dice between a lesion and its rasterized polygon."""
_UPSAMPLING_FACTOR = 4
"""Contours run through pixels' centres, so edges are traced on a finer grid."""


def trace_polygons(mask: np.ndarray, *, on_edges: bool) -> Iterator[np.ndarray]:
    """Yield an (N, 2) polygon of x and y coordinates for each connected region of `mask`.

    The annotation formats have no holes, so each hole is joined to the outline by a zero-width cut.

    Args:
        mask: An (H, W) binary mask.
        on_edges: Whether to trace along pixel edges, as in COCO and YOLO, or through the outermost
            pixels, as in LabelMe.
    """
    count, labels, boxes, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    for label in range(1, count):
        left, top, width, height, _ = boxes[label]
        region = labels[top : top + height, left : left + width] == label
        yield _trace_simplified_polygon(region, on_edges) + np.array([left, top])


def _trace_simplified_polygon(region: np.ndarray, on_edges: bool) -> np.ndarray:
    """Return the (N, 2) polygon of `region` at the largest tolerance that reaches `_MIN_DICE`."""
    scale, area = _UPSAMPLING_FACTOR if on_edges else 1, int(np.count_nonzero(region))
    upsampled = region.repeat(scale, axis=0).repeat(scale, axis=1).view(np.uint8)
    contours, _ = cv2.findContours(upsampled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    outer, *holes = sorted(contours, key=cv2.contourArea, reverse=True)
    for tolerance in [*(area**0.5 * scale / 25 * 0.8**step for step in range(14)), 0]:
        rings = [outer, *(hole for hole in holes if cv2.contourArea(hole) > (3 * tolerance) ** 2)]
        points = _join_rings(
            [cv2.approxPolyDP(ring, tolerance, closed=True)[:, 0] for ring in rings]
        )
        points = np.resize(points, (max(len(points), 3), 2))
        points = np.round((points + 0.5) / scale, 2) if on_edges else points.astype(float)
        ring = pack_floats(points.ravel())
        rasterized = (Polygons((ring,)) if on_edges else LabelMeGeometry("polygon", ring)).to_mask(
            region.shape
        )
        if 2 * np.sum(rasterized & region) >= _MIN_DICE * (area + np.sum(rasterized)):
            break
    return points


def _join_rings(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Return one polygon that joins each hole, `rings[1:]`, to a nearby vertex of the outline."""
    points = rings[0]
    for hole in rings[1:]:
        distances = np.linalg.norm(points - hole[0], axis=1)
        start = int(distances.argmin())
        rolled = np.roll(hole, -np.linalg.norm(hole - points[start], axis=1).argmin(), axis=0)
        points = np.concatenate([points[: start + 1], rolled, rolled[:1], points[start:]])
    return points
