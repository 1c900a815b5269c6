"""Multi-class scores: the overlap of each class, and the class assigned to each lesion."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from enformer_mm.data.samples import IGNORE_INDEX
from enformer_mm.files.images import encode_image, hash_pixels
from enformer_mm.postprocessing.detection import compute_bounding_box
from enformer_mm.postprocessing.lesions import ClassMask, get_lesion_mask
from enformer_mm.scoring.intervals import Row, estimate_means
from enformer_mm.scoring.operating import (
    compute_overlap_scores,
    label_regions,
    match_regions,
    select_valid_regions,
)

OVERLAP_KEYS = ("Dice", "IoU", "precision", "recall")
_RATE_KEYS = ("lesion_recall", "lesion_precision", "false_alarm_rate")
CLASS_KEYS = OVERLAP_KEYS + _RATE_KEYS
DATASET_KEYS = ("class_Dice", "lesion_accuracy", "majority_accuracy")
_PREVIEW_SIZE = (320, 320)
_RATIOS = {"lesion_recall": ("right", "lesions"), "lesion_precision": ("right", "detections")}
_ACCURACIES = {
    "lesion_accuracy": ("right", "matched"),
    "majority_accuracy": ("majority", "matched"),
}


@dataclass(frozen=True, slots=True)
class ClassScores:
    """One image's scores per class."""

    values: dict[str, dict[str, float]]
    """The scores per class. Undefined scores are omitted."""
    matches: list[tuple[int, int]]
    """The 0-based true and predicted class of each matched lesion."""
    reference: str
    """A hash of the ground-truth labels."""
    png: bytes
    """The downsampled predicted labels, so that a report can draw them without their file."""

    def decode_preview(self) -> np.ndarray:
        """Return the predicted labels as a (320, 320) uint8 array."""
        return np.asarray(cv2.imdecode(np.frombuffer(self.png, np.uint8), cv2.IMREAD_GRAYSCALE))

    @property
    def dice(self) -> float | None:
        """The mean Dice over the classes in the ground truth, or None if there are none."""
        scores = [values["Dice"] for values in self.values.values() if "Dice" in values]
        return float(np.mean(scores)) if scores else None

    @property
    def misclassified_count(self) -> int:
        """The number of matched lesions with the wrong class."""
        return sum(true != predicted for true, predicted in self.matches)

    def list_nonzero_classes(self, key: str) -> list[str]:
        """Return the names of the classes whose count `key`, 'lesions' or 'detections', is > 0."""
        return [name for name, values in self.values.items() if values[key]]


def format_column_name(key: str, class_name: str) -> str:
    """Return the column name of the score `key` for `class_name`, such as 'Dice(adenoma)'."""
    return f"{key}({class_name})"


def score_classes(mask: ClassMask, labels: np.ndarray) -> ClassScores:
    """Return the `ClassScores` of `mask` against (H, W) `labels`, excluding ignored pixels."""
    reference, valid = hash_pixels(labels), labels != IGNORE_INDEX
    window = compute_bounding_box(get_lesion_mask(labels) | (mask.labels > 0)).slices
    predicted, truth = ((array * valid)[window] for array in (mask.labels, labels))
    detections, lesions = (
        _LesionComponents.from_labels(predicted),
        _LesionComponents.from_labels(truth),
    )
    pairs = match_regions(
        detections.ids, detections.areas, lesions.ids, lesions.areas, lesions.is_valid
    )
    matches = [
        (int(lesions.classes[j]) - 1, int(detections.classes[i]) - 1) for i, j in pairs.items()
    ]
    values = {}
    for index, name in enumerate(mask.names):
        class_values: dict[str, float] = {
            "lesions": int(np.count_nonzero(lesions.is_valid & (lesions.classes == index + 1))),
            "detections": int(np.count_nonzero(detections.classes == index + 1)),
            "right": matches.count((index, index)),
        }
        if class_values["lesions"]:
            class_values |= compute_overlap_scores(predicted == index + 1, truth == index + 1)
        else:
            class_values["false_alarm_rate"] = float(class_values["detections"] > 0)
        values[name] = class_values
    preview = cv2.resize(mask.labels, _PREVIEW_SIZE, interpolation=cv2.INTER_NEAREST_EXACT)
    return ClassScores(values, matches, reference, encode_image(preview, ".png"))


def summarise_class_scores(
    rows: Sequence[ClassScores], groups: Sequence[str | None]
) -> dict[str, Any]:
    """Return the multi-class fields of a test set's entry in scores.json, computed from `rows`.

    The confusion matrix has one row per true class.
    """
    names = list(rows[0].values)
    confusion = np.zeros((len(names),) * 2, int)
    for row in rows:
        for pair in row.matches:
            confusion[pair] += 1
    majority_class = confusion.sum(axis=1).argmax()
    overall_rows: list[Row] = []
    for row, group in zip(rows, groups, strict=True):
        counts: dict[str, float] = {
            "matched": len(row.matches),
            "right": len(row.matches) - row.misclassified_count,
            "majority": sum(true == majority_class for true, _ in row.matches),
        }
        overall_rows.append(
            (counts if row.dice is None else {**counts, "class_Dice": row.dice}, group)
        )
    classes = {}
    for name in names:
        class_rows = [(row.values[name], group) for row, group in zip(rows, groups, strict=True)]
        classes[name] = {
            "images": sum("Dice" in values for values, _ in class_rows),
            "lesions": sum(values["lesions"] for values, _ in class_rows),
            **estimate_means(class_rows, CLASS_KEYS, _RATIOS, _RATE_KEYS),
        }
    return {
        **estimate_means(overall_rows, DATASET_KEYS, _ACCURACIES, _ACCURACIES),
        "classes": classes,
        "lesion_confusion": confusion.tolist(),
    }


@dataclass(frozen=True)
class _LesionComponents:
    """The connected components of each class, with ids from 1."""

    ids: np.ndarray
    areas: np.ndarray
    classes: np.ndarray
    is_valid: np.ndarray
    """Whether each component has `MIN_RELATIVE_AREA` of the largest area in its class."""

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> _LesionComponents:
        """Label the connected components of each class in (H, W) `labels`."""
        ids, areas, classes, valid_flags = np.zeros(labels.shape, np.int32), [0], [0], [False]
        for class_index in np.flatnonzero(np.bincount(labels.ravel())[1:]) + 1:
            class_ids, class_areas = label_regions(class_mask := labels == class_index)
            ids[class_mask] = class_ids[class_mask] + len(areas) - 1
            areas += class_areas[1:].tolist()
            classes += [int(class_index)] * (len(class_areas) - 1)
            valid_flags += select_valid_regions(class_areas)[1:].tolist()
        return cls(ids, np.array(areas), np.array(classes), np.array(valid_flags))
