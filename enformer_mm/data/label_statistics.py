"""Validation that the labels found in the annotations have exactly one interpretation."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enformer_mm.data.annotations.base import RasterizedAnnotation
from enformer_mm.data.label_map import BACKGROUND, IGNORE_INDEX, POLYP, Label, LabelMap
from enformer_mm.data.samples import Sample
from enformer_mm.errors import ErrorCollector, format_truncated_list
from enformer_mm.files.mask_values import VOC_VOID, get_distinct_values
from enformer_mm.files.soft_masks import GREY_THRESHOLD

_INVERTED_BORDER_FRACTION = 0.7
"""The foreground fraction of the border. Its maximum in the benchmark and NeoPolyp is 0.49."""
_MIN_MASKS_FOR_MAJORITY = 3


@dataclass(frozen=True)
class MaskSummary:
    """The labels and foreground coverage of a rasterized annotation, for `LabelStatistics`."""

    labels: frozenset[Label] = frozenset()
    covers_majority: bool = False
    """Whether it is a mask file whose lesions cover over half of the frame."""
    border_fraction: float = 0.0

    @classmethod
    def from_rasterized(cls, rasterized: RasterizedAnnotation) -> MaskSummary:
        """Return the summary of `rasterized`; foreground coverage is set only for a mask file."""
        labels = rasterized.labels
        if rasterized.orientation is None or 2 * np.count_nonzero(labels) <= labels.size:
            return cls(rasterized.present_labels)
        lesions = (labels > 0) & (labels != IGNORE_INDEX)
        border = np.concatenate([lesions[0], lesions[-1], lesions[:, 0], lesions[:, -1]])
        return cls(rasterized.present_labels, bool(lesions.mean() > 0.5), float(border.mean()))


class LabelStatistics:
    """An accumulator of per-sample labels for dataset-level validation."""

    def __init__(self) -> None:
        self._label_map = LabelMap()
        self._counts: Counter[Label] = Counter()
        self._paths_by_set: dict[str, dict[Label, Path]] = defaultdict(dict)
        """An example annotation path, keyed by set name and label."""
        self._summaries_by_set: dict[str, dict[Path, MaskSummary]] = defaultdict(dict)
        """The summaries of non-empty annotations, keyed by set name and path."""

    def add_sample(self, sample: Sample, summary: MaskSummary) -> None:
        """Record the labels in `summary`, the summary of the annotation of `sample`."""
        if sample.annotation:
            self._label_map, paths = sample.label_map, self._paths_by_set[sample.set_name]
            if summary.labels:
                self._summaries_by_set[sample.set_name][sample.annotation.path] = summary
            for label in summary.labels:
                paths.setdefault(label, sample.annotation.path)
                self._counts[label] += 1

    def describe_encodings(self) -> dict[str, str]:
        """Return a dict of descriptions of the label-to-class mapping, keyed by set name."""
        return {name: self._describe_encoding(paths) for name, paths in self._paths_by_set.items()}

    def validate_labels(self, errors: ErrorCollector, *, is_full_dataset: bool) -> None:
        """Add a message to `errors` for ambiguous labels, absent classes and inverted masks.

        If `is_full_dataset`, every class of `--classes` must occur; otherwise at least one class
        must occur.
        """
        files = {
            label: path for paths in self._paths_by_set.values() for label, path in paths.items()
        }
        if self._label_map.rules:
            self._require_classes(files, errors, is_full_dataset)
            return
        for summaries in self._summaries_by_set.values():
            errors.add_messages(_find_inverted_masks(summaries))
        # Sets from different publishers may use 1 or 255, but a colour always means something.
        non_grey_labels = {
            k: path
            for k, path in files.items()
            if k.name or not (k.mask_value and k.mask_value.is_grey)
        }
        has_names = any(label.name and label.is_class for label in files)
        for paths in [files] if has_names else [*self._paths_by_set.values(), non_grey_labels]:
            unnamed = [label for label in paths if label.name is None]
            if len(_format_labels(unnamed)) > (0 if has_names else 1):
                rarest_label = min(unnamed, key=self._counts.__getitem__)
                errors.add_message(f"{paths[rarest_label]}: {_format_unnamed_labels_error(paths)}")
                return

    def _require_classes(
        self, files: dict[Label, Path], errors: ErrorCollector, is_full_dataset: bool
    ) -> None:
        present = {self._label_map.get_class(label) for label in files}
        absent = [name for name in self._label_map.classes if name not in present]
        if files and absent and (is_full_dataset or len(absent) == len(self._label_map.classes)):
            label_tokens = [token for token, name in self._label_map.rules if name in absent]
            errors.add_message(
                f"{next(iter(files.values())).parent}: no "
                f"annotation has {' or '.join(label_tokens)}, "
                "which --classes names; they have "
                f"{format_truncated_list(_format_labels(files), 20)}."
            )

    def _describe_encoding(self, labels: Iterable[Label]) -> str:
        if not self._label_map.rules and all(
            label.name is None
            and label.mask_value
            and max(label.mask_value.colour) > GREY_THRESHOLD
            for label in labels
        ):
            return f"polyp where the brightest channel is above {GREY_THRESHOLD}"
        by_class = defaultdict(list)
        for label in labels:
            by_class[self._label_map.get_class(label) or BACKGROUND].append(label)
        mappings = (
            (name, " and ".join(_format_labels(paths))) for name, paths in sorted(by_class.items())
        )
        return ", ".join(
            name if label_tokens == name else f"{label_tokens} is {name}"
            for name, label_tokens in mappings
        )


def _find_inverted_masks(summaries: Mapping[Path, MaskSummary]) -> Iterator[str]:
    """Yield an error message for each mask in `summaries` that is probably inverted."""
    majority_masks = {
        path: summary for path, summary in summaries.items() if summary.covers_majority
    }
    is_majority_of_set = len(majority_masks) >= _MIN_MASKS_FOR_MAJORITY and 2 * len(
        majority_masks
    ) > len(summaries)
    for path, summary in majority_masks.items():
        if is_majority_of_set or summary.border_fraction >= _INVERTED_BORDER_FRACTION:
            non_inverted_option = _quote_option(
                f"{POLYP}={'+'.join(_format_labels(summary.labels))}"
            )
            yield (
                f"{path}: the mask looks inverted, since it marks most of the frame. Invert it; "
                f"or, if every mask has a black polyp, pass --classes {POLYP}=0. If the masks are "
                f"right, pass --classes {non_inverted_option}"
            )


def _format_labels(labels: Iterable[Label]) -> list[str]:
    """Return the distinct `--classes` tokens that select `labels`."""
    labels = list(labels)
    mask_values = get_distinct_values(
        label.mask_value for label in labels if label.mask_value and label.name is None
    )
    return [*sorted({label.name for label in labels if label.name is not None}), *mask_values]


def _format_unnamed_labels_error(labels: Iterable[Label]) -> str:
    label_tokens = _format_labels(label for label in labels if label.is_class)
    multiclass_option = ",".join(
        f"class{n}={token}" for n, token in enumerate(label_tokens, start=1)
    )
    suggestions = {
        f"{POLYP}={'+'.join(label_tokens)}": "merges them",
        multiclass_option: "keeps them apart; rename them",
    }
    has_void = any(label.mask_value and label.mask_value.colour == VOC_VOID for label in labels)
    if label_tokens[-1] == "255" and label_tokens[0] == "1" and not has_void:
        suggestions[f"{POLYP}={'+'.join(label_tokens[:-1])},ignore=255"] = (
            "leaves 255 out of losses and scores"
        )
    return "\n    ".join(
        [
            f"the masks have several labels ({', '.join(label_tokens)}), "
            "and not all are named. Say what "
            "they are; any that you leave out is background:",
            *(
                f"--classes {_quote_option(option)}   ({effect})"
                for option, effect in suggestions.items()
            ),
        ]
    )


def _quote_option(text: str) -> str:
    return (
        text if text.replace("#", "") == shlex.quote(text.replace("#", "")) else shlex.quote(text)
    )
