"""The location of the data, and the user's options for reading it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from enformer_mm.errors import UserError


@dataclass(frozen=True)
class DataSource:
    """The options of a dataset. `data_root` is a directory or a manifest."""

    data_root: str
    images: str | None = None
    masks: str | None = None
    negatives: str | None = None
    group_by: str | None = None
    classes: str | None = None
    split_seed: int = 0
    allow_group_overlap: bool = False
    """Accept a patient, exam or video in several splits."""

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> DataSource:
        """Return a `DataSource` built from `options`, a dataset config or job keyword arguments."""
        arguments = {
            f.name: options[f.name] for f in fields(cls) if options.get(f.name) is not None
        }
        for name in arguments.keys() & {"data_root", "images", "masks", "negatives"}:
            arguments[name] = str(arguments[name])
        if isinstance(arguments.get("classes"), list | tuple):  # As --cfg-options splits it.
            arguments["classes"] = ",".join(arguments["classes"])
        values = re.findall(r"\d+", str(options.get("polyp_values") or ""))
        if values and not arguments.get("classes"):
            arguments["classes"] = f"polyp={'+'.join(values)}"
        return cls(**arguments)

    @property
    def root(self) -> Path:
        """`data_root` as a path, with `~` expanded."""
        return Path(self.data_root).expanduser()

    def match_group(self, name: str) -> str | None:
        """Return the group name that the `group_by` regex matches in `name`, or else None."""
        try:
            match = re.search(self.group_by, name) if self.group_by else None
        except re.error as error:
            raise UserError(
                f"--group-by {self.group_by}: not a regular expression ({error})."
            ) from None
        return (match[1] or match[0] if match.re.groups else match[0]) if match else None


OPTION_NAMES = (*(option.name for option in fields(DataSource)), "polyp_values")
