"""The data types and validation that all track readers share."""

import math
from collections.abc import Container
from configparser import Error as IniError
from contextlib import AbstractContextManager
from csv import Error as CsvError
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from enformer_mm.errors import UserError, wrap_errors

MAX_BYTES = 2**28
MAX_FRAMES = 2_000_000
_PARSE_ERRORS = (ValueError, KeyError, OSError, CsvError, IniError, ParseError, BadZipFile)
type Edges = tuple[float, float, float, float]


class TrackedBox(NamedTuple):
    """One bounding box of a track."""

    frame: int
    id: str
    edges: Edges
    """Left, top, right and bottom, in pixels."""
    label: str | None = None
    is_ignored: bool = False
    """Whether the box is an ignore region: neither a miss nor a false positive is counted in it."""


@dataclass
class Tracks:
    """All box tracks of one video, read from `path`."""

    path: Path
    boxes: list[TrackedBox] = field(default_factory=list)
    frames: Container[int] = range(MAX_FRAMES)
    """The annotated frame numbers, with or without a box."""
    size: tuple[int, int] | None = None
    """The frame width and height at annotation time, if the file records them."""
    empty_frames: set[int] = field(default_factory=set)
    """Frames that the file lists as having no box."""


def parse_frame_number(text: str | None, first: int = 0) -> int:
    """Parse `text`, a frame number that starts at `first`, and return the zero-based index."""
    value = float(text or "")
    if not (value.is_integer() and first <= value < MAX_FRAMES):
        raise ValueError(f"frame {text} is not an integer from {first} to {MAX_FRAMES}")
    return int(value) - first


def validate_edges(left: float, top: float, right: float, bottom: float) -> Edges:
    """Return (`left`, `top`, `right`, `bottom`); raise `ValueError` unless finite and ordered."""
    if not (math.isfinite(left + top + right + bottom) and left <= right and top <= bottom):
        raise ValueError(
            f"left {left:g}, top {top:g}, right {right:g}, bottom {bottom:g} is not a valid box"
        )
    return left, top, right, bottom


def require_file_within_limit(path: Path, size: int) -> None:
    """Raise a `UserError` if `size`, in bytes, exceeds `MAX_BYTES`."""
    if size > MAX_BYTES:
        raise UserError(f"{path}: over the limit of {MAX_BYTES >> 20} MiB. Split the video.")


def wrap_track_errors(location: object, expected: str) -> AbstractContextManager[None]:
    """Return a context manager that converts parse errors at `location` to `UserError`.

    The message states the `expected` format.

    The readers detect a missing attribute, column or archive member by its `KeyError`.
    """

    def format_message(error: Exception) -> str:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        return f"{location}: {cause}. Expected {expected}."

    return wrap_errors(_PARSE_ERRORS, format_message)
