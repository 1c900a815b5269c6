"""Scores of the binary mask that a model outputs at its operating point."""

import math

import cv2
import numpy as np

from enformer_mm.postprocessing.detection import compute_bounding_box

LESION_IOU = 0.25
MIN_RELATIVE_AREA = 0.01
"""The minimum area as a fraction of the largest region. Smaller regions are annotation noise."""
_MAX_BRUTE_FORCE_PAIRS = 2**22
"""Up to this many pairs of boundary pixels, brute force is faster than a k-d tree."""
_PAIRS_PER_BATCH = 2**16
"""A batch of this size fits the CPU cache, and is too small for BLAS to start threads."""
_MAX_FLOAT32_EXTENT = 2048
"""Within a square of this side, float32 holds every sum of squares exactly."""


def compute_overlap_scores(predicted: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    """Return Dice, IoU, precision and recall of boolean `predicted` against a non-empty `mask`.

    An empty prediction has precision 0.
    """
    predicted_area, area, overlap = (
        int(np.count_nonzero(m)) for m in (predicted, mask, predicted & mask)
    )
    return {
        "Dice": 2 * overlap / (predicted_area + area),
        "IoU": overlap / (predicted_area + area - overlap),
        "precision": overlap / max(predicted_area, 1),
        "recall": overlap / area,
    }


def compute_hausdorff_95(predicted: np.ndarray, mask: np.ndarray) -> float:
    """Return the symmetric 95th-percentile Hausdorff distance of `predicted` and `mask`, in px.

    Return the length of the image diagonal if `predicted` is empty.
    """
    if not predicted.any():
        return math.hypot(*mask.shape)
    window = compute_bounding_box(predicted | mask).slices
    predicted_boundary, mask_boundary = (
        _find_boundary_pixels(predicted[window]),
        _find_boundary_pixels(mask[window]),
    )
    return max(
        map(_compute_95th_percentile, _compute_nearest_distances(predicted_boundary, mask_boundary))
    )


def count_lesions(predicted: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    """Return a dict of the counts of lesions in `mask`, detections in `predicted`, and matches."""
    if not (union := predicted | mask).any():
        return {"lesions": 0, "detections": 0, "matched": 0}
    window = compute_bounding_box(union).slices
    detections, lesions = label_regions(predicted[window]), label_regions(mask[window])
    is_valid = select_valid_regions(lesions[1])
    return {
        "lesions": int(is_valid[1:].sum()),
        "detections": len(detections[1]) - 1,
        "matched": len(match_regions(*detections, *lesions, is_valid)),
    }


def match_regions(
    detection_ids: np.ndarray,
    detection_areas: np.ndarray,
    lesion_ids: np.ndarray,
    lesion_areas: np.ndarray,
    is_valid: np.ndarray,
) -> dict[int, int]:
    """Return a dict from detection id to lesion id, matched one-to-one by descending IoU.

    The ids and areas come from `label_regions`. Only lesions with `is_valid` can match.
    """
    intersection = (detection_ids > 0) & (lesion_ids > 0)
    if len(detection_areas) == len(lesion_areas) == 2:  # Fast path: one region each.
        pairs, overlaps = np.array([3]), np.array([np.count_nonzero(intersection)])
    else:
        codes = (
            detection_ids[intersection].astype(np.int64) * len(lesion_areas)
            + lesion_ids[intersection]
        )
        pairs, overlaps = np.unique(codes, return_counts=True)
    detections, lesions = np.divmod(pairs, len(lesion_areas))
    ious = (
        overlaps
        / (detection_areas[detections] + lesion_areas[lesions] - overlaps)
        * is_valid[lesions]
    )
    matches: dict[int, int] = {}
    matched_lesions: set[int] = set()
    for pair in np.argsort(-ious)[: np.count_nonzero(ious >= LESION_IOU)]:
        if detections[pair] not in matches and lesions[pair] not in matched_lesions:
            matches[detections[pair]] = lesions[pair]
            matched_lesions.add(lesions[pair])
    return matches


def label_regions(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the connected component ids of `mask` and their areas. Id 0 is the background."""
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    areas = np.array([0, np.count_nonzero(mask)]) if count == 2 else np.bincount(labels.ravel())
    return labels, areas


def select_valid_regions(areas: np.ndarray) -> np.ndarray:
    """Return a bool mask of the `areas` that are at least `MIN_RELATIVE_AREA` of the maximum."""
    return areas >= MIN_RELATIVE_AREA * areas[1:].max(initial=0)


def _find_boundary_pixels(mask: np.ndarray) -> np.ndarray:
    """Return the (N, 2) coordinates of the pixels that have a 4-neighbour outside `mask`."""
    pixels, kernel = mask.view(np.uint8), cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    eroded = cv2.erode(pixels, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=0)
    return np.reshape(cv2.findNonZero(pixels - eroded), (-1, 2))


def _compute_nearest_distances(
    first_points: np.ndarray, second_points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two-way nearest-neighbour distances of `first_points` and `second_points`."""
    if (
        len(first_points) * len(second_points) > _MAX_BRUTE_FORCE_PAIRS
        or max(first_points.max(), second_points.max()) >= _MAX_FLOAT32_EXTENT
    ):
        from scipy.spatial import KDTree  # The import takes longer than scoring 20 images.

        trees = [
            KDTree(points, leafsize=32, balanced_tree=False)
            for points in (first_points, second_points)
        ]
        return trees[1].query(first_points)[0], trees[0].query(second_points)[0]
    # |a - b|² = |a|² - 2 a·b + |b|², as one matrix product.
    a, b = np.ones((len(first_points), 4), np.float32), np.ones((4, len(second_points)), np.float32)
    a[:, :2], b[:2] = (
        first_points - _MAX_FLOAT32_EXTENT // 2,
        second_points.T - _MAX_FLOAT32_EXTENT // 2,
    )
    a[:, 2], b[3] = np.einsum("ij,ij->i", a[:, :2], a[:, :2]), b[0] ** 2 + b[1] ** 2
    b[:2] *= -2
    forward, backward, batch_size = [], [], max(_PAIRS_PER_BATCH // len(second_points), 1)
    for start in range(0, len(first_points), batch_size):
        squared_distances = a[start : start + batch_size] @ b
        forward.append(squared_distances.min(axis=1))
        backward.append(squared_distances.min(axis=0))
    return np.sqrt(np.concatenate(forward), dtype=float), np.sqrt(
        np.min(backward, axis=0), dtype=float
    )


def _compute_95th_percentile(values: np.ndarray) -> float:
    return float(np.interp(0.95 * (len(values) - 1), np.arange(len(values)), np.sort(values)))
