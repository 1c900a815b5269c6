"""Assignment of groups from `--group-by`, tables, annotation fields, directories and file names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from enformer_mm.data.group_headings import GroupLevel, get_group_level
from enformer_mm.data.layouts.linkage import IdentifierSource, link_sources
from enformer_mm.data.layouts.listing import Listing
from enformer_mm.data.layouts.name_groups import (
    ROBOFLOW_COPY,
    find_patient_names,
    find_recording_names,
)
from enformer_mm.data.layouts.sample_paths import count_common_components
from enformer_mm.data.naming import is_group_name, select_group_directory
from enformer_mm.data.samples import POLYP_FREE, Sample
from enformer_mm.data.source import DataSource
from enformer_mm.errors import format_truncated_list

NO_GROUP = "none"
"""The manifest value for an image that shares its patient with no other image."""
_PATTERN_SOURCE, _DIRECTORY_SOURCE, _FILE_NAME_SOURCE = (
    "--group-by",
    "directory names",
    "file names",
)
_MISSING_VALUE = re.compile(r"[\s?._-]*(#?n/?a|<na>|nan|null|none|unknown|missing)?", re.IGNORECASE)
_MAX_CATEGORIES = 3
_CAPSULE_FRAME = re.compile(r"(?:^|/)([0-9a-f]{16})_\d+$")
"""Kvasir-Capsule: the video, then the frame's number."""


def assign_groups(samples: list[Sample], listing: Listing) -> list[Sample]:
    """Return `samples` with `group` set from `--group-by` or the linked identifier sources.

    Each sample's `identifiers` then contain (source name, group), and (heading, '') if the sample
    has no value in the top-level identifier column of its set.
    """
    source, samples = listing.source, _link_groups(samples, listing)
    if source.group_by:
        pattern_groups = [match_group_pattern(sample, source) for sample in samples]
        if samples and not any(pattern_groups):
            listing.errors.add_message(
                f"--group-by {source.group_by} matches no name, such as {samples[0].name}."
            )
        samples = [
            replace(sample, group=group, identifiers=((_PATTERN_SOURCE, group),))
            if group
            else sample
            for sample, group in zip(samples, pattern_groups, strict=True)
        ]
        _require_complete_pattern_match(samples, listing)
    listing.warnings += [
        f"{set_name}: {len(names)} images have no patient or video, though others do: "
        f"{format_truncated_list(names)}"
        for set_name, names in _find_ungrouped_names(
            [sample for sample in samples if sample.split in ("train", None)]
        ).items()
    ]
    return samples


def _link_groups(samples: list[Sample], listing: Listing) -> list[Sample]:
    """Return `samples` with groups linked from all identifier sources except `--group-by`."""
    columns = _collect_identifier_columns(samples)
    patient_columns = [
        column for column in columns if get_group_level(column.name) == GroupLevel.PATIENT
    ]
    # A patient column is authoritative, so that it can distinguish equal names.
    explicit_indices = {index for column in patient_columns for index in column.values}
    explicit_indices |= {
        index
        for index, sample in enumerate(samples)
        if NO_GROUP in dict(sample.identifiers).values()
    }
    directories = {
        index: group
        for index, group in _find_directory_groups(samples).items()
        if index not in explicit_indices
    }
    patients = {
        index: name
        for index, name in find_patient_names(samples).items()
        if index not in explicit_indices
    }
    identified_indices = explicit_indices.union(directories, patients)
    recordings = find_recording_names(
        {index: sample for index, sample in enumerate(samples) if index not in identified_indices},
        listing.root,
    )
    for index in (index for column in columns for index in column.values):
        recordings.pop(index, None)
    frames = {
        index: match[1]
        for index, sample in enumerate(samples)
        if index not in explicit_indices
        and index not in directories
        and (match := ROBOFLOW_COPY.search(sample.name) or _CAPSULE_FRAME.search(sample.name))
    }
    path_sources = [
        IdentifierSource(_DIRECTORY_SOURCE, directories),
        IdentifierSource(_FILE_NAME_SOURCE, patients),
    ]
    if not any(map(str.isdigit, "".join(set(directories.values())))):
        path_sources.sort(
            key=lambda source: -len(set(source.values.values()))
        )  # WLI/patient1_003.png
    file_name_sources = [
        IdentifierSource(_FILE_NAME_SOURCE, values) for values in (recordings, frames)
    ]
    sources = [
        *patient_columns,
        *path_sources,
        *columns[len(patient_columns) :],
        *file_name_sources,
    ]
    groups, ignored_sources = link_sources([source for source in sources if source.values])
    listing.warnings += [
        f"Not grouping by {name}: its values recur across most of the other groups."
        for name in ignored_sources
    ]
    missing_values = _find_missing_values(samples, columns, groups, identified_indices)
    return [
        replace(
            sample,
            group=groups[index][1] if index in groups else None,
            identifiers=tuple(filter(None, (groups.get(index), missing_values.get(index)))),
        )
        if index in groups or sample.group or sample.identifiers
        else sample
        for index, sample in enumerate(samples)
    ]


def _collect_identifier_columns(samples: Sequence[Sample]) -> list[IdentifierSource]:
    """Return an `IdentifierSource` per identifier heading in `samples`, patient level first.

    Missing values and categorical columns are excluded.
    """
    columns: dict[str, dict[int, str]] = defaultdict(dict)
    for index, sample in enumerate(samples):
        for heading, value in sample.identifiers:
            if not _MISSING_VALUE.fullmatch(value):
                columns[heading][index] = value

    def get_sort_key(heading: str) -> tuple[int, int]:
        return get_group_level(heading) or GroupLevel.VIDEO, -len(set(columns[heading].values()))

    def is_categorical(heading: str) -> bool:
        """Return whether column `heading` contains categories, such as `control`, not IDs."""
        values = set(columns[heading].values())
        is_exam = get_group_level(heading) == GroupLevel.EXAM and heading.isalpha()
        is_cohort = heading.casefold() == "group" and len(columns) > 1
        has_digits = any(map(str.isdigit, "".join(values)))
        return (is_exam or is_cohort) and len(values) <= _MAX_CATEGORIES and not has_digits

    headings = sorted(
        (heading for heading in columns if not is_categorical(heading)), key=get_sort_key
    )
    return [IdentifierSource(heading, columns[heading]) for heading in headings]


def _find_missing_values(
    samples: Sequence[Sample],
    columns: Sequence[IdentifierSource],
    groups: dict[int, tuple[str, str]],
    identified_indices: set[int],
) -> dict[int, tuple[str, str]]:
    """Return (heading, '') for each of `samples` with a missing identifier, keyed by index.

    The heading is that of the first of `columns` with a value in the sample's set.
    """
    headings: dict[str, str] = {}
    for column in columns:
        for index in column.values:
            headings.setdefault(samples[index].set_name, column.name)
    return {
        index: (heading, "")
        for index, sample in enumerate(samples)
        if sample.identifiers
        and index not in identified_indices
        and (heading := headings.get(sample.set_name))
        and not (index in groups and _matches_group_level(groups[index][0], heading))
    }


def _matches_group_level(source_name: str, heading: str) -> bool:
    level = get_group_level(source_name)
    return source_name == _DIRECTORY_SOURCE or level == get_group_level(heading)


def _find_directory_groups(samples: Sequence[Sample]) -> dict[int, str]:
    """Return a dict from index in `samples` to directory group, ignoring common ancestors."""
    groups = {index: sample.group for index, sample in enumerate(samples) if sample.group}
    for is_negative in (False, True) if groups else ():
        subset = {
            index: sample
            for index, sample in enumerate(samples)
            if sample.set_name.startswith(POLYP_FREE) == is_negative
        }
        for index, directories, depth in _iter_common_directory_depths(subset):
            if (group := groups.get(index)) in directories[:depth] and not is_group_name(
                str(group)
            ):
                del groups[index]
                if nested_group := select_group_directory(directories[depth:]):
                    groups[index] = nested_group
    return groups


def _iter_common_directory_depths(
    samples: dict[int, Sample],
) -> Iterator[tuple[int, tuple[str, ...], int]]:
    """Yield (index, directory names, common prefix length) for each of `samples`.

    The length is computed per split, and limited to that of the training split. Nothing is yielded
    if that limit is 0.
    """
    directories = {
        index: tuple(
            name
            for name in sample.name.split("/")[:-1]
            if name not in (sample.label, sample.finding)
        )
        for index, sample in samples.items()
    }
    directories_by_split = defaultdict(set)
    for index, sample in samples.items():
        directories_by_split[sample.split or "train"].add(directories[index])
    depths = {
        split: count_common_components(paths) for split, paths in directories_by_split.items()
    }
    max_depth = depths.get("train", count_common_components(set(directories.values())))
    for index, sample in samples.items() if max_depth else ():
        yield index, directories[index], min(depths[sample.split or "train"], max_depth)


def list_group_names(samples: list[Sample], listing: Listing) -> list[tuple[str, Sample]]:
    """Return (group name, sample) pairs, for matching `samples` to split lists and tables."""
    patients = find_patient_names(samples)
    recordings = find_recording_names(dict(enumerate(samples)), listing.root)
    pairs = []
    for index, sample in enumerate(samples):
        names = {match_group_pattern(sample, listing.source)}
        if not any(names):
            # Only the coarsest column: patient 2 and visit 2 must not be confused.
            cells = sorted(sample.identifiers, key=lambda cell: get_group_level(cell[0]) or 0)
            names = {next((value for _, value in cells if value), None)}
            names |= {patients.get(index), recordings.get(index)}
        pairs += [(name, sample) for name in names if name]
    return pairs


def match_group_pattern(sample: Sample, source: DataSource) -> str | None:
    """Return the group that `--group-by` extracts from the name of `sample`, or None."""
    return source.match_group(sample.name.removeprefix(f"{sample.label}/"))


def drop_multi_label_frames(samples: list[Sample], listing: Listing) -> list[Sample]:
    """Return `samples` without the Kvasir-Capsule frames that are stored under several classes.

    A classifier predicts one class per image.
    """
    frames = [
        sample.label and _CAPSULE_FRAME.search(sample.name) and sample.image.name
        for sample in samples
    ]
    labels = defaultdict(set)
    for sample, frame in zip(samples, frames, strict=True):
        if frame:
            labels[frame].add(sample.label)
    if multi_label_frames := {
        frame for frame, frame_labels in labels.items() if len(frame_labels) > 1
    }:
        listing.warnings.append(
            f"Not using {len(multi_label_frames)} frames that have two findings: "
            f"{format_truncated_list(sorted(multi_label_frames))}"
        )
    return [
        sample
        for sample, frame in zip(samples, frames, strict=True)
        if frame not in multi_label_frames
    ]


def _require_complete_pattern_match(samples: list[Sample], listing: Listing) -> None:
    """Add an error to `listing` per set in which `--group-by` matches only some `samples`.

    Unmatched samples could cause undetected patient leakage across splits.
    """
    samples = [
        replace(sample, group=None) if _FILE_NAME_SOURCE in dict(sample.identifiers) else sample
        for sample in samples
    ]
    listing.errors.add_messages(
        f"--group-by {listing.source.group_by} does not match some names in {set_name}. Widen it; "
        "an alternative .* makes each other name a separate group. Missed: "
        f"{format_truncated_list(names, 10)}"
        for set_name, names in _find_ungrouped_names(samples).items()
    )


def _find_ungrouped_names(samples: list[Sample]) -> dict[str, list[str]]:
    """Return a dict from set name to the names of its ungrouped `samples`.

    Sets without any grouped sample are omitted.
    """
    grouped_sets = {sample.set_name for sample in samples if sample.group is not None}
    names_by_set = defaultdict(list)
    for sample in samples:
        if sample.group is None and sample.set_name in grouped_sets:
            names_by_set[sample.set_name].append(sample.name)
    return names_by_set
