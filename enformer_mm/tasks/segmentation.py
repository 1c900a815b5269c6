"""The lesion segmentation task. Binary polyp segmentation is the single-class case."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from enformer_mm.data.label_map import POLYP
from enformer_mm.data.samples import Sample
from enformer_mm.files.class_masks import write_class_mask
from enformer_mm.files.images import write_image
from enformer_mm.postprocessing.boxes import Box
from enformer_mm.postprocessing.detection import ConnectedRegions, OperatingPoint, Polyp
from enformer_mm.postprocessing.lesions import ClassMask, classify_regions, list_lesions
from enformer_mm.postprocessing.maps import ModelOutput, ProbabilityMap
from enformer_mm.postprocessing.resize import quantize_probabilities
from enformer_mm.report.drawing import draw_label, draw_outline, list_class_masks, make_palette
from enformer_mm.tasks.task import Prediction, Task

if TYPE_CHECKING:
    from enformer_mm.data.table import SampleTable
    from enformer_mm.report.results import Scores

_MAX_DRAWN_LABELS = 5


class Segmentation(Prediction):
    """The segmentation result for one frame of H × W pixels. Its arrays are computed lazily.

    `polyps` lists the lesions in descending order of confidence, each with its `box`, `area`,
    `confidence`, `label`, `class_confidence` and, in a video, `id`.
    """

    def __init__(
        self, image: np.ndarray, probability_map: ProbabilityMap, task: SegmentationTask
    ) -> None:
        super().__init__(image)
        self._shape, self._probability_map = image.shape[:2], probability_map
        self._classes, self._is_multiclass = task.classes, len(task.classes) > 1
        self._box, self._labels = Box(0, 0, 0, 0), np.zeros((0, 0), np.uint8)
        self.polyps: tuple[Polyp, ...] = ()
        if box := probability_map.find_support(task.point.threshold):
            self._box, (self._labels, polyps) = box, self._extract_lesions(box, task.point)
            self.polyps = tuple(
                replace(polyp, box=polyp.box.apply_offset(box.left, box.top)) for polyp in polyps
            )

    def __repr__(self) -> str:
        return f"Segmentation(polyps={self.polyps})"

    @cached_property
    def mask(self) -> np.ndarray:
        """The (H, W) bool mask of all lesions; all false for a polyp-free frame."""
        return self._pad_to_frame(self._labels > 0, self._box)

    @cached_property
    def labels(self) -> np.ndarray:
        """The (H, W) uint8 class indices: 0 for background, and from 1 for the lesion classes."""
        return self._pad_to_frame(self._labels, self._box)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The (H, W) float32 probability of a lesion of any class; never min-max normalized."""
        window = self._probability_map.window
        return self._pad_to_frame(self._probability_map.compute_probabilities(window), window)

    @cached_property
    def class_probabilities(self) -> dict[str, np.ndarray]:
        """An (H, W) float32 map per class name. The maps sum to `probabilities`."""
        window = self._probability_map.window
        maps = (
            self._pad_to_frame(class_map, window)
            for class_map in self._probability_map.compute_class_probabilities(window)
        )
        return dict(zip(self._classes, maps, strict=True))

    @property
    def findings(self) -> tuple[Polyp, ...]:
        """The lesions, as in `polyps`."""
        return self.polyps

    @property
    def values(self) -> np.ndarray:
        """The (H, W) probabilities or, with K > 1 classes, the (K, H, W) class probabilities."""
        return np.stack([*self.maps.values()]) if self._is_multiclass else self.probabilities

    @property
    def maps(self) -> Mapping[str, np.ndarray]:
        """The `class_probabilities` of a multi-class model; empty for a single class."""
        return self.class_probabilities if self._is_multiclass else {}

    def set_track_ids(self, ids: Sequence[int]) -> None:
        """Assign `ids` to `polyps`, in order."""
        self.polyps = tuple(
            replace(polyp, id=track_id) for polyp, track_id in zip(self.polyps, ids, strict=True)
        )

    def draw_findings(self, image: np.ndarray) -> None:
        """Draw outlines and labels on `image`, in place. A filled overlay would hide the tissue."""
        if not self.polyps:
            return
        for mask, colour in list_class_masks(self._labels):
            draw_outline(image, mask, colour, self._box)
        colours = dict(zip(self._classes, make_palette(len(self._classes))[1:], strict=True))
        for polyp in self.polyps[:_MAX_DRAWN_LABELS]:
            text = f"#{polyp.id} " if polyp.id else ""
            if self._is_multiclass:
                text += f"{polyp.label} "
            text += f"{polyp.confidence * polyp.class_confidence:.2f}"
            draw_label(image, text, polyp.box.left, polyp.box.top, colours[polyp.label])

    def get_rows(self) -> list[list[Any]]:
        """Return one row per lesion, or a single row with a count of 0 if there is none."""
        rows = [
            [len(self.polyps), round(polyp.confidence, 5), polyp.area, *polyp.box]
            + ([polyp.label, round(polyp.class_confidence, 5)] if self._is_multiclass else [])
            for polyp in self.polyps
        ]
        return rows or [[0, *[None] * (8 if self._is_multiclass else 6)]]

    def save_outputs(self, directory: Path, name: str) -> None:
        """Write `masks/<name>.png` in `directory`: 0 and 255 if binary, otherwise class indices."""
        path = directory / f"masks/{name}.png"
        if self._is_multiclass:
            write_class_mask(path, self.labels, self._classes, make_palette(len(self._classes)))
        else:
            write_image(path, self.mask * np.uint8(255))

    def _extract_lesions(
        self, box: Box, operating_point: OperatingPoint
    ) -> tuple[np.ndarray, Iterable[Polyp]]:
        """Return the class index map and the lesions inside `box`, in box-local coordinates."""
        levels = quantize_probabilities(self._probability_map.compute_probabilities(box))
        regions = ConnectedRegions(
            levels, operating_point.threshold, self._shape[0] * self._shape[1]
        )
        if not self._is_multiclass:
            polyps = (
                replace(polyp, label=self._classes[0])
                for polyp in regions.list_polyps(operating_point)
            )
            return regions.compute_mask(operating_point).view(np.uint8), polyps
        class_maps = self._probability_map.compute_class_probabilities(box)
        labels = classify_regions(
            regions, regions.select_accepted_regions(operating_point), class_maps
        )
        return labels, list_lesions(ClassMask(labels, self._classes), levels, class_maps)

    def _pad_to_frame(self, crop: np.ndarray, box: Box) -> np.ndarray:
        """Return `crop`, which covers `box`, zero-padded to the frame's size."""
        if crop.shape == self._shape:
            return crop
        padded = np.zeros(self._shape, crop.dtype)
        padded[box.slices] = crop
        return padded


@dataclass(frozen=True)
class SegmentationTask(Task):
    """Lesion segmentation at an operating point, which extends mmseg."""

    point: OperatingPoint = field(default_factory=OperatingPoint)
    is_point_overridden: bool = False
    """Whether an option or `test_evaluator` overrides the stored operating point."""
    calibrated: bool = False
    """Whether validation is known to have chosen `point`."""

    type_name = "segmentation"
    scope = "mmseg"
    plugin = "enformer_mm.seg"
    default_data_root = "data/polyp"
    primary_metric = "mDice"
    crops_video = has_boxes = True

    @classmethod
    def from_settings(cls, outputs: Sequence[str], settings: Mapping[str, Any]) -> SegmentationTask:
        """Create the task from `outputs`, background first, and the operating point `settings`."""
        operating_point = {
            f.name: float(settings.get(f.name, f.default)) for f in fields(OperatingPoint)
        }
        calibrated = settings.get("calibrated") in (True, "true")  # Exported metadata is JSON text.
        return cls(
            tuple(outputs[1:]) or (POLYP,), OperatingPoint(**operating_point), calibrated=calibrated
        )

    @property
    def output_names(self) -> Sequence[str]:
        """The output class names: "background", followed by `classes`."""
        return ("background", *self.classes)

    @property
    def settings(self) -> dict[str, float]:
        """The operating point: `threshold`, `min_area` and `min_confidence`."""
        return asdict(self.point)

    @property
    def provenance(self) -> dict[str, bool]:
        """A dict of the operating point's `calibrated` and `point_overridden` flags."""
        return {"calibrated": self.calibrated, "point_overridden": self.is_point_overridden}

    def override_settings(self, settings: Mapping[str, Any]) -> SegmentationTask:
        """Return the task with `settings` applied, and `calibrated` cleared if a value changed."""
        operating_point = replace(self.point, **settings)
        if operating_point == self.point:
            return self
        return replace(self, point=operating_point, is_point_overridden=True, calibrated=False)

    def average_settings(self, others: Sequence[Task]) -> SegmentationTask:
        """Return a task with the mean operating point of `self` and `others`.

        `calibrated` is true only if every task is calibrated.
        """
        members = [task.provenance for task in (self, *others)]
        return replace(
            self.from_settings(self.output_names, super().average_settings(others).settings),
            is_point_overridden=any(member["point_overridden"] for member in members),
            calibrated=all(member["calibrated"] for member in members),
        )

    def align_classes(self, table: SampleTable) -> SampleTable:
        """Return `table` remapped to the model's classes, unless its masks are binary.

        Binary masks, such as the benchmark's, score all of a multi-class model's classes together.
        """
        has_lesions = any(sample.annotation for sample in table.samples)
        is_binary = has_lesions and table.classes == (POLYP,) and POLYP not in self.classes
        if not (is_binary and len(self.classes) > 1):
            return super().align_classes(table)
        warning = f"The data names no classes, so {', '.join(self.classes)} are scored together."
        return replace(table, warnings=[*table.warnings, warning])

    def build_prediction(
        self, image: np.ndarray, outputs: Sequence[ModelOutput], window: Box
    ) -> Segmentation:
        """Return a `Segmentation` from the mean of `outputs`, which cover `window` of `image`."""
        return Segmentation(image, ProbabilityMap(outputs, window), self)

    @property
    def columns(self) -> list[str]:
        """The CSV header: the lesion count, then one lesion's confidence, area, box and class."""
        class_columns = ["class", "class_confidence"] if len(self.classes) > 1 else []
        return ["polyps", "confidence", "area", "left", "top", "right", "bottom", *class_columns]

    def list_output_files(self, name: str) -> list[str]:
        """Return the relative paths of the overlay and the mask for the image `name`."""
        return [*super().list_output_files(name), f"masks/{name}.png"]

    def score_sample(
        self, sample: Sample, prediction: Segmentation, output_directory: Path | None
    ) -> Any:
        """Score `prediction` against `sample`, and save its map under `output_directory` if set."""
        from enformer_mm.report.segmentation import save_and_score_map

        levels, classes = quantize_probabilities(prediction.probabilities), None
        if len(sample.label_map.classes) > 1:
            classes = ClassMask(prediction.labels, self.classes)
        return save_and_score_map(
            sample, levels, sample.read_labels(), self.point, output_directory, classes
        )

    def summarise_scores(self, rows: Iterable[Any], protocol: Mapping[str, Any]) -> Scores:
        """Aggregate the `rows` from `score_sample` into `SegmentationScores`."""
        from enformer_mm.report.segmentation import SegmentationScores

        return SegmentationScores(rows, self.point, {**protocol, **self.provenance})
