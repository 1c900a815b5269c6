"""Public endoscopy datasets whose layouts need a dedicated reader."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from enformer_mm.data.layouts.listing import (
    CLASSIFICATION,
    SEGMENTATION,
    Listing,
    get_directory_group,
)
from enformer_mm.data.layouts.paired import (
    SampleLocation,
    find_directory_pairs,
    read_directory_pair,
)
from enformer_mm.data.samples import POLYP_FREE, Sample
from enformer_mm.errors import UserError
from enformer_mm.files.directories import (
    IMAGE_SUFFIXES,
    find_subdirectory,
    get_relative_stem,
    list_images,
)

_CENTRE = re.compile(r"data_(C\d+)")
_SUN_TEST = re.compile(r"Test(Easy|Hard)Dataset")
_HYPERKVASIR_CATEGORIES = (
    *("lower-gi-tract", "upper-gi-tract", "anatomical-landmarks", "pathological-findings"),
    *("quality-of-mucosal-views", "therapeutic-interventions"),
)


def read_polypgen(listing: Listing) -> list[Sample] | None:
    """Return the PolypGen samples in `listing`, or None if the layout does not match.

    There is one set per centre, one for positive sequences and one for polyp-free sequences.
    """
    centres = {
        match[1]: path
        for path in listing.list_subdirectories(listing.root)
        if (match := _CENTRE.fullmatch(path.name))
    }
    if not any(find_directory_pairs(directory, listing) for directory in centres.values()):
        return None
    samples = [
        sample
        for name, path in centres.items()
        for sample in _iter_set_samples(path, SampleLocation(name), listing)
    ]
    sequences = listing.root / "sequenceData"
    if (positive_directory := sequences / "positive").is_dir():
        for directory in listing.list_subdirectories(positive_directory):
            samples += _iter_set_samples(
                directory, SampleLocation("sequences", prefix=f"{directory.name}/"), listing
            )
    if (negative_directory := sequences / "negativeOnly") in listing.tree:
        frames = list_images(negative_directory, listing.errors).items()
        samples += [
            Sample(name, POLYP_FREE, image, group=get_directory_group(name))
            for name, image in frames
        ]
    return samples


def read_sun_seg(listing: Listing) -> list[Sample] | None:
    """Return the SUN-SEG samples in `listing`, or None if the layout does not match.

    The directories are TrainDataset, TestEasyDataset and TestHardDataset. Each test directory may
    have Seen and Unseen subdirectories.
    """
    test_directories = [
        path for path in listing.list_subdirectories(listing.root) if _SUN_TEST.fullmatch(path.name)
    ]
    if not test_directories:
        return None
    train_directory = find_subdirectory(listing.root, ["traindataset"])
    samples = (
        list(
            _iter_set_samples(
                train_directory, SampleLocation(train_directory.name, "train"), listing
            )
        )
        if train_directory
        else []
    )
    for test_directory in test_directories:
        subsets = [
            path
            for path in listing.list_subdirectories(test_directory)
            if path.name in ("Seen", "Unseen")
        ]
        for directory in subsets or [test_directory]:
            name = "-".join(directory.relative_to(listing.root).parts)
            samples += _iter_set_samples(directory, SampleLocation(name, "test"), listing)
    return samples


def read_wcebleedgen(listing: Listing) -> list[Sample] | None:
    """Return the WCEBleedGen samples in `listing`, or None if the layout does not match.

    Both class directories contain images and masks, so the samples support classification and
    segmentation.
    """
    classes = [find_subdirectory(listing.root, [name]) for name in ("bleeding", "non-bleeding")]
    if not all(directory and find_directory_pairs(directory, listing) for directory in classes):
        return None
    location = SampleLocation(listing.get_set_name(listing.root))
    return [
        replace(sample, name=f"{directory.name}/{sample.name}", label=directory.name)
        for directory in filter(None, classes)
        for sample in _iter_set_samples(directory, location, listing)
    ]


def read_hyperkvasir(listing: Listing) -> list[Sample] | None:
    """Return the HyperKvasir samples in `listing`, or None if the layout does not match.

    The classes are the leaf directories. The full download also has polyps with masks.
    """
    labelled_directory, segmented_directory = (
        listing.root / f"{name}-images" for name in ("labeled", "segmented")
    )
    location = SampleLocation(listing.get_set_name(listing.root))
    if segmented_directory in listing.tree and listing.task == SEGMENTATION:
        return list(_iter_set_samples(segmented_directory, location, listing))
    class_root = labelled_directory if labelled_directory in listing.tree else listing.root
    category_directories = [
        path
        for path in listing.list_subdirectories(class_root)
        if path.name in _HYPERKVASIR_CATEGORIES
    ]
    if not category_directories:
        return None
    if segmented_directory in listing.tree and listing.task != CLASSIFICATION:
        raise UserError(
            f"{listing.root}: contains two datasets. Pass {labelled_directory} or "
            f"{segmented_directory}."
        )
    return [
        Sample(
            get_relative_stem(image.parent.parent, image),
            location.set_name,
            image,
            label=image.parent.name,
        )
        for category_directory in category_directories
        for image in listing.iter_files(IMAGE_SUFFIXES, category_directory)
    ]


def _iter_set_samples(
    directory: Path, location: SampleLocation, listing: Listing
) -> Iterator[Sample]:
    if not (pairs := find_directory_pairs(directory, listing)):
        listing.errors.add_message(
            f"{directory}: lacks its images or its masks. Extract both into it."
        )
    for images, masks in pairs.values():
        yield from read_directory_pair(images, masks, location, listing)
