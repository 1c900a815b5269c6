"""Readers of tabular box tracks: this package's `<name>.boxes.csv`, and MOT."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from enformer_mm.data.tracks.boxes import (
    TrackedBox,
    Tracks,
    parse_frame_number,
    validate_edges,
    wrap_track_errors,
)
from enformer_mm.errors import UserError
from enformer_mm.files.text import decode_text, read_rows

_EDGE_COLUMNS = ("left", "top", "right", "bottom")
_CSV_FORMAT = "the columns frame (from 0), id, left, top, right and bottom, in pixels"
_MOT_FORMAT = "MOT lines: frame (from 1), id, left, top, width, height"
_GROUPED_INTEGER = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_DECIMAL = re.compile(r".*([.,])\d*(e[+-]?\d+)?", re.IGNORECASE)
_MAX_COORDINATE_DIGITS = 4


def read_boxes_csv(path: Path) -> Tracks:
    """Return the `Tracks` parsed from the `<name>.boxes.csv` file at `path`."""
    rows = read_rows(
        path, lambda cells: {"frame", "id", *_EDGE_COLUMNS} <= set(map(str.lower, cells))
    )
    if not (header := [name.lower() for name in next(rows, (0, []))[1]]):
        raise UserError(f"{path}: lacks its header. Expected {_CSV_FORMAT}.")
    tracks, records = Tracks(path), []
    for line_number, cells in rows:
        if any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {line_number}: has more cells than the header. Write numbers with "
                "no thousands separator, and give every column a heading."
            )
        records.append((line_number, dict(zip(header, cells, strict=False))))
    normalize_number = _build_number_normalizer(
        row.get(column, "") for _, row in records for column in _EDGE_COLUMNS
    )
    for line_number, row in records:
        if any(row.get(name) for name in ("id", *_EDGE_COLUMNS)):
            with wrap_track_errors(f"{path}, line {line_number}", _CSV_FORMAT):
                box = validate_edges(
                    *(float(normalize_number(row[column])) for column in _EDGE_COLUMNS)
                )
                frame = parse_frame_number(normalize_number(row["frame"]))
                label = row.get("class") or None
                tracks.boxes.append(TrackedBox(frame, _parse_track_id(row["id"]), box, label))
        else:  # A frame may be listed as empty.
            with suppress(ValueError):
                tracks.empty_frames.add(parse_frame_number(normalize_number(row.get("frame", ""))))
    return tracks


def read_mot(path: Path, contents: bytes, labels: Sequence[str] = ()) -> Tracks:
    """Return the `Tracks` parsed from `contents`, the bytes of the MOT file at `path`.

    `labels` are the names of classes 1, 2 and so on, as in CVAT's labels.txt.
    """
    tracks = Tracks(path)
    lines = decode_text(contents, path, "error").splitlines()
    rows = [_split_mot_line(text) for text in lines]
    normalize_number = _build_number_normalizer(cell for cells in rows for cell in cells[2:6])
    for line_number, cells in enumerate(rows, start=1):
        if any(cells) and not (
            line_number == 1 and cells[0].lower().lstrip("#<").startswith("frame")
        ):
            with wrap_track_errors(f"{path}, line {line_number}", _MOT_FORMAT):
                left, top, width, height, *extras = (
                    float(normalize_number(cell)) for cell in cells[2:] if cell
                )
                # Four extra columns are the confidence, x, y and z, with no class.
                class_id = int(extras[1]) if len(extras) > 1 and len(extras) != 4 else 0
                if labels and class_id > len(labels):
                    raise ValueError(f"class {class_id} is not in labels.txt")
                label = None if class_id < 1 else labels[class_id - 1] if labels else str(class_id)
                box = validate_edges(left, top, left + width, top + height)
                frame = parse_frame_number(normalize_number(cells[0]), first=1)
                is_ignored = extras[:1] == [0]
                tracks.boxes.append(
                    TrackedBox(frame, _parse_track_id(cells[1]), box, label, is_ignored)
                )
    return tracks


def _split_mot_line(text: str) -> list[str]:
    """Return the cells of the MOT line `text`.

    If semicolons or whitespace delimit the cells, a comma is part of a number.
    """
    cells = re.split(r"\s*;\s*|\s+", text.strip())
    if len(cells) >= 6 and not any(cell.strip(",") != cell for cell in cells):
        return cells
    return re.split(r"\s*[,;]\s*|\s+", text.strip())


def _build_number_normalizer(coordinates: Iterable[str]) -> Callable[[str], str]:
    """Return a function that converts a locale-formatted number string to `float` syntax.

    "1,062" and "1.062" are ambiguous. A separator is decimal if any of `coordinates` uses it
    unambiguously as a decimal separator; otherwise it is a thousands separator.
    """
    decimal_separators = {
        match[1]
        for cell in coordinates
        if (match := _DECIMAL.fullmatch(cell))
        and not (_GROUPED_INTEGER.fullmatch(cell) and len(cell) == _MAX_COORDINATE_DIGITS + 1)
    }

    def normalize_number(text: str) -> str:
        """Return `text` with no thousands separator, and with a decimal point."""
        if (match := _GROUPED_INTEGER.match(text)) and match[1] not in decimal_separators:
            fraction = text[match.end() :]
            if not fraction[:1].isdigit():
                text = match[0].replace(match[1], "") + fraction
        return re.sub(r"(?<=\d)[\s'\u2019](?=\d{3})", "", text).replace(",", ".")

    return normalize_number


def _parse_track_id(text: str) -> str:
    if (name := re.sub(r"\.0+$", "", text)) in ("", "-1"):
        raise ValueError("the box has no id, which identifies its polyp")
    return name
