"""The `VideoSource` interface, and its implementations that need no demuxer."""

import logging
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from enformer_mm.errors import UserError
from enformer_mm.files import dicom
from enformer_mm.files.images import read_image, require_size_within_limit

DEFAULT_FRAME_RATE = 25
"""Frames per second, for a recording that declares no rate."""
_MAX_LISTED_SPANS = 8
_MAX_INITIAL_FAILURES = 8
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VideoFrame:
    """A decoded frame with its frame number and timestamp."""

    number: int
    """Zero-based. The numbers of frames lost to damage are skipped, so later ones do not shift."""
    seconds: float
    """The time from the start of the video, whatever the recorder's first timestamp is."""
    image: np.ndarray
    """RGB, upright."""


type Frames = Generator[VideoFrame]


class DamagedSpan(NamedTuple):
    """An interval of lost frames, in seconds. If `start == end`, frames exist but are corrupt."""

    start: float
    end: float


class VideoSource:
    """The base class of ordered, single-pass sources of frames."""

    is_live = False

    def __init__(self, rate: Fraction, frame_count: int | None = None) -> None:
        self.frame_rate, self.frame_count = rate, frame_count
        """The declared frame rate and frame count; the frames' timestamps may differ."""
        self.pixel_aspect_ratio = Fraction(1)
        """An upright pixel's width over its height. Known once a frame has been read."""
        self.damage: list[DamagedSpan] = []
        """The spans of lost or corrupt frames; complete once all frames have been read."""

    def read_frames(self, start: int = 0) -> Frames:
        """Yield each readable frame whose number is at least `start`."""
        raise NotImplementedError


class ImageSequence(VideoSource):
    """A video that is stored as one image file per frame, keyed by frame number."""

    def __init__(self, files: Mapping[int, Path], rate: Fraction) -> None:
        super().__init__(rate, len(files))
        self._files = files

    def read_frames(self, start: int = 0) -> Frames:
        """Yield a `VideoFrame` for each image file whose frame number is at least `start`."""
        for number in sorted(self._files):
            if number >= start:
                yield VideoFrame(
                    number, float(number / self.frame_rate), read_image(self._files[number])
                )


class DicomFrameSource(VideoSource):
    """A multi-frame DICOM file whose frames are encoded separately."""

    def __init__(self, path: Path, header: dicom.DicomHeader) -> None:
        require_size_within_limit(path, *header.size)
        if not header.fps:
            _log.warning(
                f"{path}: states no frame rate, so its timestamps assume {DEFAULT_FRAME_RATE} fps."
            )
        super().__init__(
            Fraction(header.fps or DEFAULT_FRAME_RATE).limit_denominator(1001), header.frame_count
        )
        self._path, self._frame_count, self._frame_times = (
            path,
            header.frame_count,
            header.frame_times,
        )

    def _get_frame_time(self, number: int) -> float:
        """Return the timestamp in seconds of frame `number`; the end time for the frame count."""
        times = self._frame_times
        return times[number] if number < len(times) else float(number / self.frame_rate)

    def read_frames(self, start: int = 0) -> Frames:
        """Yield each decodable frame whose number is at least `start`, and update `damage`."""
        number, has_decoded, self.damage = 0, False, []
        while number < self._frame_count:
            remaining_indices = list(range(number, self._frame_count)) if number else None
            try:
                for image in dicom.read_frames(self._path, remaining_indices):
                    if number >= start:
                        yield VideoFrame(number, self._get_frame_time(number), image)
                    number, has_decoded = number + 1, True
            except UserError:
                if not has_decoded and number + 1 >= min(self._frame_count, _MAX_INITIAL_FAILURES):
                    raise  # The error affects the whole file, as with a missing decoder.
            if number < self._frame_count:
                damage_start = self._get_frame_time(number)
                if self.damage and self.damage[-1].end == damage_start:
                    damage_start = self.damage.pop().start
                number += 1
                self.damage.append(DamagedSpan(damage_start, self._get_frame_time(number)))


class CaptureDevice(VideoSource):
    """A camera or a frame grabber, by its number or its path in /dev."""

    is_live = True

    def __init__(self, device: int | Path) -> None:
        self._name = f"Capture device {device}"
        self._capture = (
            cv2.VideoCapture(device)
            if isinstance(device, int)
            else cv2.VideoCapture(str(device), cv2.CAP_V4L2)
        )
        if not self._capture.isOpened():
            raise UserError(
                f"{self._name} cannot be opened. Check that it is plugged in, that no other "
                "program is using it, and that you may read it."
            )
        # A reader that is slower than the device should get recent frames, and not a backlog.
        self._capture.set(cv2.CAP_PROP_BUFFERSIZE, 1)
        declared_rate = self._capture.get(cv2.CAP_PROP_FPS)
        super().__init__(Fraction(declared_rate if declared_rate > 0 else DEFAULT_FRAME_RATE))

    def read_frames(self, start: int = 0) -> Frames:
        """Yield live frames numbered from `start`, and release the device when closed."""
        start_time = None
        try:
            for number in count(start):
                has_frame, pixels = self._capture.read()
                if not has_frame:
                    raise UserError(f"{self._name} stopped after {number} frames. Check its cable.")
                now = time.perf_counter()
                start_time = now if start_time is None else start_time
                yield VideoFrame(number, now - start_time, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
        finally:
            self._capture.release()


def format_damaged_spans(damage: Sequence[DamagedSpan]) -> str:
    """Format `damage` as a clause such as "it is damaged or cut short (0.40–0.44 s lost)"."""
    spans = [
        f"{start:.2f}–{end:.2f} s lost" if end > start else f"corrupt near {start:.1f} s"
        for start, end in damage[:_MAX_LISTED_SPANS]
    ]
    if len(damage) > _MAX_LISTED_SPANS:
        lost_seconds = sum(end - start for start, end in damage)
        spans.append(
            f"and {len(damage) - _MAX_LISTED_SPANS} more spans; {lost_seconds:.2f} s lost in all"
        )
    return f"it is damaged or cut short ({', '.join(spans)})"
