"""The output directory of `crossval`."""

import json
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any, get_args, get_type_hints

from enformer_mm.checkpoints.runs import RunDirectory
from enformer_mm.data.source import DataSource
from enformer_mm.errors import UserError, wrap_errors
from enformer_mm.validation import require_integer


@dataclass(frozen=True)
class StudyDirectory:
    """The paths in the directory of one cross-validation study."""

    path: Path

    @property
    def folds(self) -> Path:
        """The path of the table that assigns samples to folds."""
        return self.path / "folds.csv"

    @property
    def data(self) -> Path:
        """The path of the JSON file that stores the data root and the dataset options."""
        return self.path / "data.json"

    @property
    def pooled(self) -> Path:
        """The directory of the results pooled over all folds."""
        return self.path / "pooled"

    def get_run(self, fold_number: int) -> RunDirectory:
        """Return the run directory of the 1-based `fold_number`."""
        return RunDirectory(self.path / f"fold{fold_number}")

    def get_manifest_path(self, fold_number: int) -> Path:
        """Return the path of the data manifest for the 1-based `fold_number`."""
        return self.path / f"fold{fold_number}.csv"

    @property
    def runs(self) -> list[RunDirectory]:
        """The run directory of each fold, including directories that do not exist."""
        fold_numbers = takewhile(
            lambda fold_number: (
                self.get_manifest_path(fold_number).is_file()
                or self.get_run(fold_number).path.is_dir()
            ),
            count(1),
        )
        return [self.get_run(fold_number) for fold_number in fold_numbers]

    def read_data_options(self) -> dict[str, Any]:
        """Return the validated dataset options in data.json, keyed by option name.

        Validation is required because users edit data.json to update the data paths.
        """
        with wrap_errors(
            ValueError,
            lambda error: (
                f"{self.data}: is not valid JSON ({error}). Correct it; write each backslash in a "
                "path as \\\\ or /."
            ),
        ):
            options = json.loads(self.data.read_bytes())
        if not (isinstance(options, dict) and options.get("data_root")):
            raise UserError(f'{self.data}: must be a JSON object, such as {{"data_root": "DATA"}}.')
        types = get_type_hints(DataSource)
        for name, value in options.items():
            if name not in types:
                raise UserError(f"{self.data}: unknown key {name!r}. Use {', '.join(types)}.")
            if not isinstance(value, types[name]):
                expected = (get_args(types[name]) or [types[name]])[0].__name__
                raise UserError(f"{self.data}: {name}={value!r} must be of type {expected}.")
        require_integer(f"{self.data}: split_seed", options.get("split_seed", 0), 0)
        return options
