"""The result directory that `test` and `score` write, and `compare` reads."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import isclose
from pathlib import Path
from statistics import fmean
from typing import Any

from enformer_mm.errors import UserError, wrap_errors
from enformer_mm.files.atomic import write_text
from enformer_mm.files.text import decode_text
from enformer_mm.postprocessing.detection import OperatingPoint
from enformer_mm.report.display import Displayable
from enformer_mm.report.tables import escape_csv_cell, write_csv
from enformer_mm.scoring import classification, video
from enformer_mm.scoring.classes import OVERLAP_KEYS, format_column_name
from enformer_mm.scoring.segmentation import BENCHMARK_KEYS, OPERATING_KEYS
from enformer_mm.version import __version__

_READ_ERRORS = (OSError, ValueError, KeyError, TypeError, csv.Error)
FORMAT = 1
FILES: tuple[str, ...] = ("scores.json", "per_image.csv", "report.html", "confusion_matrix.png")
FILES += ("maps", "classes", "per_video.csv", "per_polyp.csv", "videos.html")


class Scores(Displayable):
    """The result of `test` or `score`. A saved result is path-like, so `compare` accepts it.

    Attributes:
        sets: Each test set's entry in scores.json: its scores, as fractions, and their 95%
            confidence `intervals`, each (low, high) or None. A segmentation set with polyps also
            has a (256,) `dice_curve` over ascending thresholds. A classification set has a (K, K)
            `confusion_matrix`, as nested lists with a row per true class.
        protocol: The settings with which the scores were computed.
        directory: The output directory, or None if the result was not saved.
    """

    sets: dict[str, dict[str, Any]]
    protocol: dict[str, Any]
    directory: Path | None = None

    def save_results(self, directory: Path) -> None:
        """Write scores.json, the CSV files and the HTML report to `directory`."""
        raise NotImplementedError

    def __fspath__(self) -> str:
        if not self.directory:
            raise UserError("These scores were not saved. Score them again with `out`.")
        return str(self.directory)

    def _describe_output(self) -> list[str]:
        """Return a list with one message naming `directory`, or [] if `directory` is None."""
        if not self.directory:
            return []
        return [
            f"Saved the scores, with intervals, in {self.directory}. Open "
            f"{self.directory / 'report.html'}"
        ]


@dataclass(frozen=True)
class ComparisonColumns:
    """The score keys that `compare` displays, tests by default, and supports in paired tests."""

    displayed: tuple[str, ...]
    tested: tuple[str, ...]
    pairable: tuple[str, ...]
    """The scores that are unweighted means over images, or ratios of per-video counts."""


_COLUMNS = {
    "video": ComparisonColumns(
        tuple(video.RATIOS), ("polyp_sensitivity", "false_alarms_per_minute"), tuple(video.RATIOS)
    ),
    "classification": ComparisonColumns(classification.KEYS, ("accuracy",), ("accuracy",)),
    "segmentation": ComparisonColumns(
        BENCHMARK_KEYS,
        ("mDice", "false_alarm_rate"),
        (*BENCHMARK_KEYS, *OPERATING_KEYS, "false_alarm_rate"),
    ),
}


@dataclass(frozen=True)
class StoredResult:
    """The parsed contents of scores.json, per_image.csv and per_video.csv in one directory."""

    directory: Path
    sets: dict[str, dict[str, Any]]
    protocol: dict[str, Any]
    rows: list[dict[str, str]]
    video_rows: list[dict[str, str]] = field(default_factory=list)

    @classmethod
    def from_directory(cls, path: Path) -> StoredResult:
        """Read and validate the result directory `path`, or its parent if `path` is a file."""
        directory = path.parent if path.is_file() else path
        message = f"{directory}: not a result of `enformer test` or `enformer score`"
        with wrap_errors(_READ_ERRORS, lambda error: f"{message} ({error})."):
            scores = json.loads((directory / "scores.json").read_bytes())
            sets = scores["sets"]
            is_video = ["videos" in summary for summary in sets.values()]
            rows = [] if is_video and all(is_video) else _read_rows(directory / "per_image.csv")
            video_rows = _read_rows(directory / "per_video.csv") if any(is_video) else []
            result = cls(directory, sets, _upgrade_protocol(scores["protocol"]), rows, video_rows)
        for name, is_consistent in (
            ("per_image", result._has_consistent_image_rows),
            ("per_video", result._has_consistent_video_rows),
        ):
            if not is_consistent():
                raise UserError(
                    f"{directory / name}.csv: no longer agrees with scores.json. It was edited, or "
                    "saved again by a spreadsheet. Run `enformer test` or `enformer score` again."
                )
        for summary in result.sets.values():
            classification.recompute_macro_averages(summary)
            for name, class_scores in summary.get("classes", {}).items():
                summary |= {
                    format_column_name(key, name): class_scores[key]
                    for key in OVERLAP_KEYS
                    if key in class_scores
                }
        return result

    @property
    def columns(self) -> ComparisonColumns:
        """The score keys that `compare` supports for this result."""
        columns = self._get_task_columns()
        if not (self.rows and self.video_rows):
            return columns
        # In a result that also has images, the videos are polyp-free and have only false alarms.
        video_key = "false_alarms_per_minute"
        return ComparisonColumns(
            (*columns.displayed, video_key),
            (*columns.tested, video_key),
            (*columns.pairable, video_key),
        )

    def _get_task_columns(self) -> ComparisonColumns:
        """Return the task's default columns, extended per class for a multi-class result."""
        defaults = _COLUMNS[self.protocol["task"]]
        if not any("classes" in summary for summary in self.sets.values()):
            return defaults
        names = self.protocol["classes"]
        dice_columns = [format_column_name("Dice", name) for name in names]
        overlap_columns = [format_column_name(key, name) for name in names for key in OVERLAP_KEYS]
        return ComparisonColumns(
            ("mDice", "Dice", "class_Dice", *dice_columns, "lesion_accuracy"),
            (*defaults.tested, "class_Dice"),
            (*defaults.pairable, "class_Dice", *overlap_columns),
        )

    def _has_consistent_image_rows(self) -> bool:
        """Return whether the rows of per_image.csv average to the scores in scores.json."""
        try:
            for name, summary in self.sets.items():
                if "videos" in summary:
                    continue
                rows = self.get_image_rows(name).values()
                if len(rows) != summary["images"] or not all(
                    row["reference"] and "group" in row for row in rows
                ):
                    return False
                for key in summary.keys() & self.columns.pairable:
                    if not isclose(
                        fmean(float(row[key]) for row in rows if row[key]),
                        summary[key],
                        abs_tol=1e-6,
                    ):
                        return False
        except KeyError, TypeError, ValueError:
            return False
        return True

    def _has_consistent_video_rows(self) -> bool:
        """Return whether the counts in per_video.csv reproduce the scores in scores.json."""
        try:
            for name, summary in self.sets.items():
                if "videos" not in summary:
                    continue
                rows = self.get_video_rows(name).values()
                scores = video.compute_ratios(
                    {k: sum(float(r[k]) for r in rows) for k in video.COUNTS}
                )
                if len(rows) != summary["videos"] or not all("group" in row for row in rows):
                    return False
                if not all(isclose(scores[k], summary[k]) for k in summary.keys() & video.RATIOS):
                    return False
        except KeyError, TypeError, ValueError:
            return False
        return True

    def get_video_rows(self, set_name: str) -> dict[str, dict[str, str]]:
        """Return the rows of per_video.csv for `set_name`, keyed by video name."""
        return {
            row["video"]: row for row in self.video_rows if row["set"] == escape_csv_cell(set_name)
        }

    def get_image_rows(self, set_name: str) -> dict[str, dict[str, str]]:
        """Return the rows of per_image.csv for `set_name`, keyed by image name."""
        return {row["image"]: row for row in self.rows if row["set"] == escape_csv_cell(set_name)}


def _read_rows(path: Path) -> list[dict[str, str]]:
    """Return the rows of the CSV file at `path`, as dicts keyed by column name."""
    text = decode_text(path.read_bytes(), path, "error")
    return list(csv.DictReader(io.StringIO(text, newline="")))


def _upgrade_protocol(protocol: dict[str, Any]) -> dict[str, Any]:
    """Return `protocol` with a missing `point_overridden` added and `calibrated` corrected.

    Older results marked every non-default operating point as calibrated, including polyp-v1's.
    """
    if "point_overridden" in protocol or "threshold" not in protocol:
        return protocol
    point_values = tuple(protocol[key] for key in ("threshold", "min_area", "min_confidence"))
    if str(protocol.get("model")).startswith(("polyp-v1", "polyp_v1")) and point_values == (
        0.5,
        0.001,
        0,
    ):
        return protocol | {"calibrated": False, "point_overridden": False}
    is_overridden = (
        not protocol.get("calibrated") and OperatingPoint(*point_values) != OperatingPoint()
    )
    return protocol | {"point_overridden": is_overridden}


def write_result(
    directory: Path,
    sets: Mapping[str, Any],
    protocol: Mapping[str, Any],
    header: Sequence[str],
    rows: Iterable[Iterable[Any]],
) -> None:
    """Write per_image.csv, from `header` and `rows`, and scores.json to `directory`."""
    write_csv(directory / "per_image.csv", header, rows)
    write_scores(directory, sets, protocol)


def write_scores(directory: Path, sets: Mapping[str, Any], protocol: Mapping[str, Any]) -> None:
    """Write scores.json to `directory`, with the package version added to `protocol`."""
    scores = {"format": FORMAT, "sets": sets, "protocol": {**protocol, "enformer_mm": __version__}}
    write_text(directory / "scores.json", json.dumps(scores, indent=1, allow_nan=False))


def list_protocol_notes(protocol: Mapping[str, Any]) -> list[str]:
    """Return the notes on excluded images, data leakage and fold variation in `protocol`."""
    notes = [
        f"{name}: left out {count} images that the model trained or validated on."
        for name, count in protocol.get("left_out", {}).items()
    ]
    notes += [
        f"{name}: {count} of its groups (patients or videos) also gave the model training or "
        "validation images, which inflates scores if the names mean the same there."
        for name, count in protocol.get("shared_groups", {}).items()
    ]
    notes += [
        "{} between folds: {mean:.3f} ± {sd:.3f}, from {least:.3f} to {most:.3f}.".format(
            title, **statistics
        )
        for title, statistics in protocol.get("between_folds", {}).items()
    ]
    if protocol.get("training_images_known") is False:
        notes.append(
            "This checkpoint does not record its training images, so none could be left out."
        )
    return notes
