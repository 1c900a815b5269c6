"""Frame sources and prefetching, and the assignment of track ids to predictions."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat, takewhile
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

from enformer_mm.errors import UserError
from enformer_mm.files.inputs import open_video
from enformer_mm.files.parallel import map_in_parallel
from enformer_mm.files.video.sources import (
    CaptureDevice,
    VideoFrame,
    VideoSource,
    format_damaged_spans,
)
from enformer_mm.tasks.task import Prediction
from enformer_mm.tracking.tracker import Tracker
from enformer_mm.validation import require_integer

DEFAULT_SMOOTHING_SECONDS = 0.3
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VideoOptions:
    """The options of `predict` that affect a video's results."""

    smooth: float = DEFAULT_SMOOTHING_SECONDS
    overlay: bool = True
    redact: bool = True

    def __post_init__(self) -> None:
        if not (isinstance(self.smooth, Real) and 0 <= self.smooth < math.inf):
            raise UserError(f"smooth={self.smooth!r} must be a number of seconds, from 0.")


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Return an iterator over `items` that prefetches them in a background thread."""
    prefetched: Any = map_in_parallel(lambda _: next(items, None), repeat(None), thread_count=1)
    return takewhile(lambda item: item is not None, prefetched)


def open_video_source(source: int | str | PathLike[str]) -> VideoSource:
    """Return a `VideoSource` for `source`, a capture device or a video file, but never a URL."""
    if isinstance(source, int):
        return CaptureDevice(require_integer("source", source, minimum=0))
    if not isinstance(source, str | PathLike):
        raise UserError(
            f"A video source is a path or a device number, not {type(source).__name__}."
        )
    path = Path(source).expanduser()
    return CaptureDevice(path) if path.is_char_device() else open_video(path)


def track_predictions(
    results: Iterable[tuple[VideoFrame, Prediction]], video: VideoSource, name: object
) -> Iterator[Prediction]:
    """Yield each prediction in `results` with track ids assigned.

    After the last frame, log any corrupt spans of `video` in a warning prefixed with `name`.
    """
    tracker = Tracker(DEFAULT_SMOOTHING_SECONDS)
    for frame, prediction in results:
        yield assign_track_ids(tracker, frame, prediction)
    if video.damage:
        _log.warning(f"{name}: {format_damaged_spans(video.damage)}.")


def assign_track_ids(tracker: Tracker, frame: VideoFrame, prediction: Prediction) -> Prediction:
    """Return `prediction`, updated with the number and time of `frame` and ids from `tracker`."""
    prediction.frame, prediction.seconds = frame.number, frame.seconds
    prediction.set_track_ids(tracker.assign_ids(frame.seconds, frame.image, prediction.findings))
    return prediction
