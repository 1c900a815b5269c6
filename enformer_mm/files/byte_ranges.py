"""A file-like view of byte ranges of a file, which are read on demand."""

import io
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any


class ByteRangeReader(io.RawIOBase):
    """A stream that concatenates `spans`, the (offset, length) byte ranges of a file."""

    def __init__(self, path: Path, spans: Sequence[tuple[int, int]]) -> None:
        self._file, self._spans, self._position = path.open("rb"), spans, 0
        self._ends = list(accumulate((length for _, length in spans), initial=0))

    def readable(self) -> bool:
        """Return True, so that `io.BufferedReader` can wrap this stream."""
        return True

    def seekable(self) -> bool:
        """Return True, since the stream supports random access."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to `offset` relative to `whence`, and return the new stream position."""
        self._position = max(offset + (0, self._position, self._ends[-1])[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` up to the end of the current span, and return the byte count."""
        if (index := bisect(self._ends, self._position) - 1) == len(self._spans):
            return 0
        self._file.seek(self._spans[index][0] + self._position - self._ends[index])
        count = self._file.readinto(memoryview(buffer)[: self._ends[index + 1] - self._position])
        self._position += count
        return count

    def close(self) -> None:
        """Close the underlying file."""
        self._file.close()
        super().close()
