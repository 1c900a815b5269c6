"""A journal of a video's partial results, from which an interrupted job resumes."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from enformer_mm.files.atomic import write_text
from enformer_mm.files.outputs import hash_value

_JOURNAL_DIRECTORY = ".enformer-unfinished"


class Journal:
    """A hidden directory of append-only files, with a record of their committed sizes.

    An existing journal is resumed only if its stored key matches `key` or, for a journal from
    version 0.4.0, `legacy_key`. `key` must contain only built-in types.
    """

    def __init__(
        self, output_directory: Path, name: str, key: object, legacy_key: object = None
    ) -> None:
        self.directory = output_directory / _JOURNAL_DIRECTORY / hash_value(name)
        self._record_path, self._key_hash = self.directory / "note.json", hash_value(key)
        self._accepted_hashes = {self._key_hash, hash_value(legacy_key or key)}
        self.state: Any = self._restore_last_commit()
        """The last committed state, or None if there is nothing to resume."""
        if self.state is None:
            self.discard_files()

    def get_path(self, name: str) -> Path:
        """Return the path of the file `name`, creating the journal's directory if needed."""
        self.directory.mkdir(parents=True, exist_ok=True)
        return self.directory / name

    @contextmanager
    def open_for_append(self, name: str) -> Iterator[TextIO]:
        """Open the text file `name` for appending."""
        with self.get_path(name).open("a", -1, "utf-8", "backslashreplace", newline="") as file:
            yield file

    def commit_state(self, state: Any) -> None:
        """Record the JSON-serializable `state` and the file sizes. All files must be closed."""
        sizes = {entry.name: entry.stat().st_size for entry in os.scandir(self.get_path("."))}
        sizes.pop(self._record_path.name, None)
        record = {"request": self._key_hash, "sizes": sizes, "state": state}
        write_text(self._record_path, json.dumps(record))
        self.state = state

    def discard_files(self) -> None:
        """Delete the journal and reset `state`."""
        self.state = None
        shutil.rmtree(self.directory, ignore_errors=True)
        with suppress(OSError):
            self.directory.parent.rmdir()

    def _restore_last_commit(self) -> Any:
        """Truncate the files to their committed sizes, and return the committed state.

        Return None if the commit record is missing, invalid or has a different key.
        """
        try:
            record = json.loads(self._record_path.read_bytes())
        except OSError, ValueError:
            return None
        sizes = record["sizes"] if record["request"] in self._accepted_hashes else None
        files = {path.name: path for path in self.directory.iterdir() if path != self._record_path}
        if sizes is None or any(
            name not in files or files[name].stat().st_size < size for name, size in sizes.items()
        ):
            return None
        for name, path in files.items():
            if name in sizes:
                os.truncate(path, sizes[name])
            else:
                path.unlink()
        return record["state"]
