"""Resumable prediction on video files."""

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path

from enformer_mm.errors import ErrorCollector
from enformer_mm.files.atomic import wrap_write_errors
from enformer_mm.files.inputs import InputFile, open_video
from enformer_mm.files.outputs import OutputDirectory, hash_input
from enformer_mm.files.parallel import show_progress
from enformer_mm.files.video.sources import format_damaged_spans
from enformer_mm.inference.legacy_keys import build_legacy_prediction_key
from enformer_mm.inference.predictor import Predictor
from enformer_mm.inference.streaming import VideoOptions, prefetch_items
from enformer_mm.inference.video.journal import Journal
from enformer_mm.inference.video.result_writer import (
    DETECTIONS_TABLE,
    FRAMES_TABLE,
    VideoResultWriter,
)
from enformer_mm.process import disable_opencv_threads
from enformer_mm.report.procedure import Procedure

SEGMENT_FRAME_COUNT = 100
"""The number of frames between two commits of the journal."""
_log = logging.getLogger(__name__)


def predict_videos(
    predictor: Predictor,
    inputs: Sequence[InputFile],
    outputs: OutputDirectory,
    errors: ErrorCollector,
    options: VideoOptions,
) -> dict[str, Procedure]:
    """Predict on the videos in `inputs`; return a dict of `Procedure` results keyed by name.

    An interrupted job resumes from the last committed segment.
    """
    procedures, journals = {}, []
    for source in inputs:
        with (
            errors.collect_errors(),
            wrap_write_errors(outputs.directory),
            disable_opencv_threads(),
        ):
            job = _VideoJob(predictor, source, outputs, options)
            procedures[source.name] = procedure = job.load_finished_result() or job.predict_frames()
            journals.append(job.journal)
            if procedure.damage:
                errors.add_message(
                    f"{source.path}: {format_damaged_spans(procedure.damage)}. Results cover the "
                    f"{procedure.frames} frames that were read."
                )
    for journal in journals:
        journal.discard_files()
    return procedures


class _VideoJob:
    """A resumable prediction job for one video file, which records its progress in a journal."""

    def __init__(
        self,
        predictor: Predictor,
        source: InputFile,
        outputs: OutputDirectory,
        options: VideoOptions,
    ) -> None:
        self.predictor, self.source = predictor, source
        self.outputs, self.options = outputs, options
        self.video, self.input_hash = open_video(source.path), hash_input(source.path)
        self.stem = f"videos/{source.name}"
        suffixes = ["html", "events.csv", FRAMES_TABLE, DETECTIONS_TABLE]
        if options.overlay:
            suffixes.append("mp4")
        self.files = [f"{self.stem}.{suffix}" for suffix in suffixes]
        outputs.require_replaceable(self.input_hash, self.files)
        mtime_ns = source.path.stat().st_mtime_ns
        key = {
            "input": self.input_hash,
            "mtime_ns": mtime_ns,
            "predictor": predictor.settings_hash,
            "smooth": float(options.smooth),
            "overlay": bool(options.overlay),
            "redact": bool(options.redact),
        }
        # The segments of a 0.4.0 journal are always redacted when they are copied.
        legacy_key = (
            build_legacy_prediction_key(predictor, self.input_hash, mtime_ns, options)
            if options.redact
            else None
        )
        self.journal = Journal(outputs.directory, source.name, key, legacy_key)

    def load_finished_result(self) -> Procedure | None:
        """Return the journaled result if it is final and all output files exist, otherwise None."""
        finished_state = (self.journal.state or {}).get("finished")
        if finished_state and all((self.outputs.directory / name).is_file() for name in self.files):
            return Procedure.from_json(finished_state)
        if finished_state:
            self.journal.discard_files()
        return None

    def predict_frames(self) -> Procedure:
        """Predict on the remaining frames, save the output files, and return the `Procedure`."""
        start_time = time.perf_counter()
        writer = VideoResultWriter(self.journal, self.video, self.options)
        if resumed_frame_count := writer.frame_count:
            _log.warning(f"{self.source.path}: resuming at {writer.last_seconds:.1f} s.")
        remaining_count = self.video.frame_count and self.video.frame_count - resumed_frame_count
        results = prefetch_items(self.predictor.predict_frames(writer.read_remaining_frames()))
        results = iter(show_progress(results, self.source.name, remaining_count))
        for first_result in results:
            writer.add_segment(
                chain([first_result], islice(results, SEGMENT_FRAME_COUNT - 1)),
                self.predictor.task.columns,
            )
        damage, duration_seconds = (
            self.video.damage,
            writer.last_seconds + 1 / self.video.frame_rate,
        )
        events = writer.event_log.list_events(
            self.options.smooth / 2 * writer.frame_count / duration_seconds
        )
        procedure = Procedure(
            self.source.name,
            self.predictor.info.name,
            writer.frame_count,
            max([duration_seconds, *(end for _, end in damage)]),
            events,
            damage,
            len(writer.event_log) - len(events),
            (writer.frame_count - resumed_frame_count) / (time.perf_counter() - start_time),
        )
        with self.outputs.stage_files(self.input_hash) as staging_directory:
            writer.copy_outputs(staging_directory / self.stem)
            procedure.write_events(staging_directory / f"{self.stem}.events.csv")
            thumbnails = writer.read_thumbnails(procedure.events)
            procedure.write_page(
                staging_directory / f"{self.stem}.html",
                self._get_playback_path(),
                thumbnails,
                redacted=self.options.redact,
            )
        self.journal.discard_files()
        self.journal.commit_state({"finished": asdict(procedure)})
        return procedure

    def _get_playback_path(self) -> Path:
        """Return the path of the overlay or source video, relative to the HTML page if possible."""
        overlay_path = self.outputs.directory / f"{self.stem}.mp4"
        try:
            video_path = overlay_path if self.options.overlay else self.source.path
            return Path(os.path.relpath(video_path, overlay_path.parent))
        except ValueError:  # The paths are on different drives.
            return self.source.path
