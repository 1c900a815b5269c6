"""Checks that no patient, exam or video is in more than one split."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from enformer_mm.data.samples import SPLIT_NAMES, Sample
from enformer_mm.data.table import SampleTable
from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.errors import ErrorCollector, UserError, format_truncated_list

_OPTION = "--allow-group-overlap"


def require_disjoint_groups(table: SampleTable) -> None:
    """Raise `UserError` if a group in `table` spans splits or a group identifier is empty.

    Nothing is raised for data without training images, or under `allow_group_overlap`.
    """
    root, samples = table.source.root, table.samples
    if table.source.allow_group_overlap or all(s.split in ("val", "test") for s in samples):
        return
    errors = ErrorCollector()
    names_without_identifier = defaultdict(list)
    members = defaultdict(list)
    for sample in samples:
        members[sample.group].append(sample)
        for source, value in sample.identifiers:
            if not value:
                names_without_identifier[source].append(sample.name)
    errors.add_messages(
        f"{root}: {len(names)} images have no value for {source}, although others do, so one "
        f"patient could be in several splits: {format_truncated_list(names)}. Fill in every value "
        "(merged cells are exported as blanks), write none for an image that shares no patient, "
        f"or pass {_OPTION}"
        for source, names in names_without_identifier.items()
    )
    overlapping_groups = {
        group: group_samples
        for group, group_samples in members.items()
        if group
        and len({sample.split or "train" for sample in group_samples}) > 1
        and not all(map(_is_singleton_group, group_samples))
    }
    if overlapping_groups:
        examples = {
            sample.split or "train": sample
            for sample in overlapping_groups[min(overlapping_groups)]
        }
        paths = " and ".join(f"{examples[p].image} in {p}" for p in SPLIT_NAMES if p in examples)
        sources = _format_sources(
            sample for group_samples in overlapping_groups.values() for sample in group_samples
        )
        errors.add_message(
            f"{root}: {len(overlapping_groups)} groups "
            f"(patients, exams or videos, according to {sources}) "
            "are in more than one split, which inflates scores: "
            f"{format_truncated_list(sorted(overlapping_groups), 10)}. "
            f"For example, {paths}. Move each group "
            "into one split. If the overlap is intended, or these are different patients with "
            f"equal names, pass {_OPTION}"
        )
    errors.raise_if_any()


def require_unseen_groups(
    table: SampleTable, samples: Sequence[Sample], seen: TrainingImageIndex
) -> None:
    """Raise `UserError` if a group of `samples` is in `seen`, the model's training image index."""
    if table.source.allow_group_overlap:
        return
    if shared_groups := seen.find_shared_groups(
        sample for sample in samples if not _is_singleton_group(sample)
    ):
        sources = _format_sources(sample for sample in samples if sample.group in shared_groups)
        raise UserError(
            f"{table.source.root}: the model trained or "
            f"validated on other images of {len(shared_groups)} "
            f"of these groups (patients, exams or videos, according to {sources}), which inflates "
            f"scores: {format_truncated_list(sorted(shared_groups), 10)}. "
            "Remove them from the test data. "
            "If the overlap is intended, or these are different patients with equal names, pass "
            f"{_OPTION}"
        )


def _is_singleton_group(sample: Sample) -> bool:
    """Return whether the group of `sample` equals its name, as under `--group-by '.*'`."""
    return sample.group == sample.name.removeprefix(f"{sample.label or sample.finding}/")


def _format_sources(samples: Iterable[Sample]) -> str:
    sources = {source for sample in samples for source, _ in sample.identifiers}
    return " and ".join(sorted(sources)) or "their names"
