"""Video decoding that applies the display matrix, starts times at 0 and skips corrupt data."""

import logging
import shlex
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from enformer_mm.errors import UserError, wrap_errors
from enformer_mm.files.images import MAX_PIXELS
from enformer_mm.files.special_files import require_file_contents
from enformer_mm.files.video.containers import open_container
from enformer_mm.files.video.deinterlacing import deinterlace_frame, is_interlaced
from enformer_mm.files.video.sources import DEFAULT_FRAME_RATE, Frames, VideoFrame, VideoSource
from enformer_mm.files.video.timestamps import FrameClock

# FFmpeg finds "video" in the images of a PDF or Office report, and in archives.
_DOCUMENT_SIGNATURES = (b"%PDF", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_TEXT_FORMATS = frozenset({"tty", "bin", "xbin", "adf", "idf"})
_THUMBNAIL_FLAGS = av.stream.Disposition.attached_pic | av.stream.Disposition.timed_thumbnails
_NO_TIMESTAMPS, _TIMESTAMP_DISCONTINUITIES = 0x80, 0x200
_REORDER_BUFFER_SIZE = 8
_MAX_FRAME_RATE = 240
_MAX_READ_ATTEMPTS = 1000
_RESYNCING_FORMATS = frozenset({"matroska,webm", "flv"})
"""After damage, their demuxers skip to the next valid packet without reporting an error."""
_MAX_HEADER_BYTES = 256
_log = logging.getLogger(__name__)


def contains_video(path: Path) -> bool:
    """Return whether FFmpeg finds at least two video frames in `path`, regardless of suffix."""
    try:
        with path.open("rb") as file:
            if file.read(4).startswith(_DOCUMENT_SIGNATURES) or path.suffix.lower() == ".tar":
                return False
        with _open_stream(path, lambda: path.open("rb")) as (container, stream):
            packets = (packet for packet in container.demux(stream) if packet.size)
            return _count_pixels(stream) > 0 and len(list(islice(packets, 2))) == 2
    except UserError, OSError, av.FFmpegError:
        return False


class VideoFile(VideoSource):
    """A video that FFmpeg decodes.

    Args:
        path: The path of the video file, or of the file that embeds the video.
        open_contents: A callable that returns the binary stream to decode, or None to open `path`.
        default_rate: The frame rate in frames per second, used if the format has no timestamps.
    """

    def __init__(
        self,
        path: Path,
        open_contents: Callable[[], BinaryIO] | None = None,
        default_rate: float | None = None,
    ) -> None:
        self.path = path
        open_contents = open_contents or (lambda: path.open("rb"))
        with _open_stream(path, open_contents) as (container, _):
            default_rate = default_rate if container.format.flags & _NO_TIMESTAMPS else None
            stream_index = _find_video_stream_index(path, container)
        self._open_stream = partial(_open_stream, path, open_contents, default_rate, stream_index)
        with self._open_stream() as (container, stream):
            rate, seconds = _estimate_frame_rate(stream), (container.duration or 0) / av.time_base
            # A fragmented MP4 counts only its first fragment.
            super().__init__(rate, stream.frames if stream.frames > 0.9 * seconds * rate else None)

    def read_frames(self, start: int = 0) -> Frames:
        """Yield each decodable frame whose number is at least `start`, and update `damage`."""
        with self._open_stream() as (container, stream):
            clock = FrameClock(
                float(1 / self.frame_rate),
                _convert_ticks_to_seconds(stream.start_time, stream),
                allows_discontinuities=bool(container.format.flags & _TIMESTAMP_DISCONTINUITIES),
            )
            self.damage = clock.damage
            decoder = _StreamDecoder(container, stream, clock)
            converter, has_logged_warning = None, False
            # The next frame's timestamp distinguishes an outlier from a discontinuity.
            timed_frames = chain(decoder.iter_ordered_frames(), [(None, None)])
            for (timestamp, frame), (next_timestamp, _) in pairwise(timed_frames):
                if converter is None:
                    converter = _FrameConverter(frame, stream)
                    self.pixel_aspect_ratio = converter.pixel_aspect_ratio
                number, seconds = clock.assign_timestamp(timestamp, next_timestamp)
                if number >= start:
                    needs_deinterlacing = is_interlaced(frame)
                    if needs_deinterlacing and not has_logged_warning:
                        _log.warning(f"{self.path}: interlaced, so its frames are deinterlaced.")
                        has_logged_warning = True
                    image = converter(deinterlace_frame(frame) if needs_deinterlacing else frame)
                    yield VideoFrame(number, round(seconds, 6), image)
            if converter is None:
                raise UserError(f"{self.path}: no frame could be decoded. Copy the file again.")
            clock.finish_stream(decoder.compute_missing_seconds())


@contextmanager
def _open_stream(
    path: Path,
    open_contents: Callable[[], BinaryIO],
    default_rate: float | None = None,
    stream_index: int | None = None,
) -> Iterator[tuple[Any, Any]]:
    """Open `path`; yield its container and the video stream at `stream_index`, or the largest."""

    def format_message(error: Any) -> str:
        if isinstance(error, FileNotFoundError):
            return f"{path}: no such file."
        return (
            f"{path}: not a readable video ({error.strerror}). It may have been cut short, "
            "or be only a playlist."
        )

    with ExitStack() as stack:
        with wrap_errors((av.FFmpegError, OSError), format_message):
            require_file_contents(path)
            container = open_container(stack.enter_context(open_contents()), default_rate)
        stack.enter_context(container)
        decodable_streams = [
            stream
            for stream in _list_video_streams(container)
            if stream.codec_context and stream_index in (None, stream.index)
        ]
        if not decodable_streams or container.format.name in _TEXT_FORMATS:
            raise UserError(f"{path}: not a readable video (no stream that FFmpeg can decode).")
        stream = max(decodable_streams, key=_count_pixels)
        if _count_pixels(stream) > MAX_PIXELS:
            raise UserError(
                f"{path}: its frames are over {MAX_PIXELS // 10**6} megapixels. Scale it down."
            )
        if stream.codec_context.name == "h264":
            stream.codec_context.thread_count = 1  # More threads disable error concealment.
        yield container, stream


def _list_video_streams(container: Any) -> list[Any]:
    """Return the video streams of `container` that are not flagged as cover art or thumbnails."""
    return [
        stream for stream in container.streams.video if not stream.disposition & _THUMBNAIL_FLAGS
    ]


def _find_video_stream_index(path: Path, container: Any) -> int | None:
    """Return the index of the only multi-frame stream in `container`, or None for the default.

    Consumes the packets of `container`. A stream with a single frame is an unmarked thumbnail.

    Raises:
        UserError: If more than one video stream has multiple frames, since only one stream would be
            processed.
    """
    if len(streams := _list_video_streams(container)) < 2:
        return None
    packet_counts: Counter[int] = Counter()
    with suppress(av.FFmpegError):  # Decoding reports the damage.
        for packet in container.demux(streams):
            packet_counts[packet.stream_index] += packet.size > 0
            if all(max(packet_counts[stream.index], stream.frames) > 1 for stream in streams):
                break
    indices = [
        stream.index for stream in streams if max(packet_counts[stream.index], stream.frames) > 1
    ]
    if len(indices) > 1:
        command = ["ffmpeg", "-i", str(path)]
        for index in indices:
            output_path = path.with_stem(f"{path.stem}-stream{index}")
            command += ["-map", f"0:{index}", "-c", "copy", str(output_path)]
        raise UserError(
            f"{path}: has {len(indices)} video streams, and a file is read as one video. Replace "
            f"it with one file per stream: {shlex.join(command)}"
        )
    return indices[0] if indices else None


class _StreamDecoder:
    """A single-pass decoder of `stream` that reports every error to `clock`."""

    def __init__(self, container: Any, stream: Any, clock: FrameClock) -> None:
        self.container, self.stream, self.clock = container, stream, clock
        self.packet_count, self.end_seconds = 0, 0.0
        self._is_avi = container.format.name == "avi"

    def iter_ordered_frames(self) -> Iterator[tuple[float | None, Any]]:
        """Yield `(timestamp, frame)` pairs in presentation order.

        After a decoding error, a decoder may output frames out of order, so frames are reordered by
        timestamp in a buffer of `_REORDER_BUFFER_SIZE` frames.
        """
        buffer: list[tuple[Any, Any]] = []
        for timestamp, frame in self._decode_frames():
            timestamps = [buffered_timestamp for buffered_timestamp, _ in buffer]
            index = 0
            if self.clock.has_recent_error and timestamp is not None and None not in timestamps:
                index = bisect(timestamps, timestamp)
            buffer.insert(index or len(buffer), (timestamp, frame))
            if len(buffer) > _REORDER_BUFFER_SIZE:
                yield buffer.pop(0)
        yield from buffer

    def _decode_frames(self) -> Iterator[tuple[float | None, Any]]:
        """Yield `(timestamp, frame)` pairs in decoder output order, skipping invalid packets."""
        for packet in chain(self._iter_video_packets(), [None]):
            try:
                frames = self.stream.codec_context.decode(packet)
            except av.FFmpegError:
                self.clock.record_error()
                continue
            for frame in frames:
                if frame.is_corrupt:
                    self.clock.record_error()
                # AVI stores only the decoding order, and FFmpeg's guessed PTS are out of order.
                yield (
                    _convert_ticks_to_seconds(
                        frame.dts if self._is_avi else frame.pts, self.stream
                    ),
                    frame,
                )

    def compute_missing_seconds(self) -> float:
        """Return the declared minus the demuxed duration in seconds, or 0 if within tolerance."""
        stream, frame_interval = self.stream, self.clock.frame_interval
        is_estimate = self.container.format.flags & (_NO_TIMESTAMPS | _TIMESTAMP_DISCONTINUITIES)
        if is_estimate or 0 < stream.frames <= self.packet_count:
            return 0.0
        declared_seconds = (self.container.duration or 0) / av.time_base
        if self._is_avi:  # Its duration is scaled down to the size of the truncated file.
            declared_seconds = float(stream.frames * stream.time_base)
        return (
            declared_seconds - self.end_seconds
            if declared_seconds - self.end_seconds > max(0.25, 3 * frame_interval)
            else 0.0
        )

    def _iter_video_packets(self) -> Iterator[Any]:
        """Yield the stream's packets, and report corrupt packets and skipped bytes to `clock`."""
        start, end = 0, 0
        for packet in self._demux_packets():
            if (
                timestamp := _convert_ticks_to_seconds(packet.pts, packet)
            ) is not None:  # Audio may outlast video.
                self.end_seconds = max(
                    self.end_seconds,
                    timestamp + (_convert_ticks_to_seconds(packet.duration, packet) or 0),
                )
            if packet.stream_index == self.stream.index:
                if packet.is_corrupt:
                    self.clock.record_error()
                if end and packet.pos and packet.pos > end + _MAX_HEADER_BYTES:
                    self.clock.record_skip()
                if timestamp is not None and not packet.is_discard:
                    self.clock.record_packet(timestamp)
                self.packet_count += 1
                yield packet
            if packet.pos and self.container.format.name in _RESYNCING_FORMATS:
                # Matroska may lace several audio packets into a block, at one position.
                start, end = packet.pos, (end if packet.pos == start else packet.pos) + packet.size

    def _demux_packets(self) -> Iterator[Any]:
        """Yield the non-empty packets of all streams, retrying after read errors."""
        failure_count = 0
        while failure_count < _MAX_READ_ATTEMPTS:
            try:
                for packet in self.container.demux():
                    if packet.size:
                        failure_count = 0
                        yield packet
                return
            except av.FFmpegError, OSError:
                failure_count += 1
                self.clock.record_error()


class _FrameConverter:
    """A converter to RGB arrays of the first frame's size, oriented by its display matrix."""

    def __init__(self, first_frame: Any, stream: Any) -> None:
        self._reformat = partial(
            VideoReformatter().reformat,
            width=first_frame.width,
            height=first_frame.height,
            format="rgb24",
        )
        matrix = first_frame.side_data.get("DISPLAYMATRIX")
        # The matrix maps (x, y) to (ax + cy, bx + dy).
        a, b, _, c, d = (
            (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
        )
        self._is_transposed = abs(b) > abs(a)
        x_scale, y_scale = (c, b) if self._is_transposed else (a, d)
        self._flip_code = {(True, False): 1, (False, True): 0, (True, True): -1}.get(
            (x_scale < 0, y_scale < 0)
        )
        aspect_ratio = Fraction(stream.sample_aspect_ratio or 1)
        self.pixel_aspect_ratio = 1 / aspect_ratio if self._is_transposed else aspect_ratio

    def __call__(self, frame: Any) -> np.ndarray:
        image: np.ndarray = self._reformat(frame).to_ndarray()
        if self._is_transposed:
            image = cv2.transpose(image)
        return np.ascontiguousarray(
            image if self._flip_code is None else cv2.flip(image, self._flip_code)
        )


def _estimate_frame_rate(stream: Any) -> Fraction:
    """Return the frame rate of `stream`, or `DEFAULT_FRAME_RATE` if it has no valid rate.

    FFmpeg's `guessed_rate` may be the field rate in interlaced video, or derive from the time base
    in variable-rate video. The average rate is used in those cases.
    """
    guessed_rate, average_rate = stream.guessed_rate or 0, stream.average_rate or 0
    rates = (average_rate,) if guessed_rate == 2 * average_rate else (guessed_rate, average_rate)
    return Fraction(
        next((rate for rate in rates if 0 < rate <= _MAX_FRAME_RATE), DEFAULT_FRAME_RATE)
    )


def _count_pixels(stream: Any) -> int:
    return stream.codec_context.width * stream.codec_context.height


def _convert_ticks_to_seconds(ticks: int | None, stream_or_packet: Any) -> float | None:
    return None if ticks is None else float(ticks * stream_or_packet.time_base)
