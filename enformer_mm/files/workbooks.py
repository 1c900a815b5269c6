"""Reading Excel and OpenDocument workbooks as rows of text."""

from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

from enformer_mm.errors import wrap_errors
from enformer_mm.files.text import read_bytes

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def is_workbook(path: Path) -> bool:
    """Return whether `path` has a workbook's suffix."""
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def read_sheets(path: Path) -> Iterator[tuple[str, list[tuple[int, list[str]]]]]:
    """Yield `(name, rows)` per sheet of `path`: non-empty rows as (row number, stripped cells).

    In .xlsx and .xls, a range that is merged vertically has its value in each of its rows.
    """
    from python_calamine import CalamineError, CalamineWorkbook

    has_merged_ranges = path.suffix.lower() not in (".xlsb", ".ods")  # Calamine raises for those.
    with (
        wrap_errors(
            CalamineError,
            lambda error: (
                f"{path}: cannot be read as a workbook ({error}). Save it as CSV, or as "
                ".xlsx without a password. If it is unrelated to the images, move it elsewhere."
            ),
        ),
        CalamineWorkbook.from_filelike(BytesIO(read_bytes(path))) as workbook,
    ):
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name)
            rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
            merged_ranges = sheet.merged_cell_ranges if has_merged_ranges else None
            for (top, left), (bottom, _) in merged_ranges or ():
                for row in rows[top + 1 : bottom + 1]:
                    row[left : left + 1] = rows[top][left : left + 1]
            yield name, [(number, row) for number, row in enumerate(rows, 1) if any(row)]


def _format_cell(value: object) -> str:
    """Format the cell `value` as stripped text. Workbooks store the integer 12 as 12.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
