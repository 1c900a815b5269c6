"""Masks in their images' directory: Roboflow's x_mask.png, and CVC-ColonDB's p1.tiff for 1.tiff."""

import re
from collections.abc import Iterator
from pathlib import Path

from enformer_mm.data.layouts.listing import Listing
from enformer_mm.data.layouts.sample_paths import AnnotatedImage, build_samples
from enformer_mm.data.samples import Sample
from enformer_mm.files.directories import IMAGE_SUFFIXES, MASK_SUFFIX_PATTERN

_COLONDB_MASK, _COLONDB_OUTLINE = re.compile(r"p(\d+)"), re.compile(r"cp\d+")


def read_flat_masks(listing: Listing) -> list[Sample] | None:
    """Return a sample per same-directory image-mask pair in `listing`, or None if none exist."""
    pairs: list[AnnotatedImage] = []
    for directory, names in listing.tree.items():
        images, masks = _partition_images_and_masks(names)
        if images.keys() & masks.keys():
            pairs += _iter_annotated_images(directory, images, masks, listing)
    return build_samples(pairs, listing) if pairs else None


def list_flat_masks(names: list[str]) -> list[str]:
    """Return the mask file names in `names` whose image file is also in `names`."""
    images, masks = _partition_images_and_masks(names)
    return [name for stem, name in masks.items() if stem in images]


def _partition_images_and_masks(names: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Partition the file `names` into an image dict and a mask dict, both keyed by image stem."""
    names_by_stem = {
        stem: name
        for name in names
        for stem, _, suffix in [name.rpartition(".")]
        if f".{suffix.lower()}" in IMAGE_SUFFIXES
    }
    images, masks = {}, {}
    for stem, name in names_by_stem.items():
        if (image_stem := MASK_SUFFIX_PATTERN.sub("", stem)) != stem:
            masks[image_stem] = name
        elif (colondb_match := _COLONDB_MASK.fullmatch(stem)) and colondb_match[1] in names_by_stem:
            masks[colondb_match[1]] = name
        else:
            images[stem] = name
    return images, masks


def _iter_annotated_images(
    directory: Path, images: dict[str, str], masks: dict[str, str], listing: Listing
) -> Iterator[AnnotatedImage]:
    listing.errors.add_messages(
        f"{directory / name}: a mask with no image."
        for stem, name in masks.items()
        if stem not in images
    )
    for stem, name in images.items():
        if stem in masks:
            yield AnnotatedImage(directory / name, listing.get_mask_file(directory / masks[stem]))
        elif _COLONDB_OUTLINE.fullmatch(stem):
            listing.handled_files.add(directory / name)
