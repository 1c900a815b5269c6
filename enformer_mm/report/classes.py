"""The per-class tables and CSV columns of a multi-class segmentation result."""

from collections.abc import Iterator, Mapping
from typing import Any

from enformer_mm.report.display import Block
from enformer_mm.report.tables import Table, format_interval, format_score
from enformer_mm.scoring.classes import CLASS_KEYS, OVERLAP_KEYS, ClassScores, format_column_name


def build_class_blocks(sets: Mapping[str, Mapping[str, Any]]) -> Iterator[Block]:
    """Yield a table of the per-class scores in `sets`, then a lesion accuracy line per set."""
    rows = [
        [
            name,
            class_name,
            str(entry["images"]),
            format_score(entry.get("Dice")),
            format_interval(entry["intervals"].get("Dice")),
        ]
        + [format_score(entry.get(key)) for key in CLASS_KEYS[1:]]
        for name, summary in sets.items()
        for class_name, entry in summary["classes"].items()
    ]
    header = ["set", "class", "images", "Dice", "95% CI", *CLASS_KEYS[1:]]
    yield Table(header, rows, label_column_count=2, title="By class")
    for name, summary in sets.items():
        if "lesion_accuracy" in summary:
            interval = (
                format_interval(summary["intervals"]["lesion_accuracy"]) or "needs two groups"
            )
            yield (
                f"{name}: lesion_accuracy {format_score(summary['lesion_accuracy'])} "
                f"(95% CI {interval}) over {sum(map(sum, summary['lesion_confusion']))} matched "
                f"lesions. Always answering {get_majority_class(summary)} would score "
                f"{format_score(summary['majority_accuracy'])}."
            )


def get_majority_class(summary: Mapping[str, Any]) -> str:
    """Return the name of the most frequent true class among the matched lesions in `summary`."""
    counts = dict(zip(summary["classes"], map(sum, summary["lesion_confusion"]), strict=True))
    return max(counts, key=counts.__getitem__)


def build_class_cells(scores: ClassScores) -> dict[str, Any]:
    """Return the per_image.csv cells for the class `scores`, keyed by column name."""
    cells: dict[str, Any] = {"class_Dice": scores.dice, "wrong_class": scores.misclassified_count}
    for name, values in scores.values.items():
        cells |= {format_column_name(key, name): values.get(key) for key in OVERLAP_KEYS}
    return cells | {"class_reference": scores.reference}
