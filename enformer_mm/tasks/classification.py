"""The classification task, which assigns one class to a whole frame."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from enformer_mm.data.samples import Sample
from enformer_mm.errors import UserError
from enformer_mm.postprocessing.boxes import Box
from enformer_mm.postprocessing.maps import ModelOutput
from enformer_mm.report.drawing import draw_label
from enformer_mm.tasks.task import Prediction, Task

if TYPE_CHECKING:
    from enformer_mm.report.results import Scores


class Classification(Prediction):
    """The classification result for one frame.

    `label` is the most probable class and `confidence` its probability. `probabilities` maps each
    of the K class names to its probability. `image` is the frame, an (H, W, 3) uint8 RGB array.
    In a video, `frame`, `seconds` and `id` are also set.
    """

    box = area = None
    id: int | None = None

    def __init__(self, image: np.ndarray, probabilities: dict[str, float]) -> None:
        super().__init__(image)
        self.probabilities = probabilities
        self.label = max(probabilities, key=probabilities.__getitem__)
        self.confidence = probabilities[self.label]

    def __repr__(self) -> str:
        return f"Classification(label={self.label!r}, confidence={self.confidence:.3f})"

    @property
    def findings(self) -> tuple[Classification]:
        """A 1-tuple of `self`, the frame's only finding."""
        return (self,)

    @property
    def values(self) -> np.ndarray:
        """The (K,) class probabilities."""
        return np.array(list(self.probabilities.values()))

    def set_track_ids(self, ids: Sequence[int]) -> None:
        """Set `id` to the only element of `ids`."""
        (self.id,) = ids

    def draw_findings(self, image: np.ndarray) -> None:
        """Draw the label and confidence in the top left corner of `image`, in place."""
        draw_label(image, f"{self.label} {self.confidence:.2f}", 0, 0)

    def get_rows(self) -> list[list[Any]]:
        """Return one row: the label, its confidence, and each class's probability."""
        return [[self.label, self.confidence, *self.probabilities.values()]]


@dataclass(frozen=True)
class ClassificationTask(Task):
    """Whole-frame classification, which extends mmpretrain."""

    type_name = "classification"
    scope = "mmpretrain"
    plugin = "enformer_mm.cls"
    default_data_root = "data/kvasir"
    primary_metric = "accuracy"
    crops_video = has_boxes = False

    @classmethod
    def from_settings(
        cls, outputs: Sequence[str], settings: Mapping[str, Any]
    ) -> ClassificationTask:
        """Create the task with `outputs` as its classes. Classification has no `settings`."""
        return cls(tuple(outputs))

    def override_settings(self, settings: Mapping[str, Any]) -> ClassificationTask:
        """Return the task unchanged, or raise `UserError` if `settings` is not empty."""
        if settings:
            raise UserError("--threshold, --min-area and --min-confidence are for segmentation.")
        return self

    def build_prediction(
        self, image: np.ndarray, outputs: Sequence[ModelOutput], window: Box
    ) -> Classification:
        """Return the `Classification` of `image` from the mean class probabilities of `outputs`."""
        mean = np.mean(
            [
                _compute_softmax(output.values) if output.are_logits else output.values
                for output in outputs
            ],
            axis=0,
        )
        return Classification(image, dict(zip(self.classes, mean.tolist(), strict=True)))

    @property
    def columns(self) -> list[str]:
        """The CSV header: the label, its confidence, and one probability per class."""
        return ["label", "confidence", *(f"p({name})" for name in self.classes)]

    def score_sample(
        self, sample: Sample, prediction: Classification, output_directory: Path | None
    ) -> Any:
        """Return a `ClassifiedSample` of the label of `sample` and the values of `prediction`."""
        from enformer_mm.scoring.classification import ClassifiedSample

        return ClassifiedSample(sample, self.classes.index(str(sample.label)), prediction.values)

    def summarise_scores(self, rows: Iterable[Any], protocol: Mapping[str, Any]) -> Scores:
        """Aggregate the `rows` from `score_sample` into `ClassificationScores`."""
        from enformer_mm.report.classification import ClassificationScores

        return ClassificationScores(list(rows), self.classes, protocol)


def _compute_softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max())
    return exponentials / exponentials.sum()
