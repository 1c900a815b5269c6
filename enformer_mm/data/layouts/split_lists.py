"""Splits from list files such as train.txt, or from a table beside the data."""

from dataclasses import replace
from pathlib import Path

from enformer_mm.data.annotations.identifiers import Identifiers
from enformer_mm.data.layouts.columns import Row
from enformer_mm.data.layouts.groups import list_group_names
from enformer_mm.data.layouts.listing import Listing
from enformer_mm.data.layouts.metadata_tables import append_identifiers
from enformer_mm.data.layouts.sample_index import SampleIndex, format_unmatched_row_error
from enformer_mm.data.naming import parse_split_list_name, parse_split_name
from enformer_mm.data.samples import Sample
from enformer_mm.errors import UserError
from enformer_mm.files.text import read_lines

_LIST_DIRECTORIES = ("imagesets/segmentation", ".", "splits", "split", "lists", "list", "imagesets")


def apply_split_lists(
    samples: list[Sample],
    tables: list[list[Row]],
    groups: dict[Path, Identifiers],
    listing: Listing,
) -> list[Sample]:
    """Return `samples` with the splits that list files or `tables` assign.

    List files apply only if the directories define no splits. If DATA is a single file, rows that
    match none of `samples` are ignored. `groups` are the identifiers from `tables`.
    """
    has_splits, rows = any(sample.split for sample in samples), list[Row]()
    if not (has_splits or listing.document):
        for name, path in _find_split_lists(listing).items():
            if not (lines := read_lines(path)):
                listing.errors.add_message(
                    f"{path}: lists no images. Export it again, or remove it."
                )
            rows += [{"file": str(path), "image": line, "split": name} for line in lines]
    if not (rows or any(row["split"] for table in tables for row in table)):
        return samples
    sample_index = SampleIndex(
        samples, list_group_names(append_identifiers(samples, groups), listing)
    )
    for table in tables:
        image_matches = (
            sample_index.find_by_name(row["image"]) for row in table if "patient" not in row
        )
        if not has_splits or any(image_matches):
            rows += [row for row in table if row["split"]]
    splits: dict[Path, str] = {}
    for row in {(row["image"], row["split"], row["file"]): row for row in rows}.values():
        matches, split = sample_index.find_by_row(row), parse_split_name(row["split"])
        if not (split and (matches or listing.document)):
            listing.errors.add_message(format_unmatched_row_error(row))
        for sample in matches:
            if (
                split
                and (other_split := splits.setdefault(sample.image, sample.split or split)) != split
            ):
                listing.errors.add_message(
                    f"{sample.image}: is listed for {other_split} and for {split}."
                )
    if not splits or has_splits:
        return samples
    default_split = None if "train" in splits.values() else "train"
    if not default_split and (unlisted_count := len(samples) - len(splits)):
        listing.warnings.append(f"Not using {unlisted_count} images that are in no split list.")
    return [
        replace(sample, set_name=split, split=split)
        for sample in samples
        if (split := splits.get(sample.image, default_split))
    ]


def _find_split_lists(listing: Listing) -> dict[str, Path]:
    """Return a dict from split name to the path of its list file below `listing.root`.

    Only the first of `_LIST_DIRECTORIES` that contains a list file is used.
    """
    directories = {path.relative_to(listing.root).as_posix().lower(): path for path in listing.tree}
    for directory in (
        directories[candidate] for candidate in _LIST_DIRECTORIES if candidate in directories
    ):
        lists: dict[str, Path] = {}
        names = [name for name in listing.tree[directory] if name.lower().endswith(".txt")]
        for name in sorted(names, key=lambda name: "trainval" in name):
            split = parse_split_list_name(name[:-4])
            if split and split in lists and "trainval" not in name:
                raise UserError(f"{directory} has both {lists[split].name} and {name}. Keep one.")
            if split:
                lists.setdefault(split, directory / name)
        if "trainval" in lists.get("train", directory).name and "val" in lists:
            del lists["val"]  # trainval includes it, and a new validation split is sampled.
        if lists:
            return lists
    return {}
