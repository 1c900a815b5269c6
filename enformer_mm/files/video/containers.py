"""Opening a video container, and decoding one frame of it by index.

`dicom` uses this module, so it must not import `images`, `sources` or `reading`.
"""

from itertools import islice
from typing import Any, BinaryIO

import av
import numpy as np

from enformer_mm.files.video.deinterlacing import deinterlace_frame, is_interlaced

_CONTAINER_OPTIONS = {
    "protocol_whitelist": "none",  # A playlist can open neither a URL nor another file.
    "fflags": "+sortdts",  # An AVI is read by its index, so that damage shifts no later times.
}


def open_container(file: BinaryIO, default_rate: float | None = None) -> Any:
    """Return a PyAV container for `file`. `default_rate` applies to streams without timestamps."""
    options = _CONTAINER_OPTIONS | ({"framerate": str(default_rate)} if default_rate else {})
    return av.open(file, "r", container_options=options, buffer_size=2**18)


def decode_frame(file: BinaryIO, index: int) -> np.ndarray:
    """Return frame `index` of the video in `file` as a deinterlaced (H, W, 3) uint8 RGB array.

    Decoding starts at the preceding key frame if every packet has a timestamp, else at frame 0.
    """
    with open_container(file) as container:
        stream = container.streams.video[0]
        packets = [packet for packet in container.demux(stream) if packet.size]
        timestamps = sorted(packet.pts for packet in packets if packet.pts is not None)
        target_pts = timestamps[index] if len(timestamps) == len(packets) else None
        key_frame_indices = (
            packet_index
            for packet_index, packet in enumerate(packets)
            if target_pts and packet.is_keyframe and (packet.pts or 0) <= target_pts
        )
        start = max(key_frame_indices, default=0)
        frames = (frame for packet in [*packets[start:], None] for frame in stream.decode(packet))
        frame = next(
            islice(frames, index, None)
            if target_pts is None
            else (frame for frame in frames if frame.pts == target_pts)
        )
        frame = deinterlace_frame(frame) if is_interlaced(frame) else frame
        return frame.to_ndarray(format="rgb24")
