"""The result of a classification test, as tables, files and an HTML report."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from enformer_mm.files.images import read_image
from enformer_mm.postprocessing.redaction import redact_frame
from enformer_mm.report.display import Block
from enformer_mm.report.drawing import encode_data_uri, render_thumbnail
from enformer_mm.report.figures import draw_confusion_matrix
from enformer_mm.report.page import GALLERY_SIZE, GalleryItem, write_page
from enformer_mm.report.results import Scores, list_protocol_notes, write_result
from enformer_mm.report.tables import Table, format_interval, format_score
from enformer_mm.scoring.classification import (
    CLASS_KEYS,
    PROTOCOL,
    ClassifiedSample,
    summarise_classifications,
)


class ClassificationScores(Scores):
    """The scores of a classification test. `rows` has one `ClassifiedSample` per image."""

    def __init__(
        self, rows: Sequence[ClassifiedSample], classes: Sequence[str], protocol: Mapping[str, Any]
    ) -> None:
        self.rows, self.classes = rows, classes
        by_set = defaultdict(list)
        for row in rows:
            by_set[row.sample.set_name].append(row)
        self.sets = {
            name: summarise_classifications(set_rows, classes) for name, set_rows in by_set.items()
        }
        self.protocol = {**PROTOCOL, "classes": list(classes), **protocol}

    def get_blocks(self) -> list[Block]:
        """Return each set's per-class table and overall scores, followed by the protocol notes."""
        blocks: list[Block] = []
        for title, summary in self.sets.items():
            table_rows = [
                [name, str(entry["images"]), *(format_score(entry.get(key)) for key in CLASS_KEYS)]
                for name, entry in [*summary["per_class"].items(), ("Average", summary)]
            ]
            overall = "\n".join(
                f"{key} {format_score(summary[key])} (95% CI "
                f"{format_interval(summary['intervals'][key]) or 'needs two groups'})"
                for key in ("accuracy", "multiclass_MCC")
                if key in summary
            )
            blocks += [Table(["class", "images", *CLASS_KEYS], table_rows, title=title), overall]
        return [*blocks, *list_protocol_notes(self.protocol), *self._describe_output()]

    def save_results(self, directory: Path) -> None:
        """Write scores.json, per_image.csv, confusion_matrix.png and report.html to `directory`."""
        columns = ("set", "image", "label", "predicted", "accuracy", "confidence")
        header = (*columns, *(f"p({name})" for name in self.classes), "group", "reference")
        rows = (
            [*self._build_row_cells(r), *r.probabilities.tolist(), r.sample.group, r.sample.digest]
            for r in self.rows
        )
        write_result(directory, self.sets, self.protocol, header, rows)
        matrix = np.sum(
            [summary["confusion_matrix"] for summary in self.sets.values()], axis=0
        ).tolist()
        draw_confusion_matrix(matrix, self.classes, directory / "confusion_matrix.png")
        misclassified = sorted(
            (r for r in self.rows if r.predicted != r.truth), key=lambda r: -r.probabilities.max()
        )
        write_page(
            directory,
            "classification.html",
            sets=self.sets,
            matrix=matrix,
            classes=self.classes,
            class_keys=CLASS_KEYS,
            protocol=self.protocol,
            notes=list_protocol_notes(self.protocol),
            galleries={
                "Most confident mistakes": [
                    self._build_gallery_item(row) for row in misclassified[: 2 * GALLERY_SIZE]
                ]
            },
            columns=columns[1:],
            rows=[[*row[1:-1], round(row[-1], 3)] for row in map(self._build_row_cells, self.rows)],
        )

    def _build_row_cells(self, row: ClassifiedSample) -> list[Any]:
        """Return [set, image, true class, predicted class, accuracy, confidence] for `row`."""
        names = [
            row.sample.set_name,
            row.sample.name,
            self.classes[row.truth],
            self.classes[row.predicted],
        ]
        return [*names, int(row.truth == row.predicted), float(row.probabilities.max())]

    def _build_gallery_item(self, row: ClassifiedSample) -> GalleryItem:
        """Return a redacted thumbnail of `row`, captioned with the prediction and confidence."""
        image_uri = encode_data_uri(render_thumbnail(redact_frame(read_image(row.sample.image))))
        return GalleryItem(
            image_uri,
            row.sample.name,
            f"called {self.classes[row.predicted]} · {row.probabilities.max():.3f}",
        )
