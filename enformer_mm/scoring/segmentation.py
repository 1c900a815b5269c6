"""Segmentation scores per image, and their summary per test set."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from enformer_mm.data.samples import IGNORE_INDEX, Sample
from enformer_mm.files.images import hash_pixels
from enformer_mm.postprocessing.detection import OperatingPoint, compute_polyp_mask
from enformer_mm.postprocessing.lesions import ClassMask, get_lesion_mask
from enformer_mm.scoring import classes
from enformer_mm.scoring.benchmark import THRESHOLDS, compute_benchmark_scores
from enformer_mm.scoring.intervals import METHOD, estimate_means
from enformer_mm.scoring.operating import (
    LESION_IOU,
    compute_hausdorff_95,
    compute_overlap_scores,
    count_lesions,
)

BENCHMARK_KEYS = ("mDice", "mIoU", "wFm", "Sm", "mEm", "maxEm", "MAE")
OPERATING_KEYS = ("Dice", "IoU", "precision", "recall", "HD95")
RATE_KEYS = ("lesion_recall", "lesion_precision", "false_alarm_rate")
KEYS = BENCHMARK_KEYS + OPERATING_KEYS + RATE_KEYS
SIZE_GROUPS = {"under 2%": (0, 0.02), "2–10%": (0.02, 0.1), "over 10%": (0.1, np.inf)}
_RATIOS = {"lesion_recall": ("matched", "lesions"), "lesion_precision": ("matched", "detections")}


@dataclass(frozen=True, slots=True)
class ImageScores:
    """One image's segmentation scores."""

    sample: Sample
    values: dict[str, float]
    """The scores and counts. Those that are undefined for this image are omitted."""
    reference: str
    """A hash of the mask, by which `compare` checks that two results share their ground truth."""
    spans_full_range: bool
    """Whether the map reaches both 0 and its full scale."""
    operating_point: OperatingPoint
    """The operating point of this row. Pooled rows of several models can have different ones."""
    map_path: Path | None = None
    by_class: classes.ClassScores | None = None
    map_full_scale: int | None = None
    """The level that means probability 1 in `map_path`, as `read_map` takes it."""


type Curves = np.ndarray | None
"""(2, 256): Dice and E-measure over the thresholds, for an image with a polyp."""


def score_image(
    sample: Sample,
    levels: np.ndarray,
    labels: np.ndarray,
    operating_point: OperatingPoint,
    map_path: Path | None = None,
    predicted_classes: ClassMask | None = None,
) -> tuple[ImageScores, Curves]:
    """Return the scores and curves of the probability map `levels` against `labels`.

    Args:
        levels: (H, W) uint8 or uint16 probability of any lesion.
        labels: (H, W) ground-truth class indices.
        map_path: The path of the map file, from which the report renders the prediction.
        predicted_classes: The predicted class mask. If set, per-class scores are also computed.
    """
    mask = get_lesion_mask(labels)
    if (ignored := labels == IGNORE_INDEX).any():
        levels = levels * ~ignored
    predicted = compute_polyp_mask(levels, operating_point)
    peak_probability = int(levels.max()) / np.iinfo(levels.dtype).max
    area = int(np.count_nonzero(mask))
    values = {
        "polyp_area": area / mask.size,
        "peak": peak_probability,
        **count_lesions(predicted, mask),
    }
    values |= {
        key: values[numerator] / values[denominator]
        for key, (numerator, denominator) in _RATIOS.items()
        if values[denominator]
    }
    curves = None
    if area:
        benchmark = compute_benchmark_scores(levels, mask)
        values |= benchmark.values | compute_overlap_scores(predicted, mask)
        values["MAE"] /= 1 - np.count_nonzero(ignored) / mask.size
        values["HD95"] = compute_hausdorff_95(predicted, mask)
        curves = np.stack([benchmark.dice_curve, benchmark.e_curve])
    else:
        values["false_alarm_rate"] = float(values["detections"] > 0)
    spans_full_range = bool(peak_probability == 1 and levels.min() == 0)
    by_class = classes.score_classes(predicted_classes, labels) if predicted_classes else None
    mask_hash = hash_pixels(np.packbits(mask, axis=1))
    return ImageScores(
        sample, values, mask_hash, spans_full_range, operating_point, map_path, by_class
    ), curves


@dataclass
class SetScores:
    """An accumulator of one test set's image scores."""

    rows: list[ImageScores] = field(default_factory=list)
    _curve_sums: np.ndarray = field(default_factory=lambda: np.zeros((2, len(THRESHOLDS))))
    _e_curves: list[np.ndarray] = field(default_factory=list)

    def add_row(self, row: ImageScores, curves: Curves) -> None:
        """Append `row`, a result of `score_image`, and accumulate its `curves`."""
        self.rows.append(row)
        if curves is not None:
            self._curve_sums += curves
            self._e_curves.append(curves[1].astype(np.float32))

    def summarise_rows(self) -> dict[str, Any]:
        """Return the set's entry in scores.json, and store `maxEm` in each row."""
        positive_rows = [row for row in self.rows if row.values["polyp_area"]]
        best_threshold = self._curve_sums[1].argmax()
        for row, curve in zip(positive_rows, self._e_curves, strict=True):
            row.values["maxEm"] = float(curve[best_threshold])
        summary: dict[str, Any] = {"images": len(self.rows), "polyp_images": len(positive_rows)}
        summary |= _estimate_row_means(self.rows, KEYS)
        if by_class := [row.by_class for row in self.rows if row.by_class]:
            class_summary = classes.summarise_class_scores(
                by_class, [row.sample.group for row in self.rows]
            )
            summary |= class_summary | {
                "intervals": summary["intervals"] | class_summary["intervals"]
            }
        summary["already_stretched"] = all(row.spans_full_range for row in self.rows)
        if positive_rows:
            summary["dice_curve"] = (
                (self._curve_sums[0, ::-1] / len(positive_rows)).round(4).tolist()
            )
        summary["by_size"] = {
            name: {"images": len(rows), **_estimate_row_means(rows, ("Dice",))}
            for name, (low, high) in SIZE_GROUPS.items()
            if (rows := [row for row in positive_rows if low <= row.values["polyp_area"] < high])
        }
        return summary


def build_protocol(operating_point: OperatingPoint) -> dict[str, Any]:
    """Return the scores.json `protocol` dict for `operating_point`, which `compare` validates."""
    return {
        "task": "segmentation",
        "definitions": 1,
        "resolution": "each mask's own",
        "benchmark_columns": "map stretched to 0–1, 256 thresholds, images with a polyp only",
        "lesion_iou": LESION_IOU,
        "intervals": METHOD,
        **asdict(operating_point),
    }


def _estimate_row_means(rows: list[ImageScores], keys: tuple[str, ...]) -> dict[str, Any]:
    pairs = [(row.values, row.sample.group) for row in rows]
    return estimate_means(pairs, keys, _RATIOS, RATE_KEYS)
