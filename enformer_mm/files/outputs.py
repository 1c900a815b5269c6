"""Output directories, in which a job replaces only its unmodified results for the same input."""

import hashlib
import logging
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from enformer_mm.errors import UserError
from enformer_mm.files.atomic import require_writable, wrap_write_errors

_STATE_DIRECTORY = ".enformer-outputs"
_STAGING_PREFIX = "stage-"
_SAMPLED_BYTES = 2**26
_log = logging.getLogger(__name__)


class OutputDirectory:
    """A directory of results, and a context manager that acquires its write lock.

    A hidden file records a hash of each output's name, contents and source. A source is any
    built-in value that identifies the input from which an output was generated.
    """

    def __init__(self, directory: str | PathLike[str], *inputs: str | PathLike[str] | None) -> None:
        self.directory = Path(directory).expanduser()
        require_outside(self.directory, *inputs)
        self.state_directory = self.directory / _STATE_DIRECTORY
        """Hidden files that describe the results. Write there only while holding the lock."""
        self._record_path = self.state_directory / "written"
        self._lock = FileLock(self.state_directory / "lock")
        self._read_records()

    def __enter__(self) -> OutputDirectory:
        require_writable(self.directory)
        with wrap_write_errors(self.directory):
            try:
                self._lock.acquire(timeout=0)
            except Timeout:
                _log.warning(f"Waiting for another job that is writing to {self.directory}.")
                self._lock.acquire()
        for stale_directory in self._record_path.parent.glob(
            f"{_STAGING_PREFIX}*"
        ):  # From a killed job.
            shutil.rmtree(stale_directory, ignore_errors=True)
        self._read_records()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._lock.release()

    def find_conflicts(self, source: object, names: Iterable[str]) -> list[Path]:
        """Return the paths at or below `names` that are not unmodified outputs of `source`."""
        return [
            path
            for name in names
            for path in _list_files_recursively(self.directory / name, include_hidden=False)
            if path.is_symlink()
            or self._hash_output(path.relative_to(self.directory), path, source)
            not in self._records
        ]

    def require_replaceable(self, source: object, names: Iterable[str]) -> None:
        """Raise a `UserError` if `find_conflicts(source, names)` is not empty."""
        if conflicts := self.find_conflicts(source, names):
            remainder = f" (and {len(conflicts) - 1} more)" if len(conflicts) > 1 else ""
            raise UserError(
                f"{conflicts[0]}{remainder} would be replaced, but it is one of your own files, "
                "was edited, or is the result of another input. Move it, or change the output path."
            )

    @contextmanager
    def stage_files(self, source: object, *names: str) -> Iterator[Path]:
        """Yield a staging directory; on success, move its files to `self.directory`.

        `names` are the expected files or directories, so that a conflict is reported before the
        `with` block runs.
        """
        self.require_replaceable(source, names)
        with (
            wrap_write_errors(self.directory),
            tempfile.TemporaryDirectory(
                prefix=_STAGING_PREFIX, dir=self._record_path.parent
            ) as temporary_directory,
        ):
            staging_directory = Path(temporary_directory)
            yield staging_directory
            staged_names = [
                path.relative_to(staging_directory)
                for path in _list_files_recursively(staging_directory, include_hidden=True)
            ]
            self.require_replaceable(source, map(str, staged_names))
            # Recorded before the move, so that a killed job leaves no unrecorded file.
            self._append_records(
                [self._hash_output(name, staging_directory / name, source) for name in staged_names]
            )
            for name in staged_names:
                (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
                (staging_directory / name).replace(self.directory / name)

    def record_request(self, request: object) -> None:
        """Record the hash of `request`, for `has_request`."""
        self._append_records([hash_value(request)])

    def has_request(self, request: object) -> bool:
        """Return whether `record_request` was called with `request` for this directory."""
        return hash_value(request) in self._records

    def _read_records(self) -> None:
        self._records = (
            set(self._record_path.read_text().split()) if self._record_path.is_file() else set()
        )

    def _append_records(self, records: list[str]) -> None:
        with self._record_path.open("a") as file:
            file.writelines(f"\n{record}" for record in records if record not in self._records)
        self._records.update(records)

    @staticmethod
    def _hash_output(name: Path, path: Path, source: object) -> str:
        """Return a hash of the output `name`, the contents of `path` and `source`."""
        return hash_value([name.as_posix(), hash_file(path), source])


def require_outside(output_path: Path, *inputs: str | PathLike[str] | None) -> None:
    """Raise a `UserError` if `output_path` is inside one of `inputs`, which must not change."""
    for directory in (Path(path).expanduser() for path in inputs if path):
        if directory.is_dir() and output_path.resolve().is_relative_to(directory.resolve()):
            raise UserError(
                f"{output_path} is inside the input {directory}. "
                "Choose an output directory elsewhere."
            )


def iter_numbered_paths(base_path: Path) -> Iterator[Path]:
    """Yield `base_path`, then `base_path` with the suffixes -2, -3 and so on."""
    return (
        base_path.with_name(f"{base_path.name}-{number}") if number > 1 else base_path
        for number in count(1)
    )


def hash_value(value: object) -> str:
    """Return a short, stable hash of `value`, which is stored on disk.

    Pass built-in values only: the repr of any other object contains class and field names.
    """
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:16]


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_input(path: Path) -> str:
    """Return an identifier for the contents of `path`: the size and a hash of the first 64 MiB."""
    with path.open("rb") as file:
        prefix_hash = hashlib.sha256(file.read(_SAMPLED_BYTES)).hexdigest()
    return f"{path.stat().st_size}:{prefix_hash}"


def _list_files_recursively(path: Path, *, include_hidden: bool) -> list[Path]:
    """Return the sorted files below `path`: `[path]` for a file or link, and `[]` if missing."""
    if not path.is_dir():
        return [path] if path.exists() or path.is_symlink() else []
    relative_paths = (file.relative_to(path) for file in path.rglob("*") if not file.is_dir())
    return sorted(
        path / file
        for file in relative_paths
        if include_hidden or "/." not in f"/{file.as_posix()}"
    )
