"""The manifest layout: the table that `check` writes, or any table of images and labels."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from enformer_mm.data.annotations import documents, yolo
from enformer_mm.data.annotations.base import Annotation
from enformer_mm.data.class_names import normalize_class_name
from enformer_mm.data.layouts.columns import (
    TABLE_SUFFIXES,
    Row,
    get_identifiers,
    get_unrecognised_cells,
    read_columns,
)
from enformer_mm.data.layouts.image_index import ImageIndex
from enformer_mm.data.layouts.listing import Listing
from enformer_mm.data.layouts.one_hot import read_one_hot_rows
from enformer_mm.data.layouts.sample_paths import count_common_components, get_image_stem
from enformer_mm.data.layouts.tool_exports import find_entry_image
from enformer_mm.data.naming import find_split_in_name, is_group_name, parse_split_name
from enformer_mm.data.samples import Sample
from enformer_mm.errors import UserError, format_truncated_list
from enformer_mm.files.dicom import split_frame_index
from enformer_mm.files.directories import IMAGE_SUFFIXES
from enformer_mm.files.text import normalize_unicode
from enformer_mm.files.workbooks import is_workbook

NO_POLYP = "none"
_PREFERRED_TABLE_STEMS = ("manifest", "labels", "metadata")
_UNSAFE_NAME = re.compile(r"^[/\\]|(^|[/\\])\.\.?($|[/\\])|\0")


def read_manifest(listing: Listing) -> list[Sample] | None:
    """Return a sample per manifest row, or None if `listing` has no usable manifest.

    DATA is either the manifest file or a directory that contains one manifest, or one per split.
    """
    paths = [listing.document] if listing.document else _find_manifests(listing)
    rows = read_one_hot_rows(listing) or [
        row if len(paths) == 1 else {"split": find_split_in_name(path.stem) or "", **row}
        for path in paths
        for row in read_columns(path)
    ]
    if not rows:
        return None
    listing.handled_files.update(listing.iter_files(TABLE_SUFFIXES) if not listing.document else ())
    samples = _ManifestReader(listing, rows).read_samples()
    if not listing.document and (not samples or _is_redundant_table(samples, rows, listing)):
        listing.warnings += listing.errors.messages[:1]
        return None
    _warn_about_unused_columns(rows, listing)
    if classes := {row["classes"] for row in rows if row.get("classes")}:
        if len(classes) > 1:
            raise UserError(f"{rows[0]['file']}: its rows differ in `classes`. Use one value.")
        listing.source = replace(listing.source, classes=listing.source.classes or classes.pop())
    return samples


def get_default_names(images: list[Path], set_names: list[str]) -> list[str]:
    """Return a default sample name for each of `images`, whose sets are `set_names`.

    The name is the path relative to the common directory of the set, without the suffix.
    """
    directories_by_set = defaultdict(set)
    for image, set_name in zip(images, set_names, strict=True):
        directories_by_set[set_name].add(image.parts[:-1])
    common_depths = {
        set_name: count_common_components(directories)
        for set_name, directories in directories_by_set.items()
    }
    return [
        normalize_unicode(
            "/".join([*image.parts[common_depths[set_name] : -1], get_image_stem(image)])
        )
        for image, set_name in zip(images, set_names, strict=True)
    ]


def _find_manifests(listing: Listing) -> list[Path]:
    """Return the paths of the tables in `listing.root` that have a label or mask column.

    The result has at most one table, or one per split. Raise `UserError` if the choice of table is
    ambiguous.
    """

    def has_target_column(path: Path) -> bool:
        try:
            return not {"label", "mask"}.isdisjoint(next(read_columns(path), {}))
        except UserError:
            return False

    names = [name for name in listing.tree[listing.root] if name.lower().endswith(TABLE_SUFFIXES)]
    paths = [listing.root / name for name in names if has_target_column(listing.root / name)]
    if text_tables := [path for path in paths if not is_workbook(path)]:
        paths = text_tables
    elif len(listing.list_subdirectories(listing.root)) > 1:
        # A workbook of clinical notes must not override class directories.
        paths = [
            path
            for path in paths
            if path.stem.lower() in _PREFERRED_TABLE_STEMS or "mask" in next(read_columns(path))
        ]
    splits = [find_split_in_name(path.stem) for path in paths]
    if len(paths) < 2 or (all(splits) and len(set(splits)) == len(splits)):
        return paths
    preferred_paths = [path for path in paths if path.stem.lower() in _PREFERRED_TABLE_STEMS]
    if len(preferred_paths) == 1:
        return preferred_paths
    raise UserError(
        f"{listing.root}: has several tables of labels ({format_truncated_list(paths)}). Pass one "
        "as DATA."
    )


def _warn_about_unused_columns(rows: list[Row], listing: Listing) -> None:
    """Add a warning to `listing` for unrecognised columns of `rows` that may be patient IDs.

    A column is reported if its distinct value count is greater than 2 and less than `len(rows)`.
    """
    columns = defaultdict(set)
    for row in rows:
        for heading, value in get_unrecognised_cells(row).items():
            columns[heading].add(value)
    candidate_headings = [
        heading for heading, values in columns.items() if 2 < len(values) < len(rows)
    ]
    if candidate_headings and not listing.source.group_by:
        listing.warnings.append(
            f"{rows[0]['file']}: has no patient column, and does not use "
            f"{format_truncated_list(candidate_headings, 10)}. If one of those identifies the "
            "patient, exam or video, rename it to patient."
        )


def _is_redundant_table(samples: list[Sample], rows: list[Row], listing: Listing) -> bool:
    """Return whether `rows` only duplicate the class directory names of `samples`.

    Add an error to `listing.errors` for each label that conflicts with its directory. If the table
    is redundant, the class directories are read instead, since they include any image it omits.
    """
    labels = {sample.label for sample in samples}
    for sample in samples:
        if sample.label != sample.image.parent.name in labels:
            listing.errors.add_message(
                f"{sample.image}: its directory and {rows[0]['file']} assign it different classes. "
                "Correct one, or pass the table as DATA."
            )
    has_extra_columns = any(
        row.get("split") or any(dict(get_identifiers(row)).values()) for row in rows
    )
    return not has_extra_columns and all(
        sample.label == sample.image.parent.name for sample in samples
    )


class _ManifestReader:
    """A converter from table rows to samples that reads each annotation file once."""

    def __init__(self, listing: Listing, rows: list[Row]) -> None:
        self.listing, self.errors, self.rows = listing, listing.errors, rows
        self._resolve_class_names = yolo.create_class_name_resolver()
        self._documents: dict[Path, dict[Path, Annotation | None]] = {}
        self._images: dict[Path, list[Path]] = defaultdict(list)
        """The images that each annotation file annotates."""

    def read_samples(self) -> list[Sample]:
        """Return a sample per distinct row; add an error to `self.errors` per invalid row."""
        rows = self.rows
        resolved_rows = list(self._iter_resolved_rows(rows))
        samples_by_key: dict[tuple[str, Path, str | None], Sample] = {}
        explicit_names = []
        for row, image, mask in resolved_rows:
            with self.errors.collect_errors():
                sample = self._create_sample(row, image, mask)
                first_sample = samples_by_key.setdefault(
                    (sample.set_name, image, sample.label), sample
                )
                if first_sample is sample:
                    explicit_names.append(row.get("name"))
                elif first_sample != sample or first_sample.identifiers != sample.identifiers:
                    # Identical rows are allowed, since a table often has one row per box.
                    raise UserError(
                        f"{_format_row_location(row)}: contradicts an earlier row for the same "
                        "image."
                    )
        samples = list(samples_by_key.values())
        default_names = get_default_names(
            [sample.image for sample in samples], [sample.set_name for sample in samples]
        )
        samples = [
            replace(sample, name=explicit_name or default_name)
            for sample, explicit_name, default_name in zip(
                samples, explicit_names, default_names, strict=True
            )
        ]
        if "group" not in dict(get_identifiers(rows[0])):
            samples = [
                replace(sample, group=_find_recording_directory(sample) or sample.group)
                for sample in samples
            ]
        self._require_consistent_identifier_case(samples, rows[0]["file"])
        if any(sample.split == "test" for sample in samples) and "set" not in rows[0]:
            samples = [
                sample if sample.split else replace(sample, split="train", set_name="train")
                for sample in samples
            ]
        return samples

    def _iter_resolved_rows(self, rows: list[Row]) -> Iterator[tuple[Row, Path, Path | None]]:
        """Yield (row, image path, mask path or None) for each of `rows` with a mask or label."""
        if not (annotated_rows := [row for row in rows if row.get("mask") or row.get("label")]):
            raise UserError(
                f"{rows[0]['file']}: no row has a `mask` or a `label`. Add either column."
            )
        if any(row.get("mask") for row in annotated_rows) and self.listing.task != "classification":
            annotated_rows = [row for row in annotated_rows if row.get("mask")]
        elif any(row.get("label") for row in annotated_rows):
            annotated_rows = [row for row in annotated_rows if row.get("label")]
        if self.listing.document and len(annotated_rows) < len(rows):
            self.listing.warnings.append(
                f"Not using {len(rows) - len(annotated_rows)} rows with no annotation. For a frame "
                f"with no polyp, write {NO_POLYP} as its mask."
            )
        for row in annotated_rows:
            with self.errors.collect_errors():
                image, mask_reference = self._resolve_image(row), row.get("mask") or NO_POLYP
                mask = (
                    None
                    if mask_reference.lower() == NO_POLYP
                    else self._resolve_path(mask_reference)
                )
                if mask and mask.name.lower().endswith(documents.SUFFIXES):
                    self._images[mask].append(image)
                yield row, image, mask

    def _create_sample(self, row: Row, image: Path, mask: Path | None) -> Sample:
        split_cell, set_name = row.get("split", ""), row.get("set", "")
        if split_cell and not parse_split_name(split_cell):
            raise UserError(
                f"{_format_row_location(row)}: its split is not train, val or test ({split_cell})."
            )
        split = parse_split_name(split_cell if "split" in row else set_name)
        set_name = set_name or split or self.listing.get_set_name(self.listing.root)
        if (
            _UNSAFE_NAME.search(row.get("name", ""))
            or _UNSAFE_NAME.search(set_name)
            or "/" in set_name
        ):
            raise UserError(
                f"{_format_row_location(row)}: its set or name is not a safe file name. Use a "
                "relative name without . or .. components, and a set without /."
            )
        file, frame = split_frame_index(image)
        group = None if frame is None else get_image_stem(file)
        label = row.get("label") or None
        key = normalize_class_name(image.parent.name)
        if label and normalize_class_name(label) == key and not self.listing.document:
            label = image.parent.name
        annotation = self._get_annotation(mask, image) if mask else None
        identifiers = get_identifiers(row)
        return Sample("", set_name, image, annotation, label, group, split, identifiers=identifiers)

    def _resolve_path(self, reference: str) -> Path:
        path = os.path.expanduser(reference.replace("\\", "/"))  # noqa: PTH111 - Path's may raise
        return Path(path) if path.startswith("/") else self.listing.root / path

    def _resolve_image(self, row: Row) -> Path:
        path = self._resolve_path(row["image"])
        if os.path.isfile(split_frame_index(path)[0]):  # noqa: PTH113 - Path's raises for a long name
            return path
        if image := self._image_index.find_image(row["image"], Path(row["file"]), row.get("label")):
            return image
        raise UserError(
            f"{_format_row_location(row)}: no such image ({row['image']}). Paths are relative to "
            "the table's directory."
        )

    @cached_property
    def _image_index(self) -> ImageIndex:
        """An index of the images below the root, for resolving file names without a directory."""
        masks = {self._resolve_path(row["mask"]) for row in self.rows if row.get("mask")}
        return ImageIndex(
            path for path in self.listing.iter_files(IMAGE_SUFFIXES) if path not in masks
        )

    def _get_annotation(self, path: Path, image: Path) -> Annotation | None:
        if path.name.lower().endswith(".txt"):
            return yolo.YoloFile(path, self._resolve_class_names(path.absolute().parent))
        if path not in self._images:
            return self.listing.get_mask_file(path)
        if path not in self._documents:
            self._documents[path] = {}
            self._documents[path] = self._read_annotations(path)
        if image not in self._documents[path]:
            raise UserError(f"{path}: has no annotation of its image ({image}). Correct the row.")
        return self._documents[path][image]

    def _read_annotations(self, path: Path) -> dict[Path, Annotation | None]:
        """Return the annotations in the file at `path` as a dict keyed by image path."""
        entries, images = documents.read_document(path) or [], self._images[path]
        if len(entries) == len(images) == 1:
            return {images[0]: entries[0].annotation}
        index = ImageIndex(images)
        matches = [(image, entry) for entry in entries if (image := find_entry_image(entry, index))]
        # If rows were deleted, an entry can match an image of the same name in another directory.
        # The entry whose path matches exactly is sorted last, so it takes precedence.
        matches.sort(
            key=lambda match: match[0].as_posix().endswith(match[1].image.replace("\\", "/"))
        )
        return {image: entry.annotation for image, entry in matches}

    def _require_consistent_identifier_case(self, samples: list[Sample], file: str) -> None:
        case_variants = defaultdict(list)
        for heading, value in sorted({cell for sample in samples for cell in sample.identifiers}):
            case_variants[heading, value.casefold()].append(value)
        self.errors.add_messages(
            f"{file}: spells one group in several ways ({', '.join(values)}). Keep one."
            for values in case_variants.values()
            if len(values) > 1
        )


def _find_recording_directory(sample: Sample) -> str | None:
    """Return the first directory in `sample.name` that satisfies `is_group_name`, or None.

    A manifest may combine multiple datasets, so a directory name need not be a patient ID.
    """
    directories = (name for name in sample.name.split("/")[:-1] if name != sample.label)
    return next(filter(is_group_name, directories), None)


def _format_row_location(row: Row) -> str:
    return f"{row['file']}, line {row['line']}"
