"""The classification layout with a directory of images per class.

Almost any tree matches it, so it is tried last, and rejected on any sign of another layout.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from enformer_mm.data.layouts.listing import (
    CLASSIFICATION,
    Listing,
    find_split_directories,
    get_directory_group,
)
from enformer_mm.data.naming import (
    IMAGES,
    MASKS,
    is_group_name,
    parse_directory_role,
    parse_split_name,
)
from enformer_mm.data.samples import Sample
from enformer_mm.errors import UserError
from enformer_mm.files.directories import IMAGE_SUFFIXES, list_files, list_images
from enformer_mm.files.images import read_image
from enformer_mm.files.text import normalize_unicode

_IMAGES_SAMPLED_PER_DIRECTORY, _MAX_SAMPLED_DIRECTORIES = 4, 12


def read_class_directories(listing: Listing) -> list[Sample] | None:
    """Return a sample per image in `listing`, or None if the layout does not match.

    Each sample's label is the name of its class directory.
    """
    splits = find_split_directories(listing.root).items() or [(None, listing.root)]
    class_directories = {
        split: listing.list_subdirectories(directory) for split, directory in splits
    }
    if max(map(len, class_directories.values())) < 2 or not listing.has_images(listing.root):
        return None
    if _has_non_class_directories(
        [directory for children in class_directories.values() for directory in children], listing
    ):
        return None
    samples = [
        sample
        for split, directory in splits
        for sample in _iter_split_samples(directory, split, listing)
    ]
    return None if _contains_masks(samples) else samples


def _iter_split_samples(directory: Path, split: str | None, listing: Listing) -> Iterator[Sample]:
    errors, class_directories = listing.errors, listing.list_subdirectories(directory)
    if class_directories or split != "test":  # A challenge's test images have no labels.
        unlabelled_paths = list_files(directory, IMAGE_SUFFIXES)
        errors.add_messages(
            f"{path}: not in a class directory. Move it into one." for path in unlabelled_paths
        )
    set_name = directory.resolve().name
    for class_directory in class_directories:
        label, images = (
            normalize_unicode(class_directory.name),
            list_images(class_directory, errors),
        )
        if not images:
            errors.add_message(
                f"{class_directory}: this class has no images. Add some, or remove it."
            )
        for stem, image in images.items():
            first_component, _, remainder = stem.partition("/")
            if remainder and not split and (nested_split := parse_split_name(first_component)):
                yield Sample(
                    f"{label}/{remainder}",
                    first_component,
                    image,
                    None,
                    label,
                    get_directory_group(remainder),
                    nested_split,
                )
            else:
                is_wrapper = remainder and (
                    first_component == label
                    or parse_directory_role(first_component) == (IMAGES, "")
                )
                group = get_directory_group(remainder if is_wrapper else stem)
                yield Sample(f"{label}/{stem}", set_name, image, None, label, group, split)


def _has_non_class_directories(directories: list[Path], listing: Listing) -> bool:
    """Return whether the names or files of `directories` indicate a different layout.

    The indicators are image or mask directory names, sidecar annotation files and group names.
    """
    roles = {parse_directory_role(directory.name) for directory in directories}
    if listing.task == CLASSIFICATION:
        return (MASKS, "") in roles
    if roles & {(IMAGES, ""), (MASKS, "")}:
        return True
    stems = {path.stem for path in listing.iter_files((".txt", ".xml", ".json", ".npy", ".mat"))}
    has_sidecar_files = stems and any(
        path.stem in stems for path in listing.iter_files(IMAGE_SUFFIXES)
    )
    return bool(has_sidecar_files) or all(
        is_group_name(directory.name) for directory in directories
    )


def _contains_masks(samples: list[Sample]) -> bool:
    """Return whether a subset of the images of `samples` has both photographs and masks.

    Up to `_IMAGES_SAMPLED_PER_DIRECTORY` consecutive files per directory are read, since a mask may
    be adjacent to its image in sort order.
    """
    images_by_directory = defaultdict(list)
    for sample in samples:
        images_by_directory[sample.image.parts[:-1]].append(sample.image)
    types_by_directory = [
        [
            _classify_image_content(path)
            for path in paths[max(len(paths) - _IMAGES_SAMPLED_PER_DIRECTORY, 0) // 2 :][
                :_IMAGES_SAMPLED_PER_DIRECTORY
            ]
        ]
        for paths in islice(images_by_directory.values(), _MAX_SAMPLED_DIRECTORIES)
    ]
    all_types = [image_type for types in types_by_directory for image_type in types]
    has_mask_directory = any(
        len(types) > 1 and "photo" not in types for types in types_by_directory
    )
    return "photo" in all_types and (
        has_mask_directory or 4 * all_types.count("mask") >= len(all_types)
    )


def _classify_image_content(path: Path) -> str:
    """Return the content type of the image at `path`: 'mask', 'blank' or 'photo'.

    A 'mask' has a black background and a few uniform colours. A 'blank' image has only pixel values
    below 8, such as class indices.
    """
    with suppress(UserError):  # `scan_samples` reports an unreadable file.
        pixels = read_image(path)[::4, ::4]
        counts = np.bincount((((pixels.astype(int) + 4) // 8) @ [33**2, 33, 1]).ravel())
        if counts[0] > 0.1 * counts.sum() and np.sort(counts)[-4:].sum() > 0.9 * counts.sum():
            return "mask" if pixels.max() > 64 else "blank" if pixels.max() < 8 else "photo"
    return "photo"
