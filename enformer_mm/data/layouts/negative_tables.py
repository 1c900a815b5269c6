"""Rows of a table among `--negatives` that mark a lesion by a class, a count, a box or a mask."""

import re
from collections.abc import Callable, Iterator
from itertools import dropwhile
from pathlib import Path

from enformer_mm.data.group_headings import normalize_heading
from enformer_mm.files.text import read_rows
from enformer_mm.files.workbooks import is_workbook, read_sheets

_IMAGE_HEADING = re.compile(r"(image|img|file|frame)(path|file|name|id|filename)?|path|name|id")
_MASK_HEADING = re.compile(r"mask(path|file|name)?|annotation")
_CLASS_HEADING = re.compile(r"label|class(name)?|finding(class)?|diagnosis|category|target")
_REGION_HEADING = re.compile(
    r"x(max|2|br)|bbox(width|w)?|box(es)?|segmentation|polygon|points|rle|encodedpixels"
)
_PRESENCE_HEADING = re.compile(r"(has|num|n)?(polyp|lesion)s?(present|count)?")
_FALSE_VALUE = re.compile(r"[\[\](){},\s0.]*|-1?|no?|none|null|nan|n/?a|false|absent|negative")


def iter_positive_rows(
    path: Path, is_lesion_name: Callable[[str], bool]
) -> Iterator[tuple[str, str]]:
    """Yield (image name, mask name) per lesion or mask cell in the table at `path`.

    The mask name is "" unless the cell is in a mask column. `is_lesion_name` is the predicate for
    class cells.
    """
    if is_workbook(path):
        for _, rows in read_sheets(path):
            table_rows = dropwhile(lambda row: not _is_header(row[1]), rows)
            yield from _iter_positive_sheet_rows(table_rows, is_lesion_name)
    else:
        yield from _iter_positive_sheet_rows(read_rows(path, _is_header), is_lesion_name)


def _iter_positive_sheet_rows(
    rows: Iterator[tuple[int, list[str]]], is_lesion_name: Callable[[str], bool]
) -> Iterator[tuple[str, str]]:
    _, header = next(rows, (0, list[str]()))
    image_column, headings = _find_image_column(header), list(map(normalize_heading, header))
    for _, cells in rows:
        if image_column is None or image_column >= len(cells):
            continue
        for heading, cell in zip(headings, cells, strict=False):
            if _FALSE_VALUE.fullmatch(cell.casefold()):
                continue
            if _MASK_HEADING.fullmatch(heading):
                yield cells[image_column], cell
            elif (
                _REGION_HEADING.fullmatch(heading)
                or _PRESENCE_HEADING.fullmatch(heading)
                or (_CLASS_HEADING.fullmatch(heading) and is_lesion_name(cell))
            ):
                yield cells[image_column], ""


def _is_header(cells: list[str]) -> bool:
    return _find_image_column(cells) is not None


def _find_image_column(header: list[str]) -> int | None:
    """Return the index of the image column in `header`, or None.

    The headings `id`, `name` and `path` have the lowest precedence.
    """
    matches = (_IMAGE_HEADING.fullmatch(normalize_heading(cell)) for cell in header)
    ranks = [
        (match[1] is None, match[0].endswith("id"), index)
        for index, match in enumerate(matches)
        if match
    ]
    return min(ranks)[-1] if ranks and len(header) > 1 else None
