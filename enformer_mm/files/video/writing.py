"""Encoding of browser-compatible H.264 MP4, in segments that are joined without re-encoding."""

from collections.abc import Callable, Iterable
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from enformer_mm.errors import UserError
from enformer_mm.files.video.sources import VideoSource

_TIME_BASE = Fraction(1, 90_000)
_BT601 = 6
_MAX_SIDE = 16384
# With every frame a key frame, encoding takes half the time, a player can step to any frame at
# once, and segments can be concatenated. Motion prediction saves little on endoscopy video.
_ENCODER_OPTIONS = {"preset": "ultrafast", "qp": "25", "g": "1", "threads": "1"}


class SegmentWriter:
    """An encoder of one video segment, whose file is complete once it is closed."""

    def __init__(self, path: Path, reference_video: VideoSource) -> None:
        self._file = av.open(f"file:{path}", "w", "nut")
        self._stream: Any = self._file.add_stream(
            "libx264", reference_video.frame_rate, _ENCODER_OPTIONS
        )
        self._encoder = self._stream.codec_context
        self._stream.time_base = self._encoder.time_base = _TIME_BASE
        self._encoder.pix_fmt, self._encoder.colorspace = "yuv420p", _BT601
        self._encoder.sample_aspect_ratio = reference_video.pixel_aspect_ratio

    def write_frame(self, image: np.ndarray, seconds: float) -> None:
        """Encode the (H, W, 3) RGB `image` with the timestamp `seconds`."""
        height, width = image.shape[:2]
        if height % 2 or width % 2:  # H.264's colour planes need even sides.
            image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        if not self._encoder.is_open:
            if max(height, width) > _MAX_SIDE:
                raise UserError(f"{width}×{height} exceeds the H.264 size limit. Use --no-overlay.")
            self._encoder.height, self._encoder.width = image.shape[:2]
        planes: np.ndarray = cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420)
        frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        frame.pts, frame.time_base = round(seconds / _TIME_BASE), _TIME_BASE
        self._file.mux(self._stream.encode(frame))

    def close(self) -> None:
        """Flush the encoder and close the file."""
        with self._file:
            if self._encoder.is_open:
                self._file.mux(self._stream.encode())


def reencode_segment(
    source: Path,
    target: Path,
    reference_video: VideoSource,
    transform: Callable[[np.ndarray], np.ndarray],
) -> None:
    """Re-encode the segment at `source` as `target`, applying `transform` to each RGB frame."""
    with (
        av.open(f"file:{source}", format="nut") as file,
        closing(SegmentWriter(target, reference_video)) as segment,
    ):
        for frame in file.decode(video=0):
            assert frame.time is not None, "SegmentWriter timestamps every frame"
            segment.write_frame(transform(frame.to_ndarray(format="rgb24")), frame.time)


def concatenate_segments(
    segments: Iterable[Path], path: Path, reference_video: VideoSource
) -> None:
    """Remux `segments` into one MP4 file at `path`, with strictly increasing timestamps."""
    with av.open(f"file:{path}", "w", "mp4", options={"movflags": "faststart"}) as output:
        stream: Any = None
        last_pts = -1
        for segment in segments:
            with av.open(f"file:{segment}", format="nut") as file:
                stream = stream or output.add_stream_from_template(file.streams.video[0])
                for packet in file.demux(video=0):
                    if packet.pts is not None:
                        packet.pts = packet.dts = last_pts = max(packet.pts, last_pts + 1)
                        packet.duration = round(1 / reference_video.frame_rate / _TIME_BASE)
                        packet.stream = stream
                        output.mux(packet)
