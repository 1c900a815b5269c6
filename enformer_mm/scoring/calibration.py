"""The validation score, and the selection of an operating point by that score."""

from collections.abc import Sequence
from itertools import groupby, product, starmap

import numpy as np

from enformer_mm.postprocessing.detection import ConnectedRegions, OperatingPoint
from enformer_mm.postprocessing.lesions import classify_regions
from enformer_mm.scoring.intervals import sum_by_group

CANDIDATE_OPERATING_POINTS = tuple(
    starmap(
        OperatingPoint,
        product(
            (0.5, 0.3, 0.7),
            (0.0, 0.0005, 0.002),
            (0.0, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.998, 0.999),
        ),
    )
)
"""The candidate operating points. The default is first, because ties select the lowest index."""
MIN_RELATIVE_RECALL = 0.98
"""A candidate's minimum recall of polyp frames, relative to the default operating point's."""


def choose_operating_point(
    scores: np.ndarray,
    has_polyp: np.ndarray,
    groups: Sequence[str | None],
    class_scores: np.ndarray | None = None,
) -> int:
    """Return the index of the best column of `scores`, or 0 if no improvement is significant.

    A candidate must retain `MIN_RELATIVE_RECALL` of the detected polyps and improve the score by
    over two standard errors, a margin that one group alone cannot reach. Otherwise one polyp-free
    video could select a high threshold, whose recall would be much lower on other equipment.

    Args:
        scores: (images, points) validation scores.
        has_polyp: (images,) bool, True for each image that contains a polyp.
        groups: Each image's group id (patient or video), or None.
        class_scores: (images, K, points) results of `compute_class_scores`. If set, the recall
            condition applies to each class.
    """
    group_improvements = sum_by_group(scores - scores[:, :1], groups)
    improvement, standard_error = (
        group_improvements.sum(axis=0),
        np.sqrt(np.square(group_improvements).sum(axis=0)),
    )
    detected = np.count_nonzero(scores[has_polyp], axis=0)
    detected = (
        detected[None] if class_scores is None else np.count_nonzero(class_scores > 0, axis=0)
    )
    retains_recall = (detected >= MIN_RELATIVE_RECALL * detected[:, :1]).all(axis=0)
    return int(
        np.where(retains_recall & (improvement > 2 * standard_error), improvement, 0).argmax()
    )


def compute_validation_scores(
    levels: np.ndarray, mask: np.ndarray, operating_points: Sequence[OperatingPoint]
) -> list[float]:
    """Return the Dice of the map `levels` against `mask` at each of `operating_points`.

    A frame with no polyp scores 1 if nothing is detected, and 0 otherwise.
    """
    area, scores = np.count_nonzero(mask), []
    for threshold, threshold_points in groupby(
        operating_points, key=lambda operating_point: operating_point.threshold
    ):
        regions = ConnectedRegions(levels, threshold)
        foreground_ids = regions.labels[mask[regions.window.slices]]
        overlaps = np.bincount(foreground_ids, minlength=len(regions.areas) + 1)[1:]
        for operating_point in threshold_points:
            accepted = regions.select_accepted_regions(operating_point)
            total = regions.areas[accepted].sum() + area
            scores.append(float(2 * overlaps[accepted].sum() / total) if total else 1.0)
    return scores


def compute_class_scores(
    levels: np.ndarray,
    class_probabilities: np.ndarray,
    labels: np.ndarray,
    operating_points: Sequence[OperatingPoint],
) -> np.ndarray:
    """Return each class's Dice as (K, len(operating_points)); NaN for a class not in `labels`.

    Args:
        levels: (H, W) quantized probability of any lesion.
        class_probabilities: (K, H, W) class probabilities.
        labels: (H, W) ground-truth class indices, with 0 for background.
    """
    scores = np.full((len(class_probabilities), len(operating_points)), np.nan)
    areas = np.bincount(labels.ravel(), minlength=len(class_probabilities) + 1)[
        1 : len(class_probabilities) + 1
    ]
    if not areas.any():
        return scores
    for threshold in {operating_point.threshold for operating_point in operating_points}:
        regions = ConnectedRegions(levels, threshold)
        columns = [
            i
            for i, operating_point in enumerate(operating_points)
            if operating_point.threshold == threshold
        ]
        accepted = np.array([regions.select_accepted_regions(operating_points[i]) for i in columns])
        predicted = classify_regions(regions, accepted.max(axis=0), class_probabilities)[
            regions.window.slices
        ]
        for index in np.flatnonzero(areas):
            class_mask = predicted == index + 1
            predicted_areas, overlaps = (
                accepted @ np.bincount(regions.labels[mask], minlength=accepted.shape[1] + 1)[1:]
                for mask in (class_mask, class_mask & (labels[regions.window.slices] == index + 1))
            )
            scores[index, columns] = 2 * overlaps / (predicted_areas + areas[index])
    return scores


def blend_class_scores(scores: np.ndarray, class_scores: np.ndarray) -> np.ndarray:
    """Return (images, points) `scores` averaged with the class scores, for images with a lesion.

    Such an image has weight 1/√n if its rarest class occurs in n images, so that rare classes
    affect the result. The weights are normalized to mean 1. The shape of `class_scores` is
    (images, K, points).
    """
    present = ~np.isnan(class_scores[:, :, 0])
    if not (has_lesion := present.any(axis=1)).any():
        return scores
    weights = (present[has_lesion] / np.sqrt(present.sum(axis=0).clip(min=1))).max(
        axis=1, keepdims=True
    )
    scores, class_means = scores.copy(), np.nanmean(class_scores[has_lesion], axis=1)
    scores[has_lesion] = (scores[has_lesion] + class_means) / 2 * weights / weights.mean()
    return scores
