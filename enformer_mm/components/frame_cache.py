"""A cache of decoded training frames, shared between a process and its data loader workers."""

import mmap
from typing import Any

import numpy as np


class FrameCache:
    """A shared-memory cache for the lowest-indexed frames that fit in `max_bytes`.

    Each entry is a (size, size, 3) image and a (size, size) mask. Pages are allocated as frames are
    stored. Spawned workers, unlike forked ones, each start with an empty private cache.
    """

    def __init__(self, frame_count: int, size: int, max_bytes: int = 2 * 2**30) -> None:
        self._arguments = (frame_count, size, max_bytes)
        slot_dtype = np.dtype(
            [("image", "u1", (size, size, 3)), ("mask", "u1", (size, size)), ("is_filled", "?")]
        )
        slot_count = max(min(frame_count, max_bytes // slot_dtype.itemsize), 1)
        self._slots = np.frombuffer(mmap.mmap(-1, slot_count * slot_dtype.itemsize), slot_dtype)

    def get_frame(self, index: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return copies of the image and mask at `index`, or None if they are not cached."""
        if index < len(self._slots) and self._slots["is_filled"][index]:
            return self._slots["image"][index].copy(), self._slots["mask"][index].copy()
        return None

    def store_frame(self, index: int, image: np.ndarray, mask: np.ndarray) -> None:
        """Store `image` and `mask` at `index`, unless `index` is beyond the cache's capacity."""
        if index < len(self._slots):
            self._slots["image"][index], self._slots["mask"][index] = image, mask
            self._slots["is_filled"][index] = True

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameCache, self._arguments
