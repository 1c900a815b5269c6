"""Exports of COCO, LabelMe, CVAT and Label Studio: annotation files and their images."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from enformer_mm.data.annotations import documents
from enformer_mm.data.annotations.base import AnnotationEntry
from enformer_mm.data.label_map import POLYP, Label
from enformer_mm.data.layouts.image_index import ImageIndex
from enformer_mm.data.layouts.listing import CLASSIFICATION, Listing
from enformer_mm.data.layouts.sample_paths import AnnotatedImage, build_samples
from enformer_mm.data.naming import find_split_in_name, parse_split_name
from enformer_mm.data.samples import Sample
from enformer_mm.errors import ErrorCollector, UserError, format_truncated_list
from enformer_mm.files.directories import IMAGE_SUFFIXES

_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def read_tool_export(listing: Listing) -> list[Sample] | None:
    """Return a sample per annotation entry in `listing`, or None if none apply to its task."""
    paths = [listing.document] if listing.document else listing.iter_files(documents.SUFFIXES)
    entries: list[AnnotationEntry] = []
    errors: dict[Path, str] = {}
    for path in paths:
        try:
            if listing.document or not path.name.startswith(_OTHER_COCO_TASKS):
                entries += documents.read_document(path) or ()
        except UserError as error:
            errors[path] = str(error)
    if not entries:
        listing.warnings += list(errors.values())[:3]
        listing.parse_errors += [
            message for path, message in errors.items() if documents.has_annotation_marker(path)
        ]
        return None
    has_shapes = any(any(entry.annotation.names) for entry in entries if entry.annotation)
    is_classification = any(entry.tags for entry in entries) and (
        listing.task == CLASSIFICATION or not has_shapes
    )
    if listing.task == CLASSIFICATION and not is_classification:
        return None
    _report_unreadable_files(errors, listing)
    listing.errors.add_messages(
        _iter_ambiguous_tag_errors(entries)
        if is_classification
        else _iter_missing_shape_errors(entries)
    )
    index = ImageIndex(listing.iter_files(IMAGE_SUFFIXES))
    return build_samples(
        _iter_annotated_images(entries, index, listing.errors, is_classification), listing
    )


def _report_unreadable_files(errors: dict[Path, str], listing: Listing) -> None:
    """Add the parse `errors` of annotation files to `listing.errors`.

    Other unparsable files, such as logs, produce one warning.
    """
    image_stems = {image.stem for image in listing.iter_files(IMAGE_SUFFIXES)} if errors else set()
    non_annotation_paths = []
    for path, message in errors.items():
        if path.stem in image_stems or documents.has_annotation_marker(path):
            listing.errors.add_message(message)
        else:
            non_annotation_paths.append(path)
    if non_annotation_paths:
        listing.warnings.append(
            f"Not using {len(non_annotation_paths)} files that are not one JSON or XML document "
            f"and contain no annotations: {format_truncated_list(non_annotation_paths)}"
        )


def _iter_ambiguous_tag_errors(entries: Sequence[AnnotationEntry]) -> Iterator[str]:
    """Yield an error message if none of `entries` has exactly one tag to use as its class."""
    if not any(entry.label for entry in entries):
        entry = next(entry for entry in entries if entry.tags)
        yield (
            f"{entry.file}: has no outlines, and several classes for one image ({entry.image}: "
            f"{', '.join(entry.tags)}). Keep one class per image, or write a manifest."
        )


def _iter_missing_shape_errors(entries: Sequence[AnnotationEntry]) -> Iterator[str]:
    """Yield an error message for each of `entries` with a lesion tag but no shape."""
    names = {name for entry in entries if entry.annotation for name in entry.annotation.names}
    classes = {POLYP, *(name.casefold() for name in names if Label(name).is_class)}
    for entry in entries:
        tags = [tag for tag in entry.tags if tag.strip().casefold() in classes]
        if tags and not (entry.annotation and any(entry.annotation.names)):
            yield (
                f"{entry.file}: tags an image as {tags[0]} but has no outline on it "
                f"({entry.image}), so it would count as polyp-free. Draw the outline, or remove "
                "the tag."
            )


def find_entry_image(entry: AnnotationEntry, index: ImageIndex) -> Path | None:
    """Return the path in `index` of the image that `entry` annotates, or None.

    An annotation file matches a sibling image with the same stem, even if both were renamed.
    """
    suffix = entry.image[entry.image.rfind(".") :]
    # `Path.parent` is several times slower, and this runs once per image.
    directory, stem = os.path.dirname(entry.file) or ".", entry.file.stem  # noqa: PTH120
    sibling = index.get_image_by_path(directory, stem + suffix)
    if sibling and not index.get_image_by_path(directory, entry.image):
        return sibling
    return index.find_image(entry.image, entry.file, entry.subset or find_split_in_name(stem))


def _resolve_image(entry: AnnotationEntry, index: ImageIndex, files: set[Path]) -> Path | None:
    """Return the image path for `entry`, or None if `index` has no match.

    If `entry` embeds its image, the fallback is `entry.file` instead of None.
    """
    if not entry.has_embedded_image:
        return find_entry_image(entry, index)
    with suppress(UserError):
        image = find_entry_image(entry, index)
        # An image of the same name with an annotation file beside it belongs to that file.
        if image and (image.parent == entry.file.parent or image.with_suffix(".json") not in files):
            return image
    return entry.file


def _iter_annotated_images(
    entries: Sequence[AnnotationEntry],
    index: ImageIndex,
    errors: ErrorCollector,
    is_classification: bool,
) -> Iterator[AnnotatedImage]:
    entries_by_image: dict[Path, AnnotationEntry] = {}
    files = {entry.file for entry in entries}
    for entry in entries:
        if is_classification and not entry.label:
            continue
        try:
            image = _resolve_image(entry, index, files)
        except UserError as error:
            errors.add_message(str(error))
            continue
        if image is None:
            errors.add_message(
                f"{entry.file}: annotates an image that is not there ({entry.image}). Put the "
                "images into this directory, or export them with the annotations."
            )
        elif (previous_entry := entries_by_image.setdefault(image, entry)) is not entry:
            errors.add_message(
                f"{image}: is annotated twice ({previous_entry.file}, {entry.file}). Keep one, or "
                "pass the file to read as DATA."
            )
        else:
            # A per-image file has its image's stem, so "test_3.json" does not denote a split.
            file_split = (
                None if entry.file.stem == image.stem else find_split_in_name(entry.file.stem)
            )
            split = parse_split_name(entry.subset) or file_split
            yield (
                AnnotatedImage(image, None, entry.label, split, entry.identifiers)
                if is_classification
                else AnnotatedImage(image, entry.annotation, None, split, entry.identifiers)
            )
