"""Classification scores, all derived from the confusion matrix.

A class with no test image has no scores and is excluded from the averages. Any other ratio with a
denominator of 0 is 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from enformer_mm.data.samples import Sample
from enformer_mm.scoring.intervals import (
    METHOD,
    POOLED_INTERVAL_GROUP_LIMIT,
    Interval,
    compute_bootstrap_intervals,
    replace_degenerate_interval,
    sum_by_group,
)
from enformer_mm.scoring.small_samples import (
    FRACTION,
    SIGNED_FRACTION,
    Bounds,
    combine_intervals,
    compute_binomial_interval,
    compute_count_interval,
    merge_intervals,
)

CLASS_KEYS = ("precision", "recall", "F1", "specificity", "MCC")
KEYS = ("accuracy", *CLASS_KEYS, "multiclass_MCC")
_ONE_VS_REST_KEYS = ("specificity", "MCC", "multiclass_MCC")
PROTOCOL = {
    "task": "classification",
    "definitions": 1,
    "averaging": "macro, each class against the rest",
    "intervals": METHOD,
}


@dataclass(frozen=True, slots=True)
class ClassifiedSample:
    """A sample, its true class index, and the (K,) predicted probabilities."""

    sample: Sample
    truth: int
    probabilities: np.ndarray

    @property
    def predicted(self) -> int:
        """The index of the most probable class."""
        return int(self.probabilities.argmax())


def summarise_classifications(
    rows: Sequence[ClassifiedSample], classes: Sequence[str]
) -> dict[str, Any]:
    """Return the scores.json entry for `rows`. Its confusion matrix has a row per true class."""
    class_count, identity = len(classes), np.eye(len(classes))
    truth, predicted = identity[[r.truth for r in rows]], identity[[r.predicted for r in rows]]
    totals = sum_by_group(
        np.hstack([truth * predicted, truth, predicted]), [r.sample.group for r in rows]
    )
    values = _compute_scores(totals.sum(axis=0)).tolist()
    intervals = _compute_intervals(totals, values)

    def build_score_entry(keys: Sequence[str], indices: slice) -> dict[str, Any]:
        key_intervals = dict(zip(keys, intervals[indices], strict=True))
        return {**dict(zip(keys, values[indices], strict=True)), "intervals": key_intervals}

    summary = {
        "images": len(rows),
        **build_score_entry(KEYS, slice(len(KEYS))),
        "per_class": {
            name: {
                "images": int(truth[:, i].sum()),
                **build_score_entry(CLASS_KEYS, slice(len(KEYS) + i, None, class_count)),
            }
            for i, name in enumerate(classes)
        },
        "confusion_matrix": (truth.T @ predicted).astype(int).tolist(),
    }
    _drop_undefined_scores(summary)
    return summary


def recompute_macro_averages(summary: dict[str, Any]) -> None:
    """Recompute, in place, the macro averages of a `summary` that was saved before version 0.4.

    Earlier versions included a score of 0 in the average for each class with no image.
    """
    classes = summary.get("per_class", {}).values()
    if any(not entry["images"] and "F1" in entry for entry in classes):
        for key in CLASS_KEYS:
            summary[key] = float(np.mean([entry[key] for entry in classes if entry["images"]]))
            summary["intervals"][key] = None
        _drop_undefined_scores(summary)


def _compute_intervals(totals: np.ndarray, values: list[float]) -> list[Interval]:
    """Return a confidence interval for each score in `values`, from per-group counts `totals`."""
    class_count = totals.shape[1] // 3
    keys = [*KEYS, *(key for key in CLASS_KEYS for _ in range(class_count))]
    score_ranges = [SIGNED_FRACTION if key.endswith("MCC") else FRACTION for key in keys]
    intervals = compute_bootstrap_intervals(totals, _compute_scores, score_ranges=score_ranges)
    intervals[0] = replace_degenerate_interval(values[0], intervals[0], len(totals))
    class_groups = np.count_nonzero(totals[:, class_count : 2 * class_count], axis=0).tolist()
    group_counts = [len(totals)] * len(KEYS) + class_groups * len(CLASS_KEYS)
    exact_intervals = _compute_exact_intervals(totals.sum(axis=0), values)
    return [
        merge_intervals(interval, exact_interval)
        if interval and group_count < POOLED_INTERVAL_GROUP_LIMIT
        else interval
        for interval, exact_interval, group_count in zip(
            intervals, exact_intervals, group_counts, strict=True
        )
    ]


def _compute_exact_intervals(sums: np.ndarray, values: list[float]) -> list[Bounds]:
    """Return an interval for each of `values` from the counts `sums`, assuming independent images.

    The intervals are exact for the proportions, and for F1, a function of the Jaccard index. MCC is
    treated as a proportion scaled to [-1, 1], which is exact for two balanced classes.
    """
    true_positives, actual, predicted = np.split(sums, 3)
    total, union = actual.sum(), actual + predicted - true_positives
    class_values = np.reshape(values[len(KEYS) :], (len(CLASS_KEYS), -1))
    jaccard = map(compute_binomial_interval, true_positives, union, strict=True)
    per_class = [
        list(map(compute_binomial_interval, true_positives, predicted, strict=True)),
        list(map(compute_binomial_interval, true_positives, actual, strict=True)),
        [(2 * low / (1 + low), 2 * high / (1 + high)) for low, high in jaccard],
        list(map(compute_binomial_interval, total - union, total - actual, strict=True)),
        [compute_count_interval(mcc * total, total, SIGNED_FRACTION) for mcc in class_values[-1]],
    ]
    weights = ((actual > 0) / np.count_nonzero(actual)).tolist()
    return [
        compute_binomial_interval(true_positives.sum(), total),
        *(
            combine_intervals(*pair, weights)
            for pair in zip(class_values.tolist(), per_class, strict=True)
        ),
        compute_count_interval(values[len(KEYS) - 1] * total, total, SIGNED_FRACTION),
        *(interval for intervals in per_class for interval in intervals),
    ]


def _drop_undefined_scores(summary: dict[str, Any]) -> None:
    """Remove from `summary` the scores of absent classes, and single-class one-vs-rest scores."""
    classes = summary["per_class"].values()
    present_count = sum(entry["images"] > 0 for entry in classes)
    undefined_keys = _ONE_VS_REST_KEYS if present_count < 2 else ()
    for entry in (summary, *classes):
        for key in undefined_keys if entry["images"] else CLASS_KEYS:
            entry.pop(key, None)
            entry["intervals"].pop(key, None)


def _compute_scores(sums: np.ndarray) -> np.ndarray:
    """Return the scores in `KEYS`, followed by each of `CLASS_KEYS` per class.

    Args:
        sums: (..., 3K): each class's true positive, ground-truth and predicted counts.
    """
    true_positives, actual, predicted = np.split(sums, 3, axis=-1)
    total = _sum_over_classes(actual)
    per_class = [
        _divide_or_zero(true_positives, predicted),
        _divide_or_zero(true_positives, actual),
        _divide_or_zero(2 * true_positives, actual + predicted),
        _divide_or_zero(total - actual - predicted + true_positives, total - actual),
        _divide_or_zero(
            true_positives * total - actual * predicted,
            np.sqrt(actual * predicted * (total - actual) * (total - predicted)),
        ),
    ]
    multiclass_mcc = _divide_or_zero(
        _sum_over_classes(true_positives) * total - _sum_over_classes(actual * predicted),
        np.sqrt(
            (total**2 - _sum_over_classes(predicted**2)) * (total**2 - _sum_over_classes(actual**2))
        ),
    )
    macro = [
        _sum_over_classes(scores * (actual > 0)) / _sum_over_classes(actual > 0)
        for scores in per_class
    ]
    return np.concatenate(
        [_sum_over_classes(true_positives) / total, *macro, multiclass_mcc, *per_class], axis=-1
    )


def _sum_over_classes(values: np.ndarray) -> np.ndarray:
    return values.sum(axis=-1, keepdims=True)


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)
