"""One video's findings, as a CSV table and as an HTML page with a timeline and thumbnails."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import cv2
import numpy as np

from enformer_mm.files.video.sources import DamagedSpan, format_damaged_spans
from enformer_mm.postprocessing.boxes import Box
from enformer_mm.postprocessing.field_of_view import find_field_of_view
from enformer_mm.postprocessing.redaction import redact_frame
from enformer_mm.report.drawing import PREDICTION_COLOUR, encode_data_uri
from enformer_mm.report.page import write_page
from enformer_mm.report.tables import write_csv
from enformer_mm.tracking.events import Event

_COLUMNS = ("finding", "first_seen", "last_seen", "peak_confidence")
_TRACK_COLUMNS = ("id", "frames", "best_frame", "rank")
_THUMBNAIL_SIZE = 256


@dataclass(frozen=True)
class Procedure:
    """The summary of `predict` on one video. Journals store it under these field names."""

    name: str
    model: str
    frames: int
    seconds: float
    events: Sequence[Event]
    """In order of first appearance."""
    damage: Sequence[DamagedSpan]
    flickers: int = 0
    """The number of tracks that were too short and low in confidence to be events."""
    frames_per_second: float = 0.0
    """The processing throughput."""

    @classmethod
    def from_json(cls, json_fields: dict[str, Any]) -> Procedure:
        """Create a `Procedure` from `json_fields`, restoring its events and damaged spans."""
        events = [Event(**fields) for fields in json_fields["events"]]
        damage = list(map(DamagedSpan._make, json_fields["damage"]))
        return replace(cls(**json_fields), events=events, damage=damage)

    def write_events(self, path: Path) -> None:
        """Write a CSV file with one row per event to `path`."""
        columns = (*_COLUMNS, *_TRACK_COLUMNS)
        write_csv(path, columns, ([getattr(e, name) for name in columns] for e in self.events))

    def write_page(
        self, path: Path, video: Path, thumbnails: Iterable[str], *, redacted: bool = True
    ) -> None:
        """Write the HTML page to `path`.

        Args:
            video: The file to play, either absolute or relative to the page.
            thumbnails: One data URI per event.
            redacted: Whether the footer states that the images are redacted.
        """
        write_page(
            path.parent,
            "procedure.html",
            path.name,
            procedure=self,
            redacted=redacted,
            video=video.as_uri() if video.is_absolute() else quote(os.fsencode(video.as_posix())),
            findings=zip(map(vars, self.events), thumbnails, strict=True),
            classes=sorted({event.finding for event in self.events}),
            damage=format_damaged_spans(self.damage) if self.damage else "",
        )


def render_finding_thumbnail(
    image: np.ndarray, box: Box | None, pixel_aspect_ratio: float = 1, *, redact: bool = True
) -> str:
    """Return a thumbnail data URI of the field of view of `image`, with markers around `box`."""
    boxes = np.array([find_field_of_view(image), *filter(None, [box])])
    image = redact_frame(image) if redact else image
    start, end = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)
    display_size = (end - start) * (pixel_aspect_ratio, 1)
    size = np.maximum(display_size * _THUMBNAIL_SIZE / display_size.max(), 1).round().astype(int)
    thumbnail = cv2.resize(
        image[Box(*start, *end).slices], size.tolist(), None, 0, 0, cv2.INTER_AREA
    )
    if box:
        corners = (np.reshape(box, (2, 2)) - start) * size / (end - start) + [[-4], [4]]
        (left, top), (right, bottom) = corners.clip(1, size - 2).astype(int).tolist()
        marker_length = max(min(right - left, bottom - top) // 4, 4)
        lines = [
            [(x + dx, y), (x, y), (x, y + dy)]
            for x, dx in ((left, marker_length), (right, -marker_length))
            for y, dy in ((top, marker_length), (bottom, -marker_length))
        ]
        cv2.polylines(thumbnail, list(np.array(lines, np.int32)), False, PREDICTION_COLOUR, 2)
    return encode_data_uri(thumbnail)
