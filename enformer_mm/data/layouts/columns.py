"""Parsing of image tables, whose columns are recognised by their common headings."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from enformer_mm.data.annotations.identifiers import Identifiers
from enformer_mm.data.group_headings import get_group_level, normalize_heading
from enformer_mm.data.naming import parse_split_name
from enformer_mm.errors import UserError
from enformer_mm.files.text import normalize_unicode, read_rows
from enformer_mm.files.workbooks import WORKBOOK_SUFFIXES, is_workbook, read_sheets

TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
type Row = dict[str, str]
"""The recognised cells by column name, and the row's `file` and `line`."""

_HEADING_ALIASES = {
    "image": (
        "image imagepath imagefile imagename filepath filename file path img imageid "
        "imagefilename imgpath imgname framepath framefile "
        "bild bilddatei datei dateiname imagen archivo fichier immagine 文件名 "
        "videofile pngimagepath id"  # The first two are HyperKvasir's and CVC-ClinicDB's.
    ),
    "mask": "mask maskpath maskfile maskname annotation",
    "label": "label class classname findingclass finding diagnosis category target",
    "split": "split subset part partition",
    "set": "set centre center",
    "name": "name",
    "classes": "classes",
}
_COLUMNS = {column: aliases.split() for column, aliases in _HEADING_ALIASES.items()}
_FORMULA_ESCAPE = re.compile(r"^'(?=[=+\-@])")
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
"""The escape with which this package's CSV files encode a non-UTF-8 byte of a file name."""
_GROUP_PREFIX, _OTHER_PREFIX = "group:", "other:"
"""The prefixes of a `Row`'s keys for identifier columns and for unrecognised ones."""
_MAX_TITLE_ROWS = 20


def find_columns(path: Path, required_column: str) -> set[str]:
    """Return the recognised column names of each header in `path` with `required_column`."""
    columns: set[str] = set()
    with suppress(UserError):
        for _, header, _ in _iter_sheets(path, required_column):
            columns.update(_get_column_names(header))
    return columns


def read_columns(path: Path, required_column: str = "image") -> Iterator[Row]:
    """Yield a `Row` per data row of the table at `path`.

    Workbook sheets without `required_column` are skipped. Raise `UserError` if no header contains
    `required_column`.
    """
    has_header = False
    for sheet, header, rows in _iter_sheets(path, required_column):
        has_header = True
        defaults = {"split": sheet} if parse_split_name(sheet) else {}
        yield from (defaults | row for row in _parse_rows(path, header, rows))
    if not has_header:
        raise UserError(
            f"{path}: has no column named {required_column}. Its first row must name the columns."
        )


def get_identifiers(row: Row) -> Identifiers:
    """Return the (heading, value) pairs of the identifier columns of `row`.

    The order is patient, exam, video. Empty values are included.
    """
    return _select_cells(row, _GROUP_PREFIX)


def get_unrecognised_cells(row: Row) -> dict[str, str]:
    """Return the unrecognised cells of `row` as a dict keyed by heading.

    The dict is empty if the table has both an image column and an identifier column.
    """
    return dict(_select_cells(row, _OTHER_PREFIX))


def _select_cells(row: Row, prefix: str) -> tuple[tuple[str, str], ...]:
    return tuple((key[len(prefix) :], row[key]) for key in row if key.startswith(prefix))


def _parse_rows(
    path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]]
) -> Iterator[Row]:
    file, column_indices, headings = (
        str(path),
        _find_column_indices(header),
        list(map(normalize_heading, header)),
    )
    if duplicates := [
        header[index] for index in column_indices.values() if headings.count(headings[index]) > 1
    ]:
        raise UserError(f"{path}: has two columns named {duplicates[0]}. Keep one.")
    if "image" not in headings:
        column_indices.pop("name", None)  # In a third-party table, it may be a patient's name.
    if not {"image", "group"} <= _get_column_names(header):
        used_indices = set(column_indices.values())
        column_indices |= {
            _OTHER_PREFIX + text: index
            for index, text in enumerate(header)
            if text and index not in used_indices
        }
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise UserError(f"{path}, line {line}: has more cells than the header. Save it again.")
        if cells != header and not (cells[0].startswith("#") and not any(cells[1:])):
            cells += [""] * (len(header) - len(cells))
            row = {column: _decode_cell(cells[index]) for column, index in column_indices.items()}
            text_columns = row.keys() - {"image", "mask", "name"}
            texts = {
                column: normalize_unicode(row[column]).replace("\xa0", " ")
                for column in text_columns
            }
            yield row | texts | {"file": file, "line": str(line)}


def _decode_cell(cell: str) -> str:
    if "\\u" in cell:
        cell = _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), cell)
    return _FORMULA_ESCAPE.sub("", cell)


def _iter_sheets(
    path: Path, required_column: str
) -> Iterator[tuple[str, list[str], Iterator[tuple[int, list[str]]]]]:
    """Yield (name, header, data rows) for each sheet in `path` that has `required_column`."""

    def is_header(cells: list[str]) -> bool:
        return required_column in _get_column_names(cells)

    if not is_workbook(path):
        lines = read_rows(path, is_header)
        if header_row := next(lines, None):
            yield "", header_row[1], lines
        return
    for name, rows in read_sheets(path):
        candidates = enumerate(rows[:_MAX_TITLE_ROWS])
        if (
            header_index := next((index for index, row in candidates if is_header(row[1])), None)
        ) is not None:
            yield name, rows[header_index][1], iter(rows[header_index + 1 :])


def _get_column_names(header: list[str]) -> set[str]:
    """Return the recognised column names in `header`, with 'group' for any identifier column."""
    return {column.partition(":")[0] for column in _find_column_indices(header)}


def _find_column_indices(header: list[str]) -> dict[str, int]:
    """Return a dict from column name to index in `header`, with identifier columns last."""
    headings = list(map(normalize_heading, header))
    column_indices = {
        column: matches[0]
        for column, aliases in _COLUMNS.items()
        if (matches := [headings.index(name) for name in aliases if name in headings])
    }
    levels = sorted(
        (level, index)
        for index, heading in enumerate(header)
        if (level := get_group_level(heading)) and index not in column_indices.values()
    )
    return column_indices | {_GROUP_PREFIX + header[index]: index for _, index in levels}
