"""Recognition of an image after it was resized, recompressed, flipped or rotated.

A fingerprint is a 12×12 grey thumbnail. Two are copies if, in some orientation, they differ by no
more than resampling explains. Camera motion between two frames differs by more.

While an image is in memory, its fingerprint also has a 24×24 thumbnail, with which `edited_copies`
recognises crops and changes of tone. `truncate_fingerprint` removes it before storage.
"""

from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from enformer_mm.data.edited_copies import (
    QUERY_THUMBNAIL_SIZE,
    find_edited_copies,
    iter_orientations,
)

_SIDE = 12
_TOLERANCE = 1.55
"""Root mean square, in grey levels. The benchmark's closest training and test frames are at 1.8."""
_MAX_CELL_RATIO = 10
"""The maximum difference of one cell, in tolerances. More means that the content differs there."""
_ALIASING_SIDE = 200
"""Below this many pixels a side, aliasing grows, and the tolerance with it."""
_MAX_SHIFT = 0.06
"""In cells. Nearest-neighbour resizing shifts an image by half a pixel."""
_MIN_CONTRAST = 4
_SEPARATOR = ":"
_NEIGHBOUR_COUNT, _BATCH_SIZE = 6, 2048


def make_thumbnail(image: np.ndarray) -> np.ndarray:
    """Return the 48×48 grey thumbnail of an RGB `image`."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey, (48, 48), interpolation=cv2.INTER_AREA)


def compute_fingerprint(thumbnail: np.ndarray, size: tuple[int, int]) -> str:
    """Return the fingerprint of an image of `size`, or "" if its contrast is too low to match."""
    cells = _downsample_thumbnail(thumbnail)
    if (contrast := float(cells.std())) < _MIN_CONTRAST:
        return ""
    tolerance = min(_TOLERANCE * min(max(_ALIASING_SIDE / min(size), 1) ** 0.6, 2), contrast / 6)
    stored = cells.astype(np.uint8).tobytes() + bytes([round(tolerance * 40)])
    high_resolution = (
        _downsample_thumbnail(thumbnail, QUERY_THUMBNAIL_SIZE).astype(np.uint8).tobytes()
    )
    return _SEPARATOR.join(b64encode(data).decode() for data in (stored, high_resolution))


def truncate_fingerprint(fingerprint: str) -> str:
    """Return the stored prefix of `fingerprint`: the 12×12 thumbnail and its tolerance."""
    return fingerprint.partition(_SEPARATOR)[0]


def match_fingerprints(first: Sequence[str], second: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield (i, j) where `first[i]` is a copy of `second[j]`, by nearest-neighbour search."""
    yield from _match_resampled_copies(first, second)
    yield from _match_edited_copies(first, second)


def _match_edited_copies(first: Sequence[str], second: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield (i, j) where `first[i]` and `second[j]` differ by a small crop or a tone curve."""
    queries = [i for i, fingerprint in enumerate(first) if _SEPARATOR in fingerprint]
    references = [j for j, fingerprint in enumerate(second) if fingerprint]
    if not (queries and references):
        return
    pixels = b"".join(b64decode(first[i].partition(_SEPARATOR)[2]) for i in queries)
    query_thumbnails = np.frombuffer(pixels, np.uint8).reshape(
        -1, QUERY_THUMBNAIL_SIZE, QUERY_THUMBNAIL_SIZE
    )
    _, query_tolerance = _decode_fingerprints([first[i] for i in queries])
    cells, reference_tolerance = _decode_fingerprints([second[j] for j in references])
    aliasing = (np.maximum(t / _TOLERANCE, 1) for t in (query_tolerance, reference_tolerance))
    for i, j in find_edited_copies(query_thumbnails, cells, *aliasing):
        yield queries[i], references[j]


def _match_resampled_copies(
    first: Sequence[str], second: Sequence[str]
) -> Iterator[tuple[int, int]]:
    """Yield (i, j) where `first[i]` and `second[j]` differ only by resampling or orientation."""
    queries, references = (
        [i for i, fingerprint in enumerate(fingerprints) if fingerprint]
        for fingerprints in (first, second)
    )
    if not (queries and references):
        return
    from scipy.spatial import KDTree

    reference_cells, reference_tolerance = _decode_fingerprints([second[j] for j in references])
    tree = KDTree(_compute_block_means(reference_cells))
    for start in range(0, len(queries), _BATCH_SIZE):
        cells, tolerance = _decode_fingerprints(
            [first[i] for i in queries[start : start + _BATCH_SIZE]]
        )
        radius = 4 * (max(tolerance.max(), reference_tolerance.max()) + 1)
        for view in iter_orientations(cells):
            _, neighbours = tree.query(
                _compute_block_means(view), _NEIGHBOUR_COUNT, distance_upper_bound=radius
            )
            rows, ranks = np.nonzero(neighbours < len(reference_cells))
            columns = neighbours[rows, ranks]
            max_distance = np.maximum(tolerance[rows], reference_tolerance[columns])
            is_copy = _compute_distance(view[rows], reference_cells[columns]) <= max_distance
            for i, j in zip(rows[is_copy].tolist(), columns[is_copy].tolist(), strict=True):
                yield queries[start + i], references[j]


class DuplicateFrameFilter:
    """A filter that rejects low-contrast frames and duplicates of the last 200 accepted frames."""

    def __init__(self) -> None:
        self._recent_cells: deque[np.ndarray] = deque(maxlen=200)

    def accept_frame(self, image: np.ndarray) -> bool:
        """Return whether `image` is neither low-contrast nor a duplicate, and record it if so."""
        cells = _downsample_thumbnail(make_thumbnail(image))
        if cells.std() < _MIN_CONTRAST:
            return False
        if (
            self._recent_cells
            and _compute_distance(cells[None], np.stack(self._recent_cells)).min() <= 2 * _TOLERANCE
        ):
            return False
        self._recent_cells.append(cells)
        return True


def _downsample_thumbnail(thumbnail: np.ndarray, side: int = _SIDE) -> np.ndarray:
    blurred = cv2.GaussianBlur(thumbnail.astype(np.float32), (0, 0), 1)
    return np.rint(cv2.resize(blurred, (side, side), interpolation=cv2.INTER_AREA))


def _decode_fingerprints(fingerprints: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 12, 12) thumbnails and the (N,) tolerances encoded in `fingerprints`."""
    stored = b"".join(b64decode(truncate_fingerprint(fingerprint)) for fingerprint in fingerprints)
    rows = np.frombuffer(stored, np.uint8).reshape(len(fingerprints), -1)
    return rows[:, :-1].reshape(-1, _SIDE, _SIDE), rows[:, -1] / 40


def _compute_block_means(cells: np.ndarray) -> np.ndarray:
    """Return (N, 16) means of 3×3 blocks of `cells`, which give a lower bound on distances."""
    return cells.reshape(-1, 4, 3, 4, 3).mean(axis=(2, 4)).reshape(-1, 16)


def _compute_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N,) distances between `first` and `second`, corrected for a sub-cell shift."""
    difference = first.astype(np.float32) - second
    for gradient in np.gradient(second + difference / 2, axis=(1, 2)):
        shift = (difference * gradient).sum(axis=(1, 2)) / ((gradient**2).sum(axis=(1, 2)) + 1)
        difference -= gradient * shift.clip(-_MAX_SHIFT, _MAX_SHIFT)[:, None, None]
    rms_error = np.sqrt((difference**2).mean(axis=(1, 2)))
    return np.maximum(rms_error, np.abs(difference).max(axis=(1, 2), initial=0) / _MAX_CELL_RATIO)
