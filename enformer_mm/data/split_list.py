"""Storage of a run's split by content hash, so that the run resumes after its data has moved."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from enformer_mm.data.samples import POLYP_FREE, SPLIT_NAMES, Sample
from enformer_mm.data.splits import DataSplit, split_table
from enformer_mm.data.table import SampleTable
from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files.atomic import write_text

FORMAT = 2
"""Format 1 has neither `truth` nor `unused`."""
_NEW_RUN_HINT = "or start a new run with --from."


def write_split(path: Path, split: DataSplit, table: SampleTable | None = None) -> None:
    """Write `split` to `path` as JSON.

    With `table`, also record its unused images, to distinguish them from images added later.
    """
    lists: dict[str, Any] = {
        split_name: [
            {"set": s.set_name, "name": s.name, "digest": s.digest, "truth": s.label_digest}
            for s in samples
        ]
        for split_name, samples in split.items()
    }
    if table:
        used_digests = {sample.digest for samples in split.values() for sample in samples}
        lists["unused"] = sorted({sample.digest for sample in table.samples} - used_digests)
    write_text(path, json.dumps({"format": FORMAT, **lists}, indent=1))


def restore_split(path: Path, table: SampleTable) -> DataSplit:
    """Return the split stored at `path`, as samples of `table`.

    Raises:
        UserError: If `path` is unreadable, the training or validation data has changed, or an image
            has moved into or out of the test split. Test images may be modified or removed.
    """
    index: dict[object, Sample] = {}
    for s in table.samples:
        for key in (s.digest, (s.digest, s.label_digest), (s.digest, s.name, s.set_name)):
            index[key] = s
    errors = ErrorCollector()
    split: DataSplit = {split_name: [] for split_name in SPLIT_NAMES}
    try:
        lists = json.loads(path.read_bytes())
        entries = [
            (split_name, e, e["digest"], e["set"], e["name"])
            for split_name in SPLIT_NAMES
            for e in lists[split_name]
        ]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}: cannot be read, so the run cannot resume ({error}).") from None
    for split_name, entry, digest, set_name, name in entries:
        keys = ((digest, name, set_name), (digest, entry.get("truth")), digest)
        match = next((index[key] for key in keys if key in index), None)
        if match:
            split[split_name].append(match)
        if split_name != "test" and not match:
            errors.add_message(
                f"{set_name}/{name}: this run used the image, and it is now missing or changed. "
                f"Restore it, {_NEW_RUN_HINT}"
            )
        elif match and _has_changed_split(entry, split_name, match):
            errors.add_message(
                f"{match.image}: has moved into or out of the test split since the run began. "
                f"Restore it, {_NEW_RUN_HINT}"
            )
        elif split_name != "test" and match and _has_changed_label(entry, match):
            subject = "annotation" if match.label is None else "class"
            errors.add_message(
                f"{match.image}: its {subject} has changed since the run began. "
                f"Restore it, {_NEW_RUN_HINT}"
            )
    if not errors.messages:
        known_digests = {digest for _, _, digest, _, _ in entries}
        errors.add_messages(
            f"{sample.image}: added since the run began, and a resumed run would not learn from "
            f"it. Restore the data as it was, {_NEW_RUN_HINT}"
            for sample in _find_added_samples(table, split, known_digests, lists.get("unused"))
        )
    errors.raise_if_any()
    return split


def _has_changed_split(entry: dict[str, str], split_name: str, sample: Sample) -> bool:
    """Return whether `sample` moved into or out of the test split, relative to `split_name`.

    Return False for a format 1 `entry`, since that format ignored split lists, and for a polyp-free
    set, whose training images may be sampled for the test split.
    """
    if "truth" not in entry or not sample.split or sample.set_name.startswith(POLYP_FREE):
        return False
    return (sample.split == "test") != (split_name == "test")


def _has_changed_label(entry: dict[str, str], sample: Sample) -> bool:
    if "truth" in entry:
        return entry["truth"] != sample.label_digest
    return sample.label is not None and entry["name"].split("/")[0] != sample.label


def _find_added_samples(
    table: SampleTable, split: DataSplit, known_digests: set[str], unused: list[str] | None
) -> Iterator[Sample]:
    """Yield the training samples of `table` that are in neither `known_digests` nor `unused`."""
    known_digests = known_digests.union(unused or ())
    added_samples = [
        s for s in table.samples if s.split != "test" and s.digest not in known_digests
    ]
    if added_samples and unused is None:
        # A run omits copies of held-out images, and validation images that its weights had seen.
        copies = {
            s.digest
            for s in TrainingImageIndex.from_samples(split["val"] + split["test"]).find_matches(
                added_samples
            )
        }
        added_samples = [sample for sample in added_samples if sample.digest not in copies]
        # Format 1 was sampled without regard to near duplicates.
        legacy = replace(table, samples=[replace(s, descriptor=b"") for s in table.samples])
        resampled = {sample.digest for sample in split_table(legacy)["val"]}
        if resampled >= {sample.digest for sample in added_samples + split["val"]}:
            return
    yield from added_samples
