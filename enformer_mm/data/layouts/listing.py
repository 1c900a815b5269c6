"""The state that layout readers share."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from enformer_mm.data.annotations.mask_file import MaskFile, ValueNames
from enformer_mm.data.annotations.value_names import read_value_names
from enformer_mm.data.naming import parse_split_name, select_group_directory
from enformer_mm.data.source import DataSource
from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files.directories import IMAGE_SUFFIXES, list_subdirectories, walk_directories

SEGMENTATION, CLASSIFICATION = "segmentation", "classification"


@dataclass
class Listing:
    """A reader's input and diagnostics: the options, the files below DATA, errors and warnings."""

    source: DataSource
    task: str | None
    """The required task, `SEGMENTATION` or `CLASSIFICATION`, or None for either."""
    errors: ErrorCollector
    root: Path
    """The directory to read."""
    document: Path | None = None
    """The one annotation file or table to read, if DATA names it."""
    warnings: list[str] = field(default_factory=list)
    handled_files: set[Path] = field(default_factory=set)
    """Files that are in no sample, and need no warning."""
    parse_errors: list[str] = field(default_factory=list)
    """From damaged annotation files. If no layout matches, they are the cause to report."""
    _value_names: dict[str, ValueNames] = field(default_factory=dict)

    @cached_property
    def tree(self) -> dict[Path, list[str]]:
        """A dict from directory to file names for the tree at `root`, excluding `--negatives`."""
        negatives = self._negatives_directory
        return dict(walk_directories(self.root, frozenset([negatives] if negatives else [])))

    def iter_files(self, suffixes: Collection[str], subtree: Path | None = None) -> Iterator[Path]:
        """Yield the files with one of the lower-case `suffixes` below `subtree` or `root`."""
        suffix_tuple = tuple(suffixes)
        for directory in self._iter_subtree(subtree) if subtree else self.tree:
            yield from (
                directory / name
                for name in self.tree[directory]
                if name.lower().endswith(suffix_tuple)
            )

    def has_images(self, directory: Path) -> bool:
        """Return whether `directory` or any directory below it contains an image."""
        return any(self.iter_files(IMAGE_SUFFIXES, directory))

    def list_subdirectories(self, directory: Path) -> list[Path]:
        """Return the subdirectories of `directory`, excluding `--negatives`."""
        children = list_subdirectories(directory)
        return (
            [path for path in children if path.resolve() != self._negatives_directory]
            if self._negatives_directory
            else children
        )

    def get_set_name(self, directory: Path) -> str:
        """Return the set name of `directory`, resolving `.` and symlinks if it is the root."""
        is_root = directory in (self.root, self.source.root)
        return directory.resolve().name if is_root else directory.name

    def get_mask_file(self, path: Path) -> MaskFile:
        """Return a `MaskFile` for `path`, caching the pixel value names per directory."""
        directory = os.fspath(path).rpartition(os.sep)[0]
        if directory not in self._value_names:
            self._value_names[directory] = read_value_names(path.absolute().parent)
        return MaskFile(path, self._value_names[directory])

    @cached_property
    def _negatives_directory(self) -> Path | None:
        return Path(self.source.negatives).expanduser().resolve() if self.source.negatives else None

    def _iter_subtree(self, directory: Path) -> Iterator[Path]:
        if directory in self.tree:
            yield directory
            for child in self._children.get(directory, ()):
                yield from self._iter_subtree(child)

    @cached_property
    def _children(self) -> dict[Path, list[Path]]:
        children: dict[Path, list[Path]] = {}
        for directory in list(self.tree)[1:]:
            children.setdefault(directory.parent, []).append(directory)
        return children


def find_split_directories(directory: Path) -> dict[str, Path]:
    """Return a dict from split name to the matching subdirectory of `directory`."""
    directories: dict[str, Path] = {}
    for child in list_subdirectories(directory):
        if (split := parse_split_name(child.name)) and directories.setdefault(
            split, child
        ) != child:
            raise UserError(
                f"{directory} has both {directories[split].name} and {child.name}. Keep one."
            )
    return {split: directories[split] for split in ("train", "val", "test") if split in directories}


def get_directory_group(name: str) -> str | None:
    """Return the patient or video ID from the directories in the sample `name`, or None."""
    return select_group_directory(name.split("/")[:-1])
