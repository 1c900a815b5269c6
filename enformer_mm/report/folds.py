"""The variation of cross-validation scores between folds."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from enformer_mm.report.tables import write_csv

FILE = "by_fold.csv"
type FoldScores = Mapping[str, Mapping[str, Mapping[str, Any]]]
"""Each fold's `Scores.sets`."""
_SUMMARY_KEYS = (
    "mDice",
    "Dice",
    "lesion_recall",
    "lesion_accuracy",
    "false_alarm_rate",
    "accuracy",
    "F1",
)


def compute_fold_statistics(fold_scores: FoldScores) -> dict[str, dict[str, float]]:
    """Return the mean, standard deviation and range of `fold_scores`, keyed by "<set>, <score>".

    Sets that each occur in only one fold are pooled as "held-out sets".
    """
    fold_counts = Counter(name for datasets in fold_scores.values() for name in datasets)
    values = defaultdict(list)
    for datasets in fold_scores.values():
        for name, summary in datasets.items():
            for key in (key for key in _SUMMARY_KEYS if summary.get(key) is not None):
                values[f"{name if fold_counts[name] > 1 else 'held-out sets'}, {key}"].append(
                    summary[key]
                )
    return {
        title: {
            "mean": fmean(scores),
            "sd": stdev(scores),
            "least": min(scores),
            "most": max(scores),
        }
        for title, scores in values.items()
        if len(scores) > 1
    }


def write_fold_scores(
    directory: Path, fold_scores: FoldScores, settings: Mapping[str, Mapping[str, float]]
) -> None:
    """Write by_fold.csv to `directory`: `fold_scores` and `settings`, one row per fold and set."""
    rows = [
        {"fold": fold, "set": name, **settings[fold]}
        | {key: value for key, value in summary.items() if type(value) in (int, float)}
        for fold, datasets in fold_scores.items()
        for name, summary in datasets.items()
    ]
    header = list(dict.fromkeys(key for row in rows for key in row))
    write_csv(directory / FILE, header, (map(row.get, header) for row in rows))
