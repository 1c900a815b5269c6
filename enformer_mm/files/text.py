"""Readers of user-supplied text files: lists, tables and JSON. `decode_text` decodes them all."""

import csv
import io
import json
import logging
import stat
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from enformer_mm.errors import BUG_TYPES, ExceptionTypes, UserError, wrap_errors
from enformer_mm.files.special_files import reject_lfs_pointer, require_regular_file

type DecodingFallback = Literal["guess", "error", "escape"]

MAX_BYTES = 2**30
_MAX_HEADER_LINE = 20
_PARSE_ERRORS = (
    *(ArithmeticError, AttributeError, LookupError, RecursionError),
    *(SyntaxError, TypeError, ValueError, csv.Error),
)

_log = logging.getLogger(__name__)


def read_bytes(path: Path) -> bytes:
    """Return the contents of `path`, which must be a regular file of at most `MAX_BYTES`."""
    with wrap_errors(OSError, lambda error: f"{path}: cannot be read ({error.strerror})."):
        file_stat = path.stat()  # One stat and one read: this runs once per annotation file.
        if not stat.S_ISREG(file_stat.st_mode):
            require_regular_file(path)
        if file_stat.st_size > MAX_BYTES:
            raise UserError(f"{path}: larger than the limit of 1 GiB. Split it.")
        contents = path.read_bytes()
    reject_lfs_pointer(path, contents)
    return contents


def read_text(path: Path, fallback: DecodingFallback = "guess") -> str:
    """Return the contents of `path`, decoded by `decode_text` with `fallback`."""
    return decode_text(read_bytes(path), path, fallback)


def decode_text(contents: bytes, path: Path, fallback: DecodingFallback = "guess") -> str:
    """Decode `contents` as UTF-8, UTF-16 or UTF-32, and remove any byte order mark.

    Args:
        contents: The bytes of a file or of an archive member.
        path: The file path to include in warnings and error messages.
        fallback: The error-handling mode if `contents` is not valid UTF-8, UTF-16 or UTF-32.
            "guess" decodes it as Windows-1252 or MacRoman and logs a warning, since any other
            legacy encoding then yields incorrect characters. "error" raises a `UserError`. "escape"
            preserves the invalid bytes as surrogates, as `os.fsdecode` does in file names.
    """
    with suppress(UnicodeDecodeError):
        error_handler = "surrogateescape" if fallback == "escape" else "strict"
        return contents.decode(json.detect_encoding(contents), error_handler).lstrip("\ufeff")
    if fallback != "guess":
        raise UserError(
            f"{path}: is not UTF-8, and does not state its encoding. Save it as UTF-8; for "
            "GBK, which older tools wrote on Chinese Windows: iconv -f GBK -t UTF-8"
        )
    from ftfy import guess_bytes

    with wrap_parse_errors(path, "text"):
        text, encoding = guess_bytes(contents)
    if not encoding.startswith("utf"):
        _warn_of_guessed_encoding(path, encoding.removeprefix("sloppy-"))
    return text.lstrip("\ufeff")


@lru_cache  # Layout detection reads some files several times.
def _warn_of_guessed_encoding(path: Path, encoding: str) -> None:
    _log.warning(
        f"{path}: not UTF-8, so it is decoded as {encoding}. If it has another encoding, its "
        "non-ASCII class names and paths are wrong: save it as UTF-8."
    )


def read_lines(path: Path) -> list[str]:
    """Return the stripped lines of the file at `path`, without blank lines and `#` comments."""
    lines = (line.strip() for line in read_text(path).splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Return the parsed JSON at `path`. The encoding is never guessed: JSON requires Unicode."""
    with wrap_parse_errors(path, "JSON"):
        return json.loads(read_text(path, "error"), object_hook=object_hook)


def read_rows(
    path: Path, is_header: Callable[[list[str]], bool]
) -> Iterator[tuple[int, list[str]]]:
    """Yield `(line_number, cells)` for each non-empty row of the CSV file at `path`.

    The first row that satisfies `is_header` determines the delimiter, and earlier rows are skipped.
    Nothing is yielded if there is no header. Cells are stripped.
    """
    text = read_text(path)
    with wrap_parse_errors(path, "CSV", bug_types=BUG_TYPES):
        headers = [
            (line_number, delimiter)
            for delimiter in ",;\t|"
            for line_number, cells in _parse_rows(text[: 2**16], delimiter)
            if line_number <= _MAX_HEADER_LINE and is_header(cells)
        ]
        if headers:
            header_line, delimiter = min(headers, key=lambda header: header[0])
            yield from (row for row in _parse_rows(text, delimiter) if row[0] >= header_line)


def _parse_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip().strip("\u200b") for cell in row]):
            yield reader.line_num, cells


def normalize_unicode(text: str) -> str:
    """Return `text` in NFC form, since macOS stores accents decomposed and other systems do not."""
    return unicodedata.normalize("NFC", text)


def wrap_parse_errors(
    path: Path, format_name: str, *, bug_types: ExceptionTypes = ()
) -> AbstractContextManager[None]:
    """Return a context manager that converts parse errors to a `UserError` that names `path`.

    Pass `bug_types=BUG_TYPES` unless the block validates a parsed document by indexing it.
    """

    def format_message(error: Exception) -> str:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        return f"{path}: not valid {format_name} ({cause[:200]}). Save it again."

    return wrap_errors(_PARSE_ERRORS, format_message, bug_types=bug_types)
