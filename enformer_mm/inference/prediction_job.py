"""Prediction on a mixed list of images and videos, and the result of `predict`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from enformer_mm.errors import ErrorCollector
from enformer_mm.files.inputs import InputFile
from enformer_mm.files.outputs import OutputDirectory
from enformer_mm.inference.images import PREDICTIONS_TABLE, predict_images
from enformer_mm.inference.predictor import Predictor
from enformer_mm.inference.streaming import VideoOptions
from enformer_mm.report.display import Block, Displayable

if TYPE_CHECKING:
    from enformer_mm.report.procedure import Procedure


@dataclass(repr=False)
class Predictions(Displayable):
    """The result of `predict`."""

    directory: Path
    rows: list[dict[str, Any]] = field(default_factory=list)
    """The images' rows of predictions.csv."""
    videos: dict[str, Procedure] = field(default_factory=dict)
    """Each video's result (`frames`, `events` and `damage`), keyed by video name."""

    def get_blocks(self) -> list[Block]:
        """Return one summary line for the images, and one per video."""
        lines = []
        if image_count := len({row["image"] for row in self.rows}):
            paths = f"{self.directory / PREDICTIONS_TABLE} and {self.directory / 'overlays'}"
            lines.append(f"{_format_count(image_count, 'image')}: see {paths}")
        for name, video in self.videos.items():
            flicker_note = f" (faint flickers: {video.flickers})" if video.flickers else ""
            lines.append(
                f"{video.frames} frames at {video.frames_per_second:.1f} a second, "
                f"{_format_count(len(video.events), 'event')}{flicker_note}: "
                f"see {self.directory / 'videos' / name}.html"
            )
        return ["\n".join(lines)]


def predict_inputs(
    predictor: Predictor,
    inputs: Sequence[InputFile],
    outputs: OutputDirectory,
    errors: ErrorCollector,
    options: VideoOptions,
) -> Predictions:
    """Predict on the images in `inputs`, then on the videos, and return the `Predictions`.

    Add the error of each failed input to `errors`.
    """
    result = Predictions(outputs.directory)
    if images := [source for source in inputs if not source.is_video]:
        result.rows = predict_images(predictor, images, outputs, errors, redact=options.redact)
    if videos := [source for source in inputs if source.is_video]:
        from enformer_mm.inference.video.procedure import predict_videos

        result.videos = predict_videos(predictor, videos, outputs, errors, options)
    return result


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
