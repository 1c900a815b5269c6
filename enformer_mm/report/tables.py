"""Tables as text, HTML, Markdown, CSV or LaTeX, with user-supplied strings escaped."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from enformer_mm.files.atomic import replace_atomically

_EN_DASH = "–"
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"},
    **{"*": "{*}", "±": r"$\pm$", "–": "--", "\n": " "},
}


@dataclass(frozen=True)
class Table:
    """A table of formatted strings."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    label_column_count: int = 1
    """The number of leading columns that hold names, and are therefore left-aligned."""
    title: str = ""

    def to_text(self) -> str:
        """Return the table as text with aligned columns."""
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        heading = f"{self.title}\n" if self.title else ""
        return heading + "\n".join(
            "  ".join(
                cell.ljust(width) if index < self.label_column_count else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(line, widths, strict=True))
            ).rstrip()
            for line in lines
        )

    def to_html(self) -> str:
        """Return the table as an HTML `table` element."""

        def format_row(tag: str, cells: Iterable[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(format_row("td", row) for row in self.rows)
        caption = f"<caption>{escape(self.title)}</caption>"
        return f"<table>{caption}{format_row('th', self.header)}{body}</table>"

    def to_markdown(self) -> str:
        """Return the table in Markdown, without its title."""

        def format_row(cells: Iterable[str]) -> str:
            return f"| {' | '.join(cells)} |\n"

        def escape_cell(cell: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", cell).replace("\n", " ")

        separator = [
            "---" if index < self.label_column_count else "--:" for index in range(len(self.header))
        ]
        body = "".join(format_row(map(escape_cell, row)) for row in self.rows)
        return format_row(map(escape_cell, self.header)) + format_row(separator) + body

    def to_latex(self) -> str:
        """Return the table as a LaTeX `tabular`, which requires the booktabs package."""

        def format_row(cells: Sequence[str]) -> str:
            return (
                " & ".join(cell.translate(str.maketrans(_LATEX_ESCAPES)) for cell in cells) + r" \\"
            )

        columns = "l" * self.label_column_count + "r" * (len(self.header) - self.label_column_count)
        lines = [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            format_row(self.header),
            r"\midrule",
        ]
        return "\n".join(
            [*lines, *map(format_row, self.rows), r"\bottomrule", r"\end{tabular}", ""]
        )


def format_score(value: float | None, key: str = "") -> str:
    """Format `value` with 3 decimals, or 1 if `key` is HD95. Return an en dash for None."""
    if value is None:
        return _EN_DASH
    return f"{value:.1f}" if key == "HD95" else f"{value:.3f}"


def format_interval(interval: Sequence[float] | None, key: str = "") -> str:
    """Format `interval` as 'low–high', or return an empty string if it is None."""
    return _EN_DASH.join(format_score(bound, key) for bound in interval) if interval else ""


def escape_csv_cell(value: Any) -> Any:
    """Return `value`, prefixed with an apostrophe if a spreadsheet would parse it as a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write `header` and `rows` to `path` atomically, with formulas escaped."""
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(escape_csv_cell, header))
        writer.writerows(map(escape_csv_cell, row) for row in rows)
