"""Derivation of a sample's set, split, name and group from its image path."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from pathlib import Path

from enformer_mm.data.annotations.base import Annotation
from enformer_mm.data.annotations.identifiers import Identifiers
from enformer_mm.data.layouts.listing import Listing
from enformer_mm.data.naming import (
    IMAGES,
    parse_directory_role,
    parse_split_name,
    select_group_directory,
)
from enformer_mm.data.samples import Sample
from enformer_mm.files.dicom import split_frame_index
from enformer_mm.files.text import normalize_unicode


@dataclass(frozen=True, slots=True)
class AnnotatedImage:
    """An image with its annotation or class, before its name and group are derived."""

    image: Path
    annotation: Annotation | None = None
    label: str | None = None
    split: str | None = None
    """The split, if a source other than its directories states it."""
    identifiers: Identifiers = ()
    """(field name, value) of each annotation field that names its patient, exam or video."""


def build_samples(images: Iterable[AnnotatedImage], listing: Listing) -> list[Sample]:
    """Return a sample per item of `images`, named by its path relative to `listing.root`.

    Directories such as train/ and images/ denote a split or a role. Other directories are candidate
    patient or video groups.
    """

    @cache
    def parse_directory(directory: str) -> tuple[str | None, tuple[str, ...]]:
        components = Path(os.path.relpath(directory or ".", listing.root)).parts
        roles = [(name, *parse_directory_role(name)) for name in components if name != ".."]
        splits = [parse_split_name(remainder) for _, _, remainder in roles]
        directory_names = (
            normalize_unicode(name)
            for (name, role, remainder), split in zip(roles, splits, strict=True)
            if not split and (role, remainder) != (IMAGES, "")
        )
        return next(filter(None, splits), None), tuple(directory_names)

    rows = [
        (annotated_image, *parse_directory(os.fspath(annotated_image.image).rpartition(os.sep)[0]))
        for annotated_image in images
    ]
    directories_by_split = defaultdict(set)
    for annotated_image, split, directories in rows:
        directories_by_split[annotated_image.split or split].add(directories)
    # A directory that contains all training data is not a patient, nor is its peer in other splits.
    common_depths = {
        split: count_common_components(directories)
        for split, directories in directories_by_split.items()
    }
    max_depth = common_depths.get(
        "train", count_common_components(set().union(*directories_by_split.values()))
    )
    default_set_name = listing.get_set_name(listing.root)
    samples = []
    for annotated_image, split, directories in rows:
        split = annotated_image.split or split
        directories = directories[min(common_depths[split], max_depth) :]
        name = "/".join([*directories, get_image_stem(annotated_image.image)])
        group = select_group_directory(
            [directory for directory in directories if directory != annotated_image.label]
        )
        sample = Sample(
            name,
            split or default_set_name,
            annotated_image.image,
            annotated_image.annotation,
            annotated_image.label,
            group,
            split,
        )
        samples.append(
            replace(sample, identifiers=annotated_image.identifiers)
            if annotated_image.identifiers
            else sample
        )
    return samples


def count_common_components(paths: Iterable[Sequence[str]]) -> int:
    """Return the length of the longest common prefix of `paths`."""
    columns = zip(*paths, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def get_image_stem(image: Path) -> str:
    """Return the normalized stem of `image`, with the frame index for a multi-frame DICOM file."""
    file, frame = split_frame_index(image)
    stem = file.name if file.suffix[1:].isdecimal() else file.stem  # A UID has no suffix.
    return normalize_unicode(stem if frame is None else f"{stem}-{frame}")


def require_unique_names(samples: list[Sample], listing: Listing) -> None:
    """Add an error to `listing` for each duplicate (set name, name) pair in `samples`.

    Probability maps and score rows are keyed by these names.
    """
    counts = Counter((sample.set_name, sample.name) for sample in samples)
    for sample in samples if len(counts) < len(samples) else ():
        if counts.pop((sample.set_name, sample.name), 1) > 1:
            listing.errors.add_message(
                f"{sample.image}: is listed twice, or shares its stem with another image. Keep one."
            )
