"""The result of a segmentation test, as tables, files and an HTML report."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from enformer_mm.data.samples import Sample
from enformer_mm.errors import ErrorCollector
from enformer_mm.files.class_masks import write_class_mask
from enformer_mm.files.images import read_image, write_image
from enformer_mm.files.maps import read_map
from enformer_mm.files.parallel import map_collecting_errors
from enformer_mm.postprocessing.detection import OperatingPoint, compute_polyp_mask
from enformer_mm.postprocessing.lesions import ClassMask, get_lesion_mask
from enformer_mm.postprocessing.redaction import redact_frame
from enformer_mm.report.classes import build_class_blocks, build_class_cells, get_majority_class
from enformer_mm.report.display import Block
from enformer_mm.report.drawing import (
    GROUND_TRUTH_COLOUR,
    PREDICTION_COLOUR,
    encode_data_uri,
    list_class_masks,
    make_palette,
    render_thumbnail,
)
from enformer_mm.report.page import GALLERY_SIZE, GalleryItem, write_page
from enformer_mm.report.results import Scores, list_protocol_notes, write_result
from enformer_mm.report.tables import Table, format_interval, format_score
from enformer_mm.scoring import segmentation as scoring
from enformer_mm.scoring.class_maps import CLASS_MASK_DIRECTORY
from enformer_mm.scoring.classes import CLASS_KEYS
from enformer_mm.scoring.segmentation import KEYS, Curves, ImageScores, SetScores

_DETAIL_KEYS = ("polyp_area", "peak", "lesions", "detections", "matched")
_PAGE_KEYS = ("mDice", "Dice", "precision", "recall", "HD95", "polyp_area", "peak", "detections")


def save_and_score_map(
    sample: Sample,
    levels: np.ndarray,
    labels: np.ndarray,
    operating_point: OperatingPoint,
    directory: Path | None,
    classes: ClassMask | None = None,
) -> tuple[ImageScores, Curves]:
    """Return the scores and curves of `levels`; save it and `classes` under `directory` if set.

    The quantized `levels` are both saved and scored, so `score` on the maps gives equal results.
    """
    relative_path, path = Path(sample.set_name, f"{sample.name}.png"), None
    if directory:
        write_image(path := directory / "maps" / relative_path, levels)
        if classes:
            colours = make_palette(len(classes.names))
            write_class_mask(
                directory / CLASS_MASK_DIRECTORY / relative_path,
                classes.labels,
                classes.names,
                colours,
            )
    return scoring.score_image(sample, levels, labels, operating_point, path, classes)


class SegmentationScores(Scores):
    """The scores of a segmentation test. `rows` has one `ImageScores` per image."""

    def __init__(
        self,
        image_results: Iterable[tuple[ImageScores, Curves]],
        operating_point: OperatingPoint,
        protocol: Mapping[str, Any],
    ) -> None:
        sets: dict[str, SetScores] = defaultdict(SetScores)
        for row, curves in image_results:
            sets[row.sample.set_name].add_row(row, curves)
        self._by_set = dict(sets)
        self.sets = {name: scores.summarise_rows() for name, scores in sets.items()}
        self.rows = [row for scores in sets.values() for row in scores.rows]
        self._operating_points = {row.operating_point for row in self.rows} or {operating_point}
        self._classes = next((list(s["classes"]) for s in self.sets.values() if "classes" in s), [])
        self.protocol = scoring.build_protocol(operating_point) | dict(protocol)
        if self._classes:
            self.protocol["classes"] = self._classes

    def get_blocks(self) -> list[Block]:
        """Return the benchmark, operating point and per-class tables, followed by the notes."""
        tables = [
            self._build_table(title, keys) for title, keys in self._group_keys_by_title().items()
        ]
        by_class = build_class_blocks(self.sets) if self._classes else ()
        return [*tables, *by_class, *self._list_notes(), *self._describe_output()]

    def save_results(self, directory: Path) -> None:
        """Write scores.json, per_image.csv and report.html to `directory`."""
        rows = [self._build_row_cells(row) for row in self.rows]
        write_result(directory, self.sets, self.protocol, list(rows[0]), map(dict.values, rows))
        self._write_page(directory)

    def _build_row_cells(self, row: ImageScores) -> dict[str, Any]:
        """Return the per_image.csv cells of `row`, keyed by column name."""
        cells: dict[str, Any] = {"set": row.sample.set_name, "image": row.sample.name}
        cells |= {key: row.values.get(key) for key in (*KEYS, *_DETAIL_KEYS)}
        if row.by_class:
            cells |= build_class_cells(row.by_class)
        return cells | {"group": row.sample.group, "reference": row.reference}

    def _group_keys_by_title(self) -> dict[str, list[str]]:
        """Return the score keys that at least one set defines, keyed by table title."""
        operating_point, *other_points = self._operating_points
        settings = (
            f"{k.replace('_', ' ')} {value:g}"
            for k, value in asdict(operating_point).items()
            if value
        )
        description = "each model's own operating point" if other_points else ", ".join(settings)
        suffix = ", all classes together" if self._classes else ""
        sections = {
            f"Benchmark columns{suffix}": scoring.BENCHMARK_KEYS,
            f"At {description}{suffix}": scoring.OPERATING_KEYS + scoring.RATE_KEYS,
        }
        present = {key for summary in self.sets.values() for key in summary}
        return {
            title: present_keys
            for title, keys in sections.items()
            if (present_keys := [k for k in keys if k in present])
        }

    def _build_table(self, title: str, keys: list[str]) -> Table:
        """Build a table of `keys` per set, with the first score's confidence interval."""
        first_key = keys[0]
        rows = [
            [
                name,
                str(summary["images"]),
                format_score(summary.get(first_key)),
                format_interval(summary["intervals"].get(first_key)),
            ]
            + [format_score(summary.get(key), key) for key in keys[1:]]
            for name, summary in self.sets.items()
            if any(key in summary for key in keys)
        ]
        return Table(["set", "images", first_key, "95% CI", *keys[1:]], rows, title=title)

    def _list_notes(self) -> list[str]:
        """Return the protocol notes, and warnings on normalized maps, classes and data leakage."""
        notes = list_protocol_notes(self.protocol)
        if normalized_sets := [
            name for name, summary in self.sets.items() if summary["already_stretched"]
        ]:
            notes.append(
                f"{', '.join(normalized_sets)}: every map spans the full range, as stretched maps "
                "do. If so, they are not probabilities, and the columns at the threshold hide "
                "misses and false alarms."
            )
        if not self._classes and any(len(row.sample.label_map.classes) > 1 for row in self.rows):
            notes.append("The maps name no classes, so the data's are scored all together.")
        if {"CVC-300", "CVC-ColonDB"} <= self.sets.keys():
            notes.append("CVC-300 is a subset of CVC-ColonDB: do not pool the two.")
        if "CVC-ClinicDB" in self.sets:
            notes.append(
                "The benchmark's CVC-ClinicDB test frames come from the same videos as its "
                "training frames."
            )
        return notes

    def _write_page(self, directory: Path) -> None:
        """Write report.html to `directory`, with galleries of the best, worst and error cases."""
        rows_by_dice = sorted(
            (r for r in self.rows if "Dice" in r.values), key=lambda r: r.values["Dice"]
        )
        false_alarms = [row for row in self.rows if row.values.get("false_alarm_rate")]
        misclassified = [
            row for row in rows_by_dice[::-1] if row.by_class and row.by_class.misclassified_count
        ]
        gallery_size = min(GALLERY_SIZE, (len(rows_by_dice) + 1) // 2)
        galleries = {
            "Worst cases": rows_by_dice[:gallery_size],
            "Outlined well, but given the wrong class": misclassified[:GALLERY_SIZE],
            "Most confident false alarms": sorted(false_alarms, key=lambda r: -r.values["peak"])[
                :GALLERY_SIZE
            ],
            "Best cases": rows_by_dice[gallery_size:][::-1][:gallery_size],
        }
        # The scores do not depend on the images, so an unreadable one only loses its thumbnail.
        errors = ErrorCollector()
        gallery_items = {
            title: list(map_collecting_errors(self._build_gallery_item, rows, title, errors))
            for title, rows in galleries.items()
        }
        keys = (*_PAGE_KEYS, "class_Dice", "wrong_class") if self._classes else _PAGE_KEYS
        write_page(
            directory,
            "segmentation.html",
            sets=self.sets,
            protocol=self.protocol,
            sections=self._group_keys_by_title(),
            notes=self._list_notes() + errors.messages,
            size_groups=scoring.SIZE_GROUPS,
            positive_rates={
                name: _compute_positive_rates(scores.rows) for name, scores in self._by_set.items()
            },
            galleries=gallery_items,
            colours=dict(zip(self._classes, make_palette(len(self._classes))[1:], strict=True)),
            class_keys=CLASS_KEYS,
            get_majority_class=get_majority_class,
            columns=("set", "image", *keys),
            rows=[
                [
                    cells["set"],
                    cells["image"],
                    *(cells[key] and round(cells[key], 3) for key in keys),
                ]
                for cells in map(self._build_row_cells, self.rows)
            ],
        )

    def _build_gallery_item(self, row: ImageScores) -> GalleryItem:
        """Return a redacted, captioned thumbnail of `row` with its true and predicted outlines."""
        sample, outlines = row.sample, []
        if sample.annotation:
            outlines.append((get_lesion_mask(sample.read_labels()), GROUND_TRUTH_COLOUR))
        key = "Dice" if "Dice" in row.values else "peak"
        caption = f"{sample.set_name} · {key} {row.values[key]:.3f}"
        if row.by_class:
            outlines += list_class_masks(row.by_class.decode_preview())
            for verb, count_key in (("has", "lesions"), ("called", "detections")):
                class_names = row.by_class.list_nonzero_classes(count_key)
                caption += f" · {verb} {' and '.join(class_names) or 'nothing'}"
        elif row.map_path:
            levels = read_map(row.map_path, row.map_full_scale)
            outlines.append((compute_polyp_mask(levels, row.operating_point), PREDICTION_COLOUR))
        image = redact_frame(read_image(sample.image))
        return GalleryItem(encode_data_uri(render_thumbnail(image, outlines)), sample.name, caption)


def _compute_positive_rates(rows: list[ImageScores]) -> list[float]:
    """Return the fraction of `rows` with peak probability >= each of 101 thresholds in [0, 1]."""
    peaks = np.sort([row.values["peak"] for row in rows])
    return (1 - np.searchsorted(peaks, np.linspace(0, 1, 101)) / len(peaks)).tolist()
