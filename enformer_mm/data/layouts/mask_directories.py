"""The layout with image directories beside mask directories, nested in splits, sets or patients."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from enformer_mm.data.layouts.listing import Listing, find_split_directories
from enformer_mm.data.layouts.paired import (
    SampleLocation,
    find_directory_pairs,
    read_directory_pair,
)
from enformer_mm.data.naming import IMAGES, MASKS, parse_directory_role, parse_split_name
from enformer_mm.data.samples import Sample

_BENCHMARK_SETS = ("cvc-300", "cvc-clinicdb", "cvc-colondb", "etis-laribpolypdb", "kvasir")


def read_mask_directories(listing: Listing) -> list[Sample] | None:
    """Return a sample per image-mask pair, or None if `listing` has no directory pair."""
    root = listing.root
    if not any(
        find_directory_pairs(directory, listing)
        for directory in _iter_candidate_directories(listing)
    ):
        return None
    if _contains_test_sets(root, listing):
        return list(_iter_test_set_samples(root, listing))
    return list(_iter_directory_samples(root, SampleLocation(listing.get_set_name(root)), listing))


def _iter_candidate_directories(listing: Listing) -> Iterator[Path]:
    """Return an iterator over the directories of `listing` that may contain a directory pair."""
    if listing.source.images or listing.source.masks:
        return iter(listing.tree)
    descendants = list(listing.tree)[1:]
    return iter(
        dict.fromkeys(
            path.parent for path in descendants if parse_directory_role(path.name)[0] == MASKS
        )
    )


def _iter_directory_samples(
    directory: Path, location: SampleLocation, listing: Listing
) -> Iterator[Sample]:
    if pairs := find_directory_pairs(directory, listing):
        for remainder, (images, masks) in pairs.items():
            yield from read_directory_pair(
                images, masks, _get_pair_location(remainder, pairs, location), listing
            )
    elif not location.split and (splits := find_split_directories(directory)):
        for split, child in splits.items():
            # A directory that contains splits is a centre or a dataset, not a patient.
            name = " ".join([*location.prefix.split("/")[:-1], child.name])
            if split == "test" and _contains_test_sets(child, listing):
                yield from _iter_test_set_samples(child, listing)
            else:
                yield from _require_samples(child, SampleLocation(name, split), listing)
    else:
        yield from _iter_patient_samples(directory, location, listing)


def _get_pair_location(
    qualifier: str, pairs: dict[str, tuple[Path, Path]], location: SampleLocation
) -> SampleLocation:
    """Return `location` updated with `qualifier`, such as 'train' for train_images/.

    If `pairs` has only one entry, that pair is the entire dataset and `qualifier` is ignored.
    """
    if len(pairs) == 1:
        return location
    if split := parse_split_name(qualifier):
        return SampleLocation(qualifier, location.split or split, location.prefix)
    return replace(location, prefix=f"{location.prefix}{qualifier}/")


def _iter_patient_samples(
    directory: Path, location: SampleLocation, listing: Listing
) -> Iterator[Sample]:
    """Yield the samples below `directory`, treating each subdirectory as a patient."""
    children = listing.list_subdirectories(directory)
    unpaired_directories = [child for child in children if not find_directory_pairs(child, listing)]
    roles = {
        role
        for role, remainder in (parse_directory_role(child.name) for child in unpaired_directories)
        if role and not remainder
    }
    if roles:
        missing_role = MASKS if IMAGES in roles else IMAGES
        if (location.split, missing_role, len(children)) != (
            "test",
            MASKS,
            1,
        ):  # A challenge's test set.
            listing.errors.add_message(
                f"{directory}: has no {missing_role}/ directory, or an empty one. If it has "
                f"another name, use --{missing_role}."
            )
    elif not children and location.prefix and listing.has_images(directory):
        listing.errors.add_message(
            f"{directory}: has images but no images/ and masks/ directories. Name those with "
            "--images and --masks, or move frames with no polyp out and use --negatives."
        )
    elif [child.name.upper() for child in children] == [
        "PNG",
        "TIF",
    ]:  # Two copies of CVC-ClinicDB.
        yield from _iter_directory_samples(children[0], location, listing)
    else:
        for child in children:
            yield from _iter_directory_samples(
                child, replace(location, prefix=f"{location.prefix}{child.name}/"), listing
            )


def _require_samples(directory: Path, location: SampleLocation, listing: Listing) -> list[Sample]:
    """Return the samples below `directory`; add an error to `listing` if there are none.

    An unlabelled test split is not an error.
    """
    samples = list(_iter_directory_samples(directory, location, listing))
    is_unlabelled_test = location.split == "test" and listing.has_images(directory)
    if not (samples or is_unlabelled_test or listing.errors.messages):
        listing.errors.add_message(
            f"{directory}: found no images/ and masks/ in it. Add them, or remove it."
        )
    return samples


def _iter_test_set_samples(directory: Path, listing: Listing) -> Iterator[Sample]:
    for child in listing.list_subdirectories(directory):
        yield from _require_samples(child, SampleLocation(child.name, "test"), listing)


def _contains_test_sets(directory: Path, listing: Listing) -> bool:
    """Return whether the subdirectories of `directory` are separate test sets, not patients."""
    is_test_dataset = "testdataset" in (directory.name.lower(), directory.resolve().name.lower())
    has_benchmark_set = any(
        child.name.lower() in _BENCHMARK_SETS for child in listing.list_subdirectories(directory)
    )
    return (is_test_dataset or has_benchmark_set) and not (
        find_directory_pairs(directory, listing) or find_split_directories(directory)
    )
