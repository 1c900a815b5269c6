"""Inference of the effective bit depth of 16-bit images, which their headers omit."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from enformer_mm.errors import UserError
from enformer_mm.files.directories import list_files

CONTAINER_BITS = 16
_SAMPLE_SIZE = 32
_MAX_UNUSED_BITS = 4
"""A file that uses this many fewer bits than its sibling is a dark frame of the same series."""

type SampleReader = Callable[[Path], np.ndarray | None]
"""Returns a file's stored values, or None if its bit depth is not to be inferred."""


def count_used_bits(values: np.ndarray) -> int:
    """Return the lowest standard camera bit depth that holds the maximum of `values`."""
    maximum = int(values.max())
    return next((bits for bits in (8, 10, 12, 14) if maximum < 2**bits), CONTAINER_BITS)


def infer_series_bit_depth(path: Path, values: np.ndarray, read_samples: SampleReader) -> int:
    """Return the bit depth of the series that the image at `path` belongs to.

    A dark 12-bit frame can have the same `values` as a bright 10-bit frame, so the function also
    reads a sample of the sibling files of `path` that have the same suffix and shape.
    """
    bits = count_used_bits(values)
    if bits == CONTAINER_BITS or _is_upscaled_from_8_bits(values):
        return CONTAINER_BITS
    depths = [bits]
    try:
        siblings = _sample_directory_files(
            path.parent, path.suffix.lower(), _get_cache_key(path.parent)
        )
    except UserError:  # The directory is not listable.
        siblings = []
    for sibling in filter(Path.is_file, siblings):
        shape, depth = _read_shape_and_bit_depth(sibling, read_samples, _get_cache_key(sibling))
        if shape == values.shape and depth <= bits + _MAX_UNUSED_BITS:
            depths.append(depth)
    return max(depths)


def sample_items_evenly[T](items: Sequence[T]) -> list[T]:
    """Return up to `_SAMPLE_SIZE` evenly spaced `items`, including the first and the last."""
    indices = np.linspace(0, len(items) - 1, min(len(items), _SAMPLE_SIZE))
    return [items[round(index)] for index in indices.tolist()]


def _is_upscaled_from_8_bits(values: np.ndarray) -> bool:
    """Return whether `values` are 8-bit values that were scaled to 16 bits."""
    return not (np.any(values % 257) and np.any(values % 256))


def _get_cache_key(path: Path) -> tuple[int, ...]:
    """Return a cache key that changes when `path` is modified or replaced."""
    file_stat = path.stat()
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns


@lru_cache(maxsize=4096)
def _sample_directory_files(directory: Path, suffix: str, cache_key: object) -> list[Path]:
    """Return an evenly spaced sample of the files in `directory` that have `suffix`.

    `cache_key` only invalidates `lru_cache`.
    """
    is_extension = any(map(str.isalpha, suffix))  # The last component of a DICOM UID is not.
    return sample_items_evenly(list_files(directory, [suffix if is_extension else ""]))


@lru_cache(maxsize=2**17)
def _read_shape_and_bit_depth(
    path: Path, read_samples: SampleReader, cache_key: object
) -> tuple[tuple[int, ...] | None, int]:
    """Return the shape and bit depth of `path`, or `(None, 0)` if it has no 16-bit data."""
    try:
        values = read_samples(path)
    except UserError:  # It is reported when it is read as an input.
        return None, 0
    if values is None or _is_upscaled_from_8_bits(values):
        return None, 0
    return values.shape, count_used_bits(values)
