"""A checksum embedded in exported files, since neither safetensors nor ONNX detects corruption."""

import mmap
import re
import zlib
from contextlib import AbstractContextManager
from pathlib import Path

from enformer_mm.errors import BUG_TYPES, ExceptionTypes, UserError, wrap_errors

_PREFIX, _DIGIT_COUNT = "enformer-crc32:", 8
METADATA = {"checksum": _PREFIX + "0" * _DIGIT_COUNT}
"""The placeholder entry to write into a file, which `embed_checksum` then fills in."""
_PATTERN = re.compile(f"{_PREFIX}([0-9a-f]{{{_DIGIT_COUNT}}})".encode())


def embed_checksum(contents: bytes) -> bytes:
    """Return `contents` with the `METADATA` placeholder replaced by the CRC-32 of `contents`."""
    return _PATTERN.sub(f"{_PREFIX}{zlib.crc32(contents):08x}".encode(), contents, count=1)


def verify_checksum(path: Path, *, required: bool = False) -> None:
    """Raise a `UserError` if the file at `path` does not match its embedded checksum.

    A file without a checksum, as written before version 0.4, is accepted unless `required` is True.
    """
    with wrap_model_file_errors(path, bug_types=BUG_TYPES), path.open("rb") as file:
        contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    match = _PATTERN.match(contents, max(contents.find(_PREFIX.encode()), 0))
    if not (_has_valid_checksum(contents, match) if match else not required):
        raise UserError(
            f"{path}: damaged or edited since it was exported (its checksum is wrong). Copy or "
            "export it again."
        )


def wrap_model_file_errors(
    path: Path, *, bug_types: ExceptionTypes = NameError
) -> AbstractContextManager[None]:
    """Return a context manager that converts errors in parsing `path` to `UserError`.

    `bug_types` is forwarded to `wrap_errors`. Pass `BUG_TYPES` unless the block validates parsed
    metadata by indexing it.
    """

    def format_message(error: Exception) -> str:
        return f"{path}: not a model from `enformer export` ({type(error).__name__}: {error})."

    return wrap_errors(Exception, format_message, bug_types=bug_types)


def _has_valid_checksum(contents: mmap.mmap, match: re.Match[bytes]) -> bool:
    """Return whether the checksum in `match` equals the CRC-32 of `contents`.

    The CRC-32 is computed with the checksum's digits set to zero.
    """
    view = memoryview(contents)
    checksum = zlib.crc32(b"0" * _DIGIT_COUNT, zlib.crc32(view[: match.start(1)]))
    return zlib.crc32(view[match.end(1) :], checksum) == int(match[1], 16)
