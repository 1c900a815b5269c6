"""Atomic file writes, and conversion of write failures to `UserError`."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from enformer_mm.errors import wrap_errors


def wrap_write_errors(path: Path) -> AbstractContextManager[None]:
    """Return a context manager that converts `OSError` to a `UserError` that names `path`."""
    return wrap_errors(
        OSError,
        lambda error: (
            f"Cannot write {path}: {error.strerror or error}. "
            "Free some space, or choose another directory. Earlier files are intact."
        ),
    )


@contextmanager
def replace_atomically(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once the block has succeeded.

    If `durable` is True, the data is synced to disk before the rename, so that it persists after a
    power failure.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with wrap_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
            if durable:
                with temporary_path.open("rb+") as file:
                    os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically as UTF-8, escaping any surrogates."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode(errors="backslashreplace"))


def require_writable(directory: Path) -> None:
    """Create `directory`, and raise a `UserError` if a test write to it fails."""
    probe_path = directory / f".writable-{os.getpid()}"
    try:
        with wrap_errors(
            OSError,
            lambda error: (
                f"Cannot write to {directory}: {error.strerror}. Choose another output directory."
            ),
        ):
            directory.mkdir(parents=True, exist_ok=True)
            probe_path.write_bytes(b"?")
    finally:
        with suppress(OSError):
            probe_path.unlink()
