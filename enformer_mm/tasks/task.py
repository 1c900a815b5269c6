"""The interfaces that segmentation and classification both implement."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from enformer_mm.data.samples import Sample
from enformer_mm.files.images import read_image
from enformer_mm.postprocessing.boxes import Box
from enformer_mm.postprocessing.detection import Finding
from enformer_mm.postprocessing.maps import ModelOutput
from enformer_mm.postprocessing.redaction import redact_frame

if TYPE_CHECKING:
    from enformer_mm.data.source import DataSource
    from enformer_mm.data.table import SampleTable
    from enformer_mm.report.results import Scores


class Prediction(ABC):
    """A model's result for one frame."""

    frame: int | None = None
    seconds: float | None = None
    """In a video, the frame's index and timestamp, both starting at 0."""

    def __init__(self, image: np.ndarray) -> None:
        self.pixels: np.ndarray | Path = image
        """The frame, or its path, which limits the memory use of many predictions."""

    @property
    def image(self) -> np.ndarray:
        """The frame, as an (H, W, 3) uint8 RGB array."""
        return read_image(self.pixels) if isinstance(self.pixels, Path) else self.pixels

    @property
    @abstractmethod
    def findings(self) -> Sequence[Finding]:
        """The findings, in descending order of confidence."""

    @property
    @abstractmethod
    def values(self) -> np.ndarray:
        """All predicted probabilities, as one array."""

    @property
    def maps(self) -> Mapping[str, np.ndarray]:
        """The probability maps to save in addition to the overlay, keyed by class name."""
        return {}

    @abstractmethod
    def set_track_ids(self, ids: Sequence[int]) -> None:
        """Assign a video track id to each of `findings`, in order."""

    @abstractmethod
    def draw_findings(self, image: np.ndarray) -> None:
        """Draw the findings in place on `image`, an (H, W, 3) RGB array of the frame's size."""

    @abstractmethod
    def get_rows(self) -> list[list[Any]]:
        """Return at least one CSV row, with the task's `columns`."""

    def overlay(self, *, redact: bool = True) -> np.ndarray:
        """Return a copy of the frame with the findings drawn on it.

        Args:
            redact: Set everything outside the field of view to black. Text inside it remains.

        Returns:
            An (H, W, 3) uint8 RGB array.
        """
        image = redact_frame(self.image) if redact else self.image.copy()
        self.draw_findings(image)
        return image

    def save_outputs(self, directory: Path, name: str) -> None:
        """Write the files in the task's `list_output_files` to `directory`, except the overlay."""
        return


@dataclass(frozen=True)
class Task(ABC):
    """A model's classes, and the task-specific steps of prediction and scoring."""

    classes: tuple[str, ...]
    """The class names, excluding the background."""

    type_name: ClassVar[str]
    scope: ClassVar[str]
    """The OpenMMLab library that the task extends."""
    plugin: ClassVar[str]
    """The package that registers the task's components and defines its `Network`."""
    default_data_root: ClassVar[str]
    primary_metric: ClassVar[str]
    """The score to report where only one is shown."""
    crops_video: ClassVar[bool]
    """Whether video frames are cropped to the field of view by default."""
    has_boxes: ClassVar[bool]
    """Whether its findings can be scored against a video's box tracks."""

    @classmethod
    @abstractmethod
    def from_settings(cls, outputs: Sequence[str], settings: Mapping[str, Any]) -> Task:
        """Create the task from the output names and `settings` that a model file stores."""

    @property
    def output_names(self) -> Sequence[str]:
        """The class names in the order of OpenMMLab's output indices."""
        return list(self.classes)

    @property
    def settings(self) -> dict[str, float]:
        """The postprocessing parameters that convert outputs to findings, if any."""
        return {}

    @property
    def provenance(self) -> dict[str, bool]:
        """The flags that record how `settings` were chosen, for results and exported files."""
        return {}

    @abstractmethod
    def override_settings(self, settings: Mapping[str, Any]) -> Task:
        """Return the task with the user's `settings` replacing its stored values."""

    def average_settings(self, others: Sequence[Task]) -> Task:
        """Return the task with `settings` averaged over `self` and `others` (same classes)."""
        member_settings = [task.settings for task in (self, *others)]
        means = {
            key: float(np.mean([settings[key] for settings in member_settings]))
            for key in self.settings
        }
        return self.from_settings(self.output_names, means) if others else self

    def read_data(self, source: DataSource, *, test_only: bool = False) -> SampleTable:
        """Return the sample table of `source`, with its class indices remapped to `classes`."""
        from enformer_mm.data.table import read_table

        return self.align_classes(read_table(source, self.type_name, test_only=test_only))

    def align_classes(self, table: SampleTable) -> SampleTable:
        """Return `table` with its class indices remapped to `classes`."""
        return table.remap_classes(self.classes)

    @abstractmethod
    def build_prediction(
        self, image: np.ndarray, outputs: Sequence[ModelOutput], window: Box
    ) -> Prediction:
        """Return a `Prediction` from the mean of `outputs`, which cover `window` of `image`."""

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """The header of the CSV rows that `Prediction.get_rows` returns."""

    def list_output_files(self, name: str) -> list[str]:
        """Return the relative paths of the files that `predict` saves for the image `name`."""
        return [f"overlays/{name}.jpg"]

    @abstractmethod
    def score_sample(self, sample: Sample, prediction: Any, output_directory: Path | None) -> Any:
        """Return the scores of `prediction` on `sample`; save any outputs in `output_directory`."""

    @abstractmethod
    def summarise_scores(self, rows: Iterable[Any], protocol: Mapping[str, Any]) -> Scores:
        """Aggregate the `rows` from `score_sample` into `Scores` that record `protocol`."""
