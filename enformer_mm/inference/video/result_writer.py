"""Incremental writing of a video's tables, overlay and thumbnails, one segment at a time."""

import csv
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from enformer_mm.files.video.sources import VideoFrame, VideoSource
from enformer_mm.files.video.writing import SegmentWriter, concatenate_segments, reencode_segment
from enformer_mm.inference.streaming import VideoOptions, assign_track_ids
from enformer_mm.inference.video.journal import Journal
from enformer_mm.postprocessing.boxes import Box
from enformer_mm.postprocessing.redaction import VideoRedactor
from enformer_mm.report.drawing import redact_data_uri
from enformer_mm.report.procedure import render_finding_thumbnail
from enformer_mm.report.tables import escape_csv_cell
from enformer_mm.tasks.task import Prediction
from enformer_mm.tracking.events import Detection, Event, EventLog, FindingSmoother
from enformer_mm.tracking.tracker import Tracker

FRAMES_TABLE, DETECTIONS_TABLE = "frames.csv", "detections.csv"
_DETECTION_COLUMNS = ("frame", "seconds", "id", "class", "confidence", "area", *Box._fields)
_DETECTION_LOG, _THUMBNAILS = "sightings", "pictures"
_MAX_PENDING_THUMBNAILS = 4


class VideoResultWriter:
    """An incremental writer of a video's tables, overlay and thumbnails into `journal`.

    The writer resumes from the journal's last commit. Memory usage scales with the number of
    findings, not the number of frames.
    """

    def __init__(self, journal: Journal, video: VideoSource, options: VideoOptions) -> None:
        self.journal, self.video, self.overlay = journal, video, options.overlay
        state = journal.state or {"count": 0, "last": (-1, 0.0), "parts": 0, "steady": ()}
        self.frame_count, self._segment_count = state["count"], state["parts"]
        self.last_frame, self.last_seconds = state["last"]
        self._redact = options.redact
        # Version 0.4 did not redact, so its segments and thumbnails are redacted when copied.
        self._unredacted = state.get(
            "unredacted", {"parts": self._segment_count, "last": self.last_frame}
        )
        self.tracker, self.event_log = Tracker(options.smooth), EventLog()
        self._smoother = FindingSmoother(options.smooth, *state["steady"])
        self._pending_thumbnails: dict[int, tuple[np.ndarray, Box | None]] = {}
        if journal.state:
            with journal.get_path(_DETECTION_LOG).open("rb") as file:
                for line in file:
                    self.event_log.add_detection(Detection(*json.loads(line)))

    def read_remaining_frames(self) -> Iterator[VideoFrame]:
        """Restore the tracker's state, and return an iterator over the uncommitted frames.

        Committed frames are decoded and discarded, because seeking is not frame-accurate.
        """
        frames = self.video.read_frames(max(self.last_frame, 0))
        if self.journal.state:
            self.tracker.restore_state(self.journal.state["tracker"], next(frames).image)
        return frames

    def add_segment(
        self, results: Iterable[tuple[VideoFrame, Prediction]], columns: Sequence[str]
    ) -> None:
        """Write `results` and commit them atomically. `columns` names the task's CSV columns."""
        with ExitStack() as stack:
            names = (FRAMES_TABLE, DETECTIONS_TABLE, _DETECTION_LOG, _THUMBNAILS)
            files = {
                name: stack.enter_context(self.journal.open_for_append(name)) for name in names
            }
            if self.overlay:
                path = self.journal.get_path(f"{self._segment_count}.video")
                segment_writer = stack.enter_context(closing(SegmentWriter(path, self.video)))
            if not self.frame_count:
                _write_row(files[FRAMES_TABLE], ["frame", "seconds", "finding", *columns])
                _write_row(files[DETECTIONS_TABLE], _DETECTION_COLUMNS)
            # One redactor per segment, so that a resumed job writes the same bytes.
            redactor = VideoRedactor()
            for frame, prediction in results:
                self._write_frame(frame, assign_track_ids(self.tracker, frame, prediction), files)
                if self.overlay:
                    image = frame.image
                    overlay_image = redactor.redact_frame(image) if self._redact else image.copy()
                    prediction.draw_findings(overlay_image)
                    segment_writer.write_frame(overlay_image, frame.seconds)
            self._flush_thumbnails(files[_THUMBNAILS], max_pending=0)
        self._segment_count += 1
        state = {"count": self.frame_count, "last": (self.last_frame, self.last_seconds)}
        state |= {"parts": self._segment_count, "steady": self._smoother.get_state()}
        state |= {"tracker": self.tracker.get_state(), "unredacted": self._unredacted}
        self.journal.commit_state(state)

    def copy_outputs(self, path_stem: Path) -> None:
        """Write the frame table, detection table and overlay to `path_stem` plus their suffixes."""
        path_stem.parent.mkdir(parents=True, exist_ok=True)
        for name in (FRAMES_TABLE, DETECTIONS_TABLE):
            shutil.copyfile(self.journal.get_path(name), f"{path_stem}.{name}")
        if self.overlay:
            concatenate_segments(self._iter_segments(), Path(f"{path_stem}.mp4"), self.video)

    def read_thumbnails(self, events: Iterable[Event]) -> Iterator[str]:
        """Yield the data URI of the last saved (best-frame) thumbnail for each of `events`."""
        with self.journal.get_path(_THUMBNAILS).open("rb") as file:
            offsets = {int(line.split()[0]): file.tell() - len(line) for line in file}
            for event in events:
                file.seek(offsets[event.id])
                thumbnail = file.readline().split()[1].decode()
                is_redacted = event.best_frame > self._unredacted["last"]
                yield thumbnail if is_redacted else redact_data_uri(thumbnail)

    def _iter_segments(self) -> Iterator[Path]:
        """Yield the overlay's segment paths in order; each is valid until the next iteration."""
        for index in range(self._segment_count):
            path = self.journal.get_path(f"{index}.video")
            if index < self._unredacted["parts"]:
                source, path = path, self.journal.get_path("redacted.video")
                reencode_segment(source, path, self.video, VideoRedactor().redact_frame)
            yield path

    def _write_frame(
        self, frame: VideoFrame, prediction: Prediction, files: dict[str, TextIO]
    ) -> None:
        frame_and_time = frame.number, round(frame.seconds, 4)
        top_finding = next(
            ((finding.label, finding.confidence) for finding in prediction.findings), (None, 0.0)
        )
        label = self._smoother.add_frame(frame.seconds, *top_finding)
        _write_row(files[FRAMES_TABLE], [*frame_and_time, label, *prediction.get_rows()[0]])
        for finding in prediction.findings:
            cells = finding.id, finding.label, round(finding.confidence, 5), finding.area
            _write_row(
                files[DETECTIONS_TABLE], [*frame_and_time, *cells, *(finding.box or [None] * 4)]
            )
            detection = Detection(*frame_and_time, finding.id or 0, *cells[1:3], finding.area or 0)
            print(json.dumps(detection), file=files[_DETECTION_LOG])
            if self.event_log.add_detection(detection):
                self._pending_thumbnails[detection.id] = frame.image, finding.box
        self._flush_thumbnails(files[_THUMBNAILS], max_pending=_MAX_PENDING_THUMBNAILS)
        self.frame_count += 1
        self.last_frame, self.last_seconds = frame.number, frame.seconds

    def _flush_thumbnails(self, file: TextIO, max_pending: int) -> None:
        """Write the oldest pending thumbnails to `file` until at most `max_pending` remain.

        Rendering is deferred, since a later frame usually supersedes a track's best frame.
        """
        flush_count = max(len(self._pending_thumbnails) - max_pending, 0)
        aspect_ratio = float(self.video.pixel_aspect_ratio)
        for track_id in list(self._pending_thumbnails)[:flush_count]:
            image, box = self._pending_thumbnails.pop(track_id)
            thumbnail = render_finding_thumbnail(image, box, aspect_ratio, redact=self._redact)
            print(track_id, thumbnail, file=file)


def _write_row(file: TextIO, cells: Iterable[Any]) -> None:
    csv.writer(file, lineterminator="\n").writerow(map(escape_csv_cell, cells))
