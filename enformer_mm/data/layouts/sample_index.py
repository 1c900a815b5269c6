"""Lookup of the samples that a line of a split list or a row of a table refers to."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

from enformer_mm.data.layouts.columns import Row
from enformer_mm.data.samples import Sample
from enformer_mm.files.directories import IMAGE_SUFFIXES
from enformer_mm.files.text import normalize_unicode

_LEADING_IMAGE_PATH = re.compile(
    rf"(.+?)({'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?:[\s,;].*)?", re.IGNORECASE
)
type _SamplesByKey = dict[str, list[Sample]]


class SampleIndex:
    """An index of `samples` by stem, name, path and group.

    `patients` contains (group name, sample) pairs for groups not derived from directory names.
    """

    def __init__(
        self, samples: list[Sample], patients: Iterable[tuple[str | None, Sample]] = ()
    ) -> None:
        self._by_stem = _build_index((sample.name.rpartition("/")[2], sample) for sample in samples)
        self._by_name = _build_index(((sample.name, sample) for sample in samples), key=str)
        self._by_directory = _build_index((sample.group, sample) for sample in samples)
        self._by_patient = _build_index(patients)
        self._samples = samples

    def find_by_row(self, row: Row) -> list[Sample]:
        """Return the samples that match `row["image"]`.

        The value may be a group name, and is always treated as a group name if `row` has a
        `patient` key.
        """
        key = _normalize_key(row["image"])
        if "patient" in row:
            return self._by_patient.get(key) or self._by_directory.get(key, [])
        path = _normalize_path(f"{row['file']}/../{row['image']}")
        if "optional" in row and os.path.isfile(path):  # noqa: PTH113 - Path's raises if it is long
            return self._by_path.get(path, [])  # Only by path: the table may describe other data.
        matches = (
            self._by_directory.get(key)
            or self.find_by_name(row["image"])
            or self._by_patient.get(key)
        )
        return matches or self._by_path.get(path, [])

    @cached_property
    def _by_path(self) -> dict[str, list[Sample]]:
        """A dict from image path to samples, for stems that occur in several splits."""
        return {_normalize_path(os.fspath(sample.image)): [sample] for sample in self._samples}

    def find_by_name(self, line: str) -> list[Sample]:
        """Return a list of the single sample matching `line`, or [] unless exactly one matches.

        A line is a stem or a path, optionally followed by the mask's path or a label.
        """
        line = normalize_unicode(line).replace("\\", "/").strip('"')
        match = _LEADING_IMAGE_PATH.fullmatch(line)
        for path in [match[1]] if match else [line, *line.split()[:1]]:
            components = path.split("/")
            if matches := self._by_stem.get(_normalize_key(components[-1])):
                if len(matches) > 1:
                    path_suffixes = (
                        "/".join(components[start:]) for start in range(len(components))
                    )
                    matches = [
                        sample
                        for suffix in path_suffixes
                        for sample in self._by_name.get(suffix, ())
                    ]
                return matches if len(matches) == 1 else []
        return []


def format_unmatched_row_error(row: Row) -> str:
    """Return the error message for a `row` that matches no sample or has an invalid split."""
    return (
        f"{row['file']}: lists an image that is not there, is not annotated or not unique, or in "
        f"a split other than train, val and test ({row['image']}). Correct the line, or remove it "
        "or the file."
    )


def _normalize_path(path: str) -> str:
    return os.path.normpath(normalize_unicode(path).replace("\\", "/"))


def _normalize_key(name: str) -> str:
    """Return `name` without leading zeros if it is numeric, or else case-folded.

    Spreadsheets strip the leading zeros from values such as 0042.
    """
    return name.lstrip("0") if name.isdecimal() else name.casefold()


def _build_index(
    pairs: Iterable[tuple[str | None, Sample]], key: Callable[[str], str] = _normalize_key
) -> _SamplesByKey:
    index: _SamplesByKey = defaultdict(list)
    for name, sample in pairs:
        if name:
            index[key(name)].append(sample)
    return index
