"""Layout detection, from DATA to samples. A reader returns None if its layout does not match."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from enformer_mm.data.annotations import documents
from enformer_mm.data.layouts import manifest, messages, public_sets
from enformer_mm.data.layouts.class_directories import read_class_directories
from enformer_mm.data.layouts.columns import TABLE_SUFFIXES
from enformer_mm.data.layouts.flat_masks import read_flat_masks
from enformer_mm.data.layouts.groups import assign_groups, drop_multi_label_frames
from enformer_mm.data.layouts.listing import CLASSIFICATION, SEGMENTATION, Listing
from enformer_mm.data.layouts.mask_directories import read_mask_directories
from enformer_mm.data.layouts.metadata_tables import (
    append_identifiers,
    apply_unmatched_rows,
    collect_listed_groups,
    read_metadata_tables,
)
from enformer_mm.data.layouts.negatives import read_negatives
from enformer_mm.data.layouts.nnunet import read_nnunet
from enformer_mm.data.layouts.sample_paths import require_unique_names
from enformer_mm.data.layouts.shape_checks import check_shapes
from enformer_mm.data.layouts.split_lists import apply_split_lists
from enformer_mm.data.layouts.tool_exports import read_tool_export
from enformer_mm.data.layouts.unused import warn_about_unused_images
from enformer_mm.data.layouts.yolo import read_yolo_export
from enformer_mm.data.naming import parse_directory_role, parse_split_name
from enformer_mm.data.samples import Sample
from enformer_mm.data.source import DataSource
from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files.directories import IMAGE_SUFFIXES

type Reader = Callable[[Listing], list[Sample] | None]
READERS: tuple[Reader, ...] = (
    public_sets.read_polypgen,
    public_sets.read_sun_seg,
    public_sets.read_wcebleedgen,
    public_sets.read_hyperkvasir,
    read_nnunet,
    read_mask_directories,
    read_yolo_export,
    read_tool_export,
    read_flat_masks,
    manifest.read_manifest,
    read_class_directories,
)
"""In order of precedence, from the most specific layout to the most general."""
_FILE_READERS: dict[str, Reader] = {
    **dict.fromkeys((*TABLE_SUFFIXES, ".txt"), manifest.read_manifest),
    **dict.fromkeys(documents.SUFFIXES, read_tool_export),
    **dict.fromkeys((".yaml", ".yml"), read_yolo_export),
}


def list_samples(
    source: DataSource, task: str | None, errors: ErrorCollector
) -> tuple[list[Sample], Listing]:
    """Return the samples of `source` for one task, and the `Listing` that was read.

    If `task` is None, the task is segmentation if the data has annotations, and otherwise
    classification. Non-fatal errors are added to `errors`.
    """
    samples, listing = (
        _list_file_samples(source, task)
        if source.root.is_file()
        else _list_directory_samples(source, task)
    )
    if not listing.document:
        warn_about_unused_images(samples, listing)
    tables = read_metadata_tables(samples, listing)
    groups, unmatched_rows = collect_listed_groups(samples, tables, listing)
    samples = append_identifiers(apply_split_lists(samples, tables, groups, listing), groups)
    samples = drop_multi_label_frames(_resolve_task(samples, listing), listing)
    if listing.task == SEGMENTATION:
        check_shapes(samples, listing)
    if source.negatives and listing.task == SEGMENTATION:
        listed_negatives = {sample.image for sample in samples if sample.annotation is None}
        negatives = [
            sample for sample in read_negatives(listing) if sample.image not in listed_negatives
        ]
        samples += apply_unmatched_rows(negatives, unmatched_rows)
    elif source.negatives:
        listing.warnings.append(
            "Not using --negatives: DATA is read for classification, not segmentation."
        )
    require_unique_names(samples, listing)
    samples = assign_groups(samples, listing)
    errors.add_messages(listing.errors.messages)
    return samples, listing


def _get_file_reader(file: Path | None) -> Reader | None:
    return _FILE_READERS.get(file.suffix.lower()) if file else None


def _list_file_samples(source: DataSource, task: str | None) -> tuple[list[Sample], Listing]:
    path = source.root.absolute()
    if not (reader := _get_file_reader(path)):
        raise UserError(
            f"{path}: DATA must be a directory or a manifest. Extract it, or save it as CSV."
        )
    root = path.parent
    if reader is read_tool_export and parse_directory_role(root.name)[0]:
        root = root.parent  # As for annotations/instances.json.
    listing = Listing(source, task, ErrorCollector(), root, path)
    samples = reader(listing)
    if not samples and not listing.errors.messages:
        raise UserError("\n".join([f"{path}: names no annotated image.", *listing.warnings]))
    return samples or [], listing


def _list_directory_samples(source: DataSource, task: str | None) -> tuple[list[Sample], Listing]:
    """Return the samples and `Listing` from the first reader that matches `source`.

    Wrapper directories below `source.root` are searched recursively.
    """
    if not source.root.is_dir():
        raise messages.make_missing_data_error(source.root, task)
    listing = Listing(source, task, ErrorCollector(), source.root.absolute())
    while (nested_listing := _get_nested_listing(listing)) and not _has_data_files(listing):
        listing = nested_listing
    readers = (read_mask_directories,) if source.images and source.masks else READERS
    candidate: Listing | None = listing
    while candidate:
        for reader in readers:
            samples = reader(candidate)
            if samples or (samples is not None and candidate.errors.messages):
                return samples, candidate
            candidate.errors = ErrorCollector()
        candidate = _get_nested_listing(candidate)
    listing.errors.add_messages(listing.parse_errors)
    listing.errors.raise_if_any()
    raise messages.make_unknown_layout_error(listing)


def _get_nested_listing(listing: Listing) -> Listing | None:
    """Return a `Listing` of the only subdirectory of `listing.root`, or None.

    The result is None unless the root is a wrapper directory, which extracting an archive often
    creates.
    """
    children = listing.list_subdirectories(listing.root)
    if (
        len(children) != 1
        or parse_split_name(children[0].name)
        or parse_split_name(listing.root.name)
    ):
        return None
    return (
        replace(listing, root=children[0], errors=ErrorCollector())
        if children[0] in listing.tree
        else None
    )


def _has_data_files(listing: Listing) -> bool:
    """Return whether `listing.root` directly contains an image, annotation, table or split list."""
    suffixes = (*IMAGE_SUFFIXES, *_FILE_READERS.keys() - {".txt"})
    names = (name.lower() for name in listing.tree[listing.root])
    return any(
        name.endswith(suffixes) or parse_split_name(name.removesuffix(".txt")) for name in names
    )


def _resolve_task(samples: list[Sample], listing: Listing) -> list[Sample]:
    """Set and validate `listing.task`; return `samples` with only that task's ground truth."""
    has_annotations = any(sample.annotation or sample.label is None for sample in samples)
    has_labels = all(sample.label is not None for sample in samples)
    listing.task = listing.task or (
        SEGMENTATION if has_annotations or not samples else CLASSIFICATION
    )
    data_path = listing.document or listing.root
    if listing.task == CLASSIFICATION and not has_labels:
        raise UserError(
            f"{data_path}: has images and masks, not classes. Use a segmentation config."
        )
    if listing.task == SEGMENTATION and samples and not has_annotations:
        raise UserError(
            f"{data_path}: has classes, but no images/ and masks/ or other outlines. Use a "
            "classification config, name the directories with --images and --masks, or write a "
            "manifest."
        )
    if listing.task == CLASSIFICATION:
        return [
            replace(sample, annotation=None) if sample.annotation else sample for sample in samples
        ]
    return [
        replace(sample, label=None, finding=sample.label) if sample.label else sample
        for sample in samples
    ]
