"""Annotations among `--negatives`: any that marks a lesion contradicts the option."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from enformer_mm.data.annotations import documents, yolo
from enformer_mm.data.annotations.base import intern_label
from enformer_mm.data.label_map import BACKGROUND, IGNORED, POLYP, Label, LabelMap
from enformer_mm.data.layouts.columns import TABLE_SUFFIXES
from enformer_mm.data.layouts.flat_masks import list_flat_masks
from enformer_mm.data.layouts.image_index import ImageIndex
from enformer_mm.data.layouts.listing import Listing
from enformer_mm.data.layouts.negative_tables import iter_positive_rows
from enformer_mm.data.layouts.tool_exports import find_entry_image
from enformer_mm.data.naming import IMAGES, MASKS, parse_directory_role
from enformer_mm.errors import BUG_TYPES, ErrorCollector, UserError
from enformer_mm.files.directories import (
    IMAGE_SUFFIXES,
    MASK_SUFFIX_PATTERN,
    list_files,
    list_subdirectories,
    walk_files,
)
from enformer_mm.files.images import read_image_size
from enformer_mm.files.text import read_bytes, read_json, read_lines, wrap_parse_errors

_NUMBER = re.compile(r"[-+]?\d*\.?\d+(?:e[-+]?\d+)?")
_MIN_COORDINATE_COUNT = 4
_LESION_NAME = re.compile(
    r"(polyp|adenoma|lesion)s?|(adenomatous|hyperplastic|serrated)([ _-]polyps?)?", re.IGNORECASE
)


def check_negative_annotations(root: Path, listing: Listing) -> set[Path]:
    """Validate the annotations below `root` and return the set of mask paths.

    Add an error to `listing` for each annotation that marks a lesion on a frame. The caller
    excludes the masks from the frames.
    """
    checker = _NegativesChecker(root, listing)
    for path, image in dict.fromkeys(checker.iter_positive_frames()):
        listing.errors.add_message(
            f"{path}: marks a lesion on a frame of --negatives ({image}). Move the annotated "
            "frames into DATA, or correct the annotation; if its label is no lesion, select the "
            "lesions' labels with --classes."
        )
    return checker.masks


class _NegativesChecker:
    """A scanner of the masks, annotation files and tables below the `--negatives` directory."""

    def __init__(self, root: Path, listing: Listing) -> None:
        self.root, self.listing, source = root, listing, listing.source
        self.label_map = LabelMap.from_option(source.classes) if source.classes else LabelMap()
        self.resolve_class_names = yolo.create_class_name_resolver()
        tree = Listing(replace(source, negatives=None), None, ErrorCollector(), root)
        self.masks = set(self._iter_masks(tree))
        self.frames = [path for path in tree.iter_files(IMAGE_SUFFIXES) if path not in self.masks]
        self.index = ImageIndex(self.frames)
        self.files = [
            *(directory / name for directory, names in tree.tree.items() for name in names),
            *_iter_sibling_files(root),
        ]

    def iter_positive_frames(self) -> Iterator[tuple[Path, Path]]:
        """Yield (annotation path, image path) for each frame annotated with a lesion."""
        frames = set(self.frames)
        for path in self.files:
            suffix = path.suffix.lower()
            images: Iterable[Path | None] = ()
            with self.listing.errors.collect_errors():
                if path in frames:
                    is_in_class_directory = path.parent != self.root and self._is_lesion_name(
                        path.parent.name
                    )
                    images = [path] if is_in_class_directory else []
                elif suffix in IMAGE_SUFFIXES:
                    images = list(self._iter_mask_positives(path))
                elif suffix in documents.SUFFIXES:
                    images = list(self._iter_document_positives(path))
                elif suffix == ".txt":
                    images = list(self._iter_text_label_positives(path))
                elif suffix in TABLE_SUFFIXES:
                    images = list(self._iter_table_positives(path))
            yield from ((path, image) for image in images if image)

    def _iter_masks(self, tree: Listing) -> Iterator[Path]:
        """Yield the mask paths in `tree`, from mask directories and from image directories."""
        for directory, names in tree.tree.items():
            yield from (directory / name for name in list_flat_masks(names))
            children = [child for child in list_subdirectories(directory) if tree.has_images(child)]
            roles = {parse_directory_role(child.name) for child in children}
            has_frames = len(children) > 1 or bool(list_files(directory, IMAGE_SUFFIXES))
            for child in children if has_frames else ():
                role, remainder = parse_directory_role(child.name)
                # A name such as no_masks/ or seg_1/ needs a counterpart to count as masks.
                has_counterpart = not remainder or not roles.isdisjoint(
                    [(IMAGES, remainder), (None, remainder)]
                )
                if child.name == self.listing.source.masks or (role == MASKS and has_counterpart):
                    yield from tree.iter_files(IMAGE_SUFFIXES, child)

    def _iter_mask_positives(self, path: Path) -> Iterator[Path | None]:
        """Yield the image path for the mask at `path` if the mask contains a lesion.

        Yield `path` itself for a mask in `self.masks` that has no image.
        """
        image = self._find_frame(MASK_SUFFIX_PATTERN.sub("", path.stem), path)
        if image or path in self.masks:
            rasterized = self.listing.get_mask_file(path).rasterize_labels(
                self.label_map, lambda: read_image_size(path)
            )
            if any(map(self._is_lesion_label, rasterized.present_labels)):
                yield image or path

    def _iter_document_positives(self, path: Path) -> Iterator[Path | None]:
        """Yield the image path, or None, per entry with a lesion in the JSON or XML at `path`."""
        try:
            entries = documents.read_document(path)
        except UserError:
            if documents.has_annotation_marker(path):
                raise
            return
        if entries is None:
            yield from self._iter_box_positives(path)
        for entry in entries or ():
            labels = map(intern_label, entry.annotation.names if entry.annotation else ())
            if any(map(self._is_lesion_label, labels)) or any(
                map(self._is_lesion_name, entry.tags)
            ):
                yield find_entry_image(entry, self.index)

    def _iter_box_positives(self, path: Path) -> Iterator[Path | None]:
        """Yield the image path, or None, per image with a lesion bounding box in `path`.

        The file is Pascal VOC XML or Kvasir's bounding box JSON.
        """
        if path.suffix.lower() == ".xml":
            with wrap_parse_errors(path, "as Pascal VOC XML", bug_types=BUG_TYPES):
                objects = ElementTree.fromstring(read_bytes(path)).iterfind("object")
            if any(
                self._is_lesion_label(intern_label(item.findtext("name") or POLYP))
                for item in objects
            ):
                yield self._find_frame(path.stem, path)
        elif isinstance(contents := read_json(path), dict):
            for stem, record in contents.items():
                if isinstance(record, dict) and record.get("bbox"):
                    yield self._find_frame(stem, path)

    def _iter_text_label_positives(self, path: Path) -> Iterator[Path]:
        """Yield the image path for the label file at `path` once per line with a lesion shape."""
        if not (image := self._find_frame(MASK_SUFFIX_PATTERN.sub("", path.stem), path)):
            return
        class_names = dict(enumerate(self.resolve_class_names(path.parent)))
        for tokens in (line.replace(",", " ").split() for line in read_lines(path)):
            if sum(bool(_NUMBER.fullmatch(token)) for token in tokens) >= _MIN_COORDINATE_COUNT:
                is_yolo = tokens[0].isdecimal() and len(tokens) > _MIN_COORDINATE_COUNT
                name = class_names.get(int(tokens[0]), POLYP) if is_yolo else POLYP
                if self._is_lesion_label(intern_label(name)):
                    yield image

    def _iter_table_positives(self, path: Path) -> Iterator[Path | None]:
        """Yield the image path, or None, per lesion annotation in the table at `path`."""
        for image_name, mask_name in iter_positive_rows(path, self._is_lesion_name):
            image = self._find_frame(image_name, path)
            mask = path.parent / mask_name.replace("\\", "/")
            if image and mask.suffix.lower() in IMAGE_SUFFIXES and mask.is_file():
                self.masks.add(mask)
                yield from (image for _ in self._iter_mask_positives(mask))
            elif not mask_name:
                yield image

    def _find_frame(self, name: str, file: Path) -> Path | None:
        """Return the image path for `name`, None if unmatched, or `file` if it is ambiguous."""
        with suppress(UserError):
            return self.index.find_image(name if "/" in name else f"{file.parent}/{name}", file)
        return file

    def _is_lesion_label(self, label: Label) -> bool:
        """Return whether `label` is a lesion: not background, ignored or excluded by name."""
        class_name = self.label_map.get_class(label)
        if class_name is None:
            return label.name is None or label.name.casefold() == POLYP
        return class_name not in (BACKGROUND, IGNORED)

    def _is_lesion_name(self, name: str) -> bool:
        """Return whether the image-level class `name` is a lesion class, unlike `normal`."""
        if _LESION_NAME.fullmatch(name.strip()):
            return True
        label = intern_label(name)
        return (
            bool(self.label_map.rules) and self.label_map.get_class(label) in self.label_map.classes
        )


def _iter_sibling_files(root: Path) -> Iterator[Path]:
    """Yield the sibling annotation paths of `root` if it is a dataset's only image directory."""
    if parse_directory_role(root.name) != (IMAGES, ""):
        return
    siblings = [path for path in list_subdirectories(root.parent) if path != root]
    if not any(parse_directory_role(path.name)[0] == IMAGES for path in siblings):
        yield from list_files(root.parent, (*documents.SUFFIXES, *TABLE_SUFFIXES))
        for directory in siblings:
            yield from (
                walk_files(directory) if parse_directory_role(directory.name) == (MASKS, "") else ()
            )
