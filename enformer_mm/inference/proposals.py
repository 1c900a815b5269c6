"""`predict --format`: model-labelled polygon annotations for review, ranked by uncertainty."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from enformer_mm.data.fingerprints import DuplicateFrameFilter
from enformer_mm.data.naming import parse_directory_role, parse_split_name
from enformer_mm.data.unreviewed import REVIEWED_LIST
from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files.images import write_image
from enformer_mm.files.inputs import InputFile, open_video
from enformer_mm.files.outputs import OutputDirectory, hash_input
from enformer_mm.files.parallel import map_collecting_errors, show_progress
from enformer_mm.files.video.sources import VideoFrame, VideoSource, format_damaged_spans
from enformer_mm.inference.predictor import Predictor
from enformer_mm.inference.proposal_history import COLUMNS, ProposalHistory
from enformer_mm.inference.stills import load_image, stream_predictions, wrap_memory_errors
from enformer_mm.postprocessing.redaction import redact_frame
from enformer_mm.report.annotations import ANNOTATION_DIRECTORY, FORMATS, Proposal
from enformer_mm.report.display import Block, Displayable
from enformer_mm.tasks.segmentation import Segmentation, SegmentationTask

DEFAULT_INTERVAL_SECONDS = 1.0
_UNCERTAIN_PROBABILITY_RANGE = (0.1, 0.9)
_HALF_UNCERTAINTY_AREA = 0.002
"""An isolated uncertain region of this fraction of the frame has an uncertainty of 0.5."""


@dataclass(frozen=True)
class ProposalOptions:
    """The annotation format, the video sampling interval in seconds, and the redaction flag."""

    format: str
    every: float
    redact: bool = True

    @classmethod
    def from_arguments(
        cls, format: str | None, every: float | None, redact: bool = True
    ) -> ProposalOptions | None:
        """Return the validated options, or None if `format` is None; `every` is in seconds."""
        if format is None:
            if every is not None:
                raise UserError("--every selects the frames to annotate, so it needs --format.")
            return None
        if format not in FORMATS:
            raise UserError(f"format={format!r} must be one of {', '.join(FORMATS)}.")
        if every is not None and not (isinstance(every, Real) and 0 <= every < math.inf):
            raise UserError(f"every={every!r} must be a number of seconds, 0 for every frame.")
        return cls(format, DEFAULT_INTERVAL_SECONDS if every is None else every, redact)


@dataclass(repr=False)
class Proposals(Displayable):
    """The result of `predict --format`."""

    directory: Path
    """The directory to open in an annotation tool, which is DATA once corrected."""
    table: Path | None = None
    rows: list[dict[str, Any]] = field(default_factory=list)
    """The rows of the new images, by descending uncertainty."""
    kept: int = 0
    """The number of images that already had an annotation."""
    near_duplicates: int = 0
    """The number of frames skipped as blank, or as near-duplicates of an earlier one."""
    removed: int = 0
    """The number of images skipped because the user deleted them or their annotations."""
    redacted: bool = True
    """Whether the frames are black outside the field of view."""

    def get_blocks(self) -> list[Block]:
        """Return the counts and the review instructions as text."""
        lines = [f"{len(self.rows)} model-labelled images to correct in {self.directory}"]
        if self.table:
            lines.append(f"The most uncertain come first in {self.table}")
        if self.near_duplicates:
            lines.append(f"Left out {self.near_duplicates} blank or near-identical frames.")
        if self.removed:
            lines.append(f"Left out {self.removed} images whose files were deleted there.")
        if self.kept:
            lines.append(f"Kept the annotations that {self.kept} images had there.")
        if self.rows:
            lines += [
                "They count as ground truth once saved or exported in the annotation tool, or "
                f"listed in {self.directory / REVIEWED_LIST}.",
                "Frames are black outside the field of view. Text inside the field of view stays: "
                "check them before sharing."
                if self.redacted
                else "Frames keep all burnt-in text: check them before sharing.",
            ]
        return ["\n".join(lines)]


def write_proposals(
    predictor: Predictor,
    inputs: Sequence[InputFile],
    outputs: OutputDirectory,
    errors: ErrorCollector,
    options: ProposalOptions,
) -> Proposals:
    """Write a frame and an annotation for each image and sampled video frame in `inputs`.

    Return the `Proposals` summary. An existing annotation file is never overwritten, even if
    unedited, because a reviewer may have accepted it.
    """
    if not isinstance(predictor.task, SegmentationTask):
        raise UserError("--format writes outlines, which a classifier lacks. Use a segmentor.")
    other_formats = [
        name for name in FORMATS if name != options.format and outputs.has_request(name)
    ]
    if other_formats and (outputs.directory / ANNOTATION_DIRECTORY).exists():
        raise UserError(
            f"{outputs.directory / ANNOTATION_DIRECTORY}: is in {other_formats[0]} format. "
            "Choose another --out."
        )
    outputs.record_request(options.format)
    writer = _ProposalWriter(predictor, outputs, options)
    try:
        writer.write_images([source for source in inputs if not source.is_video], errors)
        for source in (source for source in inputs if source.is_video):
            with errors.collect_errors():
                writer.write_video(source)
    finally:  # Write the rows of the saved proposals even if the job is interrupted.
        writer.write_summary()
    return writer.summary


def compute_uncertainty(prediction: Segmentation) -> float:
    """Return the fraction of candidate lesion pixels in `prediction` that are uncertain.

    A pixel is uncertain if either its lesion probability or its class is ambiguous.
    """
    values = prediction.values
    max_probabilities = values.max(axis=0) if values.ndim == 3 else values
    candidate_area = np.count_nonzero(prediction.probabilities > _UNCERTAIN_PROBABILITY_RANGE[0])
    confident_area = np.count_nonzero(max_probabilities > _UNCERTAIN_PROBABILITY_RANGE[1])
    return float(
        (candidate_area - confident_area)
        / (candidate_area + _HALF_UNCERTAINTY_AREA * max_probabilities.size)
    )


class _ProposalWriter:
    """A writer of proposal frames and annotations, which accumulates counts in `summary`."""

    def __init__(
        self, predictor: Predictor, outputs: OutputDirectory, options: ProposalOptions
    ) -> None:
        self.predictor, self.outputs, self.every = predictor, outputs, options.every
        self.history = ProposalHistory(outputs)
        self.format = FORMATS[options.format](outputs, predictor.task.classes)
        self.summary = Proposals(outputs.directory / ANNOTATION_DIRECTORY, redacted=options.redact)

    def write_images(self, inputs: Sequence[InputFile], errors: ErrorCollector) -> None:
        """Write the missing proposals for the images in `inputs`; add failures to `errors`."""
        pending_images = (
            image
            for image in map_collecting_errors(load_image, inputs, "Predicting", errors)
            if self._needs_prediction(image.source.name, image.input_hash, image.source, errors)
        )
        for (source, input_hash, _), prediction in stream_predictions(
            self.predictor, pending_images, errors
        ):
            with errors.collect_errors(), wrap_memory_errors(source):
                self._save_proposal(source.name, input_hash, source, prediction, None)

    def write_video(self, source: InputFile) -> None:
        """Write the missing proposals for the sampled frames of the video `source`."""
        video, input_hash = open_video(source.path), hash_input(source.path)
        errors, stem = ErrorCollector(), Path(source.name).name
        # The directory makes the frames one group, unless its name denotes a split or a role.
        is_reserved_name = parse_split_name(stem) or parse_directory_role(stem)[0]
        directory = f"{source.name}_video" if is_reserved_name else source.name

        def format_name(frame: VideoFrame) -> str:
            return f"{directory}/{stem}_{frame.number:06}"

        sampled_frames = self._sample_frames(video, source.name)
        pending_frames = (
            frame
            for frame in sampled_frames
            if self._needs_prediction(format_name(frame), input_hash, source, errors)
        )
        for frame, prediction in self.predictor.predict_frames(pending_frames):
            self._save_proposal(
                format_name(frame), input_hash, source, prediction, round(frame.seconds, 3)
            )
        if video.damage:
            errors.add_message(f"{source.path}: {format_damaged_spans(video.damage)}.")
        errors.raise_if_any()

    def write_summary(self) -> None:
        """Write the format's shared files and uncertainty.csv."""
        self.format.write_shared_files()
        self.summary.rows.sort(key=lambda row: -row["uncertainty"])
        # A killed job may have logged a row without saving its annotation.
        rows = [
            row for name, row in self.history.pending.items() if self.format.has_annotation(name)
        ]
        self.summary.table = self.history.write_table(rows)

    def _sample_frames(self, video: VideoSource, label: str) -> Iterator[VideoFrame]:
        """Yield one frame of `video` per interval, skipping blank and near-duplicate frames."""
        recent_frames, next_seconds = DuplicateFrameFilter(), 0.0
        for frame in show_progress(video.read_frames(), label, video.frame_count):
            if (seconds := frame.seconds + 1e-6) >= next_seconds:
                next_seconds = (seconds // self.every + 1) * self.every if self.every else 0
                if recent_frames.accept_frame(frame.image):
                    yield frame
                else:
                    self.summary.near_duplicates += 1

    def _needs_prediction(
        self, name: str, input_hash: str, source: InputFile, errors: ErrorCollector
    ) -> bool:
        """Return whether the proposal `name` needs a prediction to write its files or table row.

        Count skipped proposals in `summary`, and add file name conflicts to `errors`.
        """
        image_names, history = self._get_image_names(name), self.history
        if conflicts := self.outputs.find_conflicts(input_hash, image_names):
            errors.add_message(
                f"{source.path}: its name is taken by another image ({conflicts[0]}). Rename it, "
                "or choose another --out."
            )
            return False
        is_listed = any(map(history.is_image_listed, image_names))
        if self.format.has_annotation(name):
            self.summary.kept += 1
            has_row = is_listed or name in history.pending
            return not has_row and self._find_saved_image(name) is not None
        is_written = any(history.is_image_written(image, input_hash) for image in image_names)
        # COCO annotations are saved at the end of a job, so a killed job may have none.
        is_unfinished = not self.format.has_file_per_image and self._find_saved_image(name)
        if is_listed or (is_written and not is_unfinished):
            self.summary.removed += 1
            return False
        return True

    def _get_image_names(self, name: str) -> list[str]:
        """Return the relative PNG path of the proposal `name`, and its legacy JPEG path."""
        return [f"{self.format.image_directory}/{name}{suffix}" for suffix in (".png", ".jpg")]

    def _find_saved_image(self, name: str) -> str | None:
        image_names = self._get_image_names(name)
        return next(
            (image for image in image_names if (self.outputs.directory / image).exists()), None
        )

    def _save_proposal(
        self, name: str, input_hash: str, source: InputFile, prediction: Any, seconds: float | None
    ) -> None:
        """Log the table row of the proposal `name`, and save its frame and annotation.

        Save no files if the annotation already exists.
        """
        is_annotated = self.format.has_annotation(name)
        png_name, legacy_name = self._get_image_names(name)
        image_name = (is_annotated and self._find_saved_image(name)) or png_name
        values = (
            image_name,
            round(compute_uncertainty(prediction), 4),
            len(prediction.polyps),
            seconds,
            str(source.path),
        )
        row = dict(zip(COLUMNS, values, strict=True))
        self.history.log_row(name, row)
        if is_annotated:
            return
        # Always PNG, encoded from the pixels: lossless, and without the input's metadata.
        pixels = redact_frame(prediction.image) if self.summary.redacted else prediction.image
        with self.outputs.stage_files(input_hash) as staging_directory:
            write_image(staging_directory / image_name, pixels)
        # The annotation is written second, so that it never exists without its image.
        with self.outputs.stage_files(input_hash) as staging_directory:
            self.format.write_annotation(
                staging_directory, Proposal(name, ".png", prediction.labels)
            )
        (self.outputs.directory / legacy_name).unlink(missing_ok=True)  # From a killed job.
        self.history.mark_image_written(image_name, input_hash)
        self.summary.rows.append(row)
