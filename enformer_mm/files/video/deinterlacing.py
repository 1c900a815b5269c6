"""Removing the combing of interlaced frames, whether or not the file flags them.

Both steps use a single frame, so its pixels do not depend on where decoding started. That
also covers frozen frames, which FFmpeg's `idet` misses because it compares consecutive frames.
"""

from fractions import Fraction
from typing import Any

import av.filter
import cv2
import numpy as np

_SAMPLED_COLUMNS = 128
_BLOCK_ROWS, _BLOCK_COLUMNS = 16, 8
_MIN_COMB_RATIO = 1.5
"""Adjacent-row over same-field difference: about 0.6 for tissue, and 1 for edges or white noise."""
_MIN_COMB_LEVELS = 1.5
_MIN_COMBED_FRACTION = 0.005


def is_interlaced(frame: Any) -> bool:
    """Return whether a decoded `frame` is flagged as interlaced or shows combing."""
    return frame.height > _BLOCK_ROWS + 1 and (frame.interlaced_frame or _has_combing(frame))


def deinterlace_frame(frame: Any) -> Any:
    """Return `frame` with its second field interpolated from the first, by FFmpeg's `yadif`."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base=str(frame.time_base or Fraction(1)),
        colorspace=str(int(frame.colorspace)),
        range=str(int(frame.color_range)),
    )
    graph.link_nodes(source, graph.add("yadif", mode="send_frame"), graph.add("buffersink"))
    graph.configure()
    graph.vpush(frame)
    graph.vpush(None)
    return graph.vpull()


def _has_combing(frame: Any) -> bool:
    """Return whether over `_MIN_COMBED_FRACTION` of the blocks of `frame` have combing.

    A block has combing if adjacent rows differ substantially more than rows of the same field.
    """
    luma = _sample_luma(frame)
    block_counts = max(luma.shape[1] // _BLOCK_COLUMNS, 1), luma.shape[0] // _BLOCK_ROWS
    adjacent_row_difference, same_field_difference = (
        cv2.resize(
            cv2.absdiff(luma[:-2], rows).astype(np.float32),
            block_counts,
            interpolation=cv2.INTER_AREA,
        )
        for rows in (luma[1:-1], luma[2:])
    )
    is_combed = adjacent_row_difference > _MIN_COMB_RATIO * same_field_difference + _MIN_COMB_LEVELS
    return bool(is_combed.mean() > _MIN_COMBED_FRACTION)


def _sample_luma(frame: Any) -> np.ndarray:
    """Return a uint8 array of evenly spaced columns of the luma plane of `frame`."""
    luma = frame.format.components[0]
    if not (frame.format.is_planar and luma.is_luma and luma.bits == 8):
        frame = frame.reformat(format="gray")
    rows = np.frombuffer(frame.planes[0], np.uint8).reshape(frame.height, -1)
    step = max(frame.width // _SAMPLED_COLUMNS, 1)
    return np.ascontiguousarray(rows[:, : frame.width : step])
