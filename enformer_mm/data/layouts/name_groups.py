"""Patient, exam and video identifiers in file and directory names."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from enformer_mm.data.naming import parse_directory_role, parse_split_name
from enformer_mm.data.samples import Sample

ROBOFLOW_COPY = re.compile(r"([^/]+)\.rf\.[0-9A-Za-z]{20,32}$")

_TOKEN_START = r"(?<![^\W_])"
_NUMBER = (
    r"(?:[_ -]?(?:id|no|nr))?[_ #-]?(?:(?=[a-f]*\d)[0-9a-f]{6,}(?![a-z\d])|\d+)"
    r"|[_ -][a-z]{1,2}\d+|[_ -]?(?-i:[A-Z])(?![a-z])\d*"
)
_PATIENT_KEYWORDS = "patient|paciente|paziente|pacjent|pat|pt|pid|mrn|subject|subj|sub|患者|病人"
_RECORDING_KEYWORDS = (
    "case|caso|fall|exam|examination|study|procedure|proc|accession|video|vid|clip|sequence|seq"
    "|recording|rec|病例|症例|检查|视频"
)


def _compile_identifier_pattern(keywords: str) -> re.Pattern[str]:
    """Return a compiled regex that matches one of `keywords` followed by an identifier.

    An upper-case letter that continues an upper-case word is not an identifier.
    """
    return re.compile(
        rf"{_TOKEN_START}(?:{keywords})(?!(?-i:(?<=[A-Z])[A-Z]))(?:{_NUMBER})", re.IGNORECASE
    )


_PATIENT = _compile_identifier_pattern(_PATIENT_KEYWORDS)
_RECORDING = _compile_identifier_pattern(_RECORDING_KEYWORDS)
_DIRECTORY = _compile_identifier_pattern(f"{_PATIENT_KEYWORDS}|case|video")
_ABBREVIATED_PATIENT = re.compile(rf"{_TOKEN_START}p[_-]?\d+(?=[_ .-])", re.IGNORECASE)
_FRAME_SUFFIX = re.compile(r"(.+?)[_ .-]+(?:frame|frm|fr|f)[_ -]?\d+(?:[_ .-].*)?", re.IGNORECASE)
_COUNTER_SUFFIX = re.compile(r"(.+?)[_ -]+(?:(?:image|img|im)[_ -]?)?\(?\d+\)?", re.IGNORECASE)
_MIN_NUMBERED_PREFIXES, _MIN_ALPHABETIC_PREFIXES = 3, 5
"""Fewer prefixes are more often batches or classes, as in polyp_001 and normal_001."""


def find_patient_names(samples: Sequence[Sample]) -> dict[int, str]:
    """Return a dict from index in `samples` to the patient ID in the file name, if any.

    Examples of IDs are patient03 and MRN-1234.
    """
    matches = (_PATIENT.search(_get_stem(sample)) for sample in samples)
    return {index: match[0] for index, match in enumerate(matches) if match}


def find_recording_names(samples: Mapping[int, Sample], root: Path) -> dict[int, str]:
    """Return a dict from key in `samples` to the exam or video ID in the path below `root`."""

    @cache
    def parse_directory(directory: str) -> tuple[str | None, re.Pattern[str] | None]:
        """Return the group ID in `directory` and a regex for its frame stems; each may be None.

        The regex matches the stems of the frames that `predict` writes.
        """
        path = Path(directory)
        components = path.relative_to(root).parts if path.is_relative_to(root) else ()
        identifier = next(
            (match[0] for component in components if (match := _DIRECTORY.match(component))), None
        )
        if parse_directory_role(path.name)[1] == "" or parse_split_name(path.name):
            return identifier, None
        return identifier, re.compile(rf"{re.escape(path.name.removesuffix('_video'))}_\d{{6}}")

    names, stems = {}, {}
    for index, sample in samples.items():
        directory, stem = os.fspath(sample.image).rpartition(os.sep)[0], _get_stem(sample)
        identifier, frame_pattern = parse_directory(directory)
        video = directory.rpartition(os.sep)[2]
        if identifier:
            names[index] = identifier
        elif frame_pattern and frame_pattern.fullmatch(stem) and not _is_class_name(video, sample):
            names[index] = video
        elif match := _RECORDING.search(stem):
            names[index] = match[0]
        else:
            stems[index] = stem
    return names | _infer_group_prefixes(stems, samples)


def _infer_group_prefixes(
    stems: Mapping[int, str], samples: Mapping[int, Sample]
) -> dict[int, str]:
    """Return a dict from sample index to group prefix, or {} unless most `stems` have one."""
    matches = {index: _ABBREVIATED_PATIENT.search(stem) for index, stem in stems.items()}
    patients = {index: match[0] for index, match in matches.items() if match}
    if 2 * len(patients) > len(stems) and len(set(patients.values())) > 1:
        return patients
    for pattern in (_FRAME_SUFFIX, _COUNTER_SUFFIX):
        prefixes = {
            index: match[1]
            for index, stem in stems.items()
            if (match := pattern.fullmatch(stem)) and not _is_class_name(match[1], samples[index])
        }
        prefixes_by_set = defaultdict(set)
        for index, prefix in prefixes.items():
            prefixes_by_set[samples[index].set_name, samples[index].label].add(prefix)
        unique_prefixes = set(prefixes.values())
        if pattern is _FRAME_SUFFIX:
            min_prefix_count = 2
        elif all(any(map(str.isdigit, prefix)) for prefix in unique_prefixes):
            min_prefix_count = _MIN_NUMBERED_PREFIXES
        else:
            min_prefix_count = _MIN_ALPHABETIC_PREFIXES
        # A prefix for each set or class names that set or class.
        has_multiple_prefixes = any(
            len(set_prefixes) > 1 for set_prefixes in prefixes_by_set.values()
        )
        if (
            has_multiple_prefixes
            and 2 * len(prefixes) > len(stems)
            and min_prefix_count <= len(unique_prefixes) < len(prefixes)
        ):
            return prefixes
    return {}


def _get_stem(sample: Sample) -> str:
    """Return the stem of `sample.name`, without the extension and hash that Roboflow appends."""
    stem = sample.name.rpartition("/")[2]
    return (
        re.sub(r"_[A-Za-z]{3,4}$", "", match[1]) if (match := ROBOFLOW_COPY.match(stem)) else stem
    )


def _is_class_name(name: str, sample: Sample) -> bool:
    return name.casefold() == (sample.label or sample.finding or "").casefold()
