"""The YOLO layout: images/ beside labels/, and a data.yaml that may define the splits."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from enformer_mm.data.annotations import yolo
from enformer_mm.data.layouts.listing import Listing
from enformer_mm.data.layouts.sample_paths import AnnotatedImage, build_samples
from enformer_mm.data.naming import parse_split_name
from enformer_mm.data.samples import SPLIT_NAMES, Sample
from enformer_mm.errors import UserError
from enformer_mm.files.directories import IMAGE_SUFFIXES, list_images
from enformer_mm.files.text import read_lines, wrap_parse_errors


def read_yolo_export(listing: Listing) -> list[Sample] | None:
    """Return the samples of the YOLO dataset in `listing`, or None if the layout does not match."""
    document = listing.document
    if document and (contents := yolo.load_dataset_yaml(document)):
        dataset_yaml: tuple[Path, dict[str, Any]] | None = document, contents
    else:
        dataset_yaml = yolo.find_dataset_yaml(listing.root)
    has_names = any(name in listing.tree[listing.root] for name in yolo.NAME_LISTS)
    if not (
        dataset_yaml or has_names or any(directory.name == "labels" for directory in listing.tree)
    ):
        return None
    splits, cvat_frames = _read_splits(*dataset_yaml, listing) if dataset_yaml else ({}, set())
    yaml_names = yolo.parse_class_names(*dataset_yaml) if dataset_yaml else None
    resolve_class_names = yolo.create_class_name_resolver()
    get_class_names = cache(lambda directory: yaml_names or resolve_class_names(Path(directory)))
    label_files = {os.fspath(path): path for path in listing.iter_files([".txt"])}
    images = []
    for image, split in (splits or dict.fromkeys(listing.iter_files(IMAGE_SUFFIXES))).items():
        stem = os.fspath(image).rpartition(".")[0]
        label_stem = f"{os.sep}labels{os.sep}".join(stem.rsplit(f"{os.sep}images{os.sep}", 1))
        label_file = label_files.pop(f"{label_stem}.txt", None)
        label_file = label_file or label_files.pop(f"{stem}.txt", None)
        if not label_file and image.parent not in listing.tree:
            label_file = Path(f"{label_stem}.txt") if Path(f"{label_stem}.txt").is_file() else None
            if not label_file:
                listing.errors.add_message(
                    f"{image}: has no label file. Add one, which may be empty."
                )
        if label_file:
            directory = os.fspath(label_file).rpartition(os.sep)[0]
            images.append(
                AnnotatedImage(
                    image, yolo.YoloFile(label_file, get_class_names(directory)), None, split
                )
            )
        elif image in cvat_frames:
            images.append(AnnotatedImage(image, None, None, split))
    if not any(item.annotation for item in images):
        return None
    label_directories = (
        {item.annotation.path.parent for item in images if item.annotation}
        if label_files
        else set()
    )
    stems = {image.stem for image in listing.iter_files(IMAGE_SUFFIXES)} if label_files else set()
    listing.errors.add_messages(
        f"{path}: labels with no image. Add the image, or remove the file."
        for path in label_files.values()
        if path.parent in label_directories and "labels" in path.parts[-3:]
        and path.name not in yolo.NAME_LISTS and path.stem not in stems and _is_label_file(path)
    )  # fmt: skip
    return build_samples(images, listing)


def _is_label_file(path: Path) -> bool:
    """Return whether the text file at `path` is empty, unreadable or starts with a class index."""
    with suppress(UserError):
        return all(line.split()[0].isdecimal() for line in read_lines(path)[:1])
    return True


def _read_splits(
    path: Path, config: dict[str, Any], listing: Listing
) -> tuple[dict[Path, str | None], set[Path]]:
    """Return the splits in the dataset YAML `config`, and the image paths in CVAT frame lists.

    The splits are a dict from image path to split name or None. An image in a CVAT frame list is
    polyp-free if it has no label file. YOLO requires a `val`, so one directory is often listed for
    two splits; the validation split is then sampled from the training data.
    """
    images: dict[str, list[Path]] = {}
    cvat_frames: set[Path] = set()
    # CVAT uses the subset's name, such as `Train` or `Validation`, as the key.
    config = {parse_split_name(k) or k: v for k, v in config.items()} | config
    with wrap_parse_errors(path, "as a data.yaml"):
        references = list(_iter_split_references(config))
        prefix = os.fspath(config.get("path") or "") if references else ""
    for split, reference in references:
        if source := _resolve_reference(reference, path.parent, prefix):
            listed_images = list(_iter_listed_images(source, listing))
            images.setdefault(split, []).extend(listed_images)
            if _is_cvat_frame_list(source, config):
                cvat_frames.update(listed_images)
        else:
            listing.warnings.append(f"{path}: its {split} images, {reference}, are not there.")
    if "train" not in images and config.get("train"):
        return {}, set()  # The paths are for another layout, so the directory names decide.
    for split, other_split in (("val", "train"), ("val", "test"), ("test", "train")):
        if images.get(split) == images.get(other_split):
            images.pop(split, None)
    splits: dict[Path, str | None] = {}
    for split, split_images in images.items():
        for image in split_images:
            if (earlier_split := splits.setdefault(image, split)) != split:
                listing.errors.add_message(
                    f"{image}: {path.name} lists it for {earlier_split} and for {split}."
                )
    return dict.fromkeys(splits) if images.keys() == {"train"} else splits, cvat_frames


def _iter_split_references(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield (split, reference) for each directory or list file in the dataset YAML `config`."""
    for split in SPLIT_NAMES:
        value = config.get(split) or []
        for reference in [value] if isinstance(value, str) else value:
            if reference.lower() not in ("null", "~", "none"):
                yield split, reference


def _is_cvat_frame_list(path: Path, config: dict[str, Any]) -> bool:
    """Return whether `path` is a CVAT frame list, which includes frames without a label file."""
    return path.is_file() and (
        config.get("path") in (".", "./")
        or all(line.startswith("data/images/") for line in read_lines(path))
    )


def _resolve_reference(reference: str, base: Path, prefix: str = "") -> Path | None:
    """Return the existing path for `reference`, resolved against `base`, or None.

    References are relative to `prefix`, the YAML's `path` value, which is often a path on another
    machine. Roboflow's references start with a spurious ../.
    """
    components = reference.replace("\\", "/").split("/")
    path_suffixes = (components[start:] for start in range(len(components)))
    local_paths = (
        base.joinpath(*suffix) for suffix in path_suffixes if ".." not in suffix and any(suffix)
    )
    for candidates in (local_paths, [Path(os.path.normpath(base / prefix / reference))]):
        if match := next((path for path in candidates if path.exists()), None):
            return match
    return None


def _iter_listed_images(source: Path, listing: Listing) -> Iterator[Path]:
    """Yield the images in `source`, which is a directory or a list file."""
    if source.is_dir():
        yield from list_images(source, listing.errors).values()
        return
    for line in read_lines(source):
        if not (image := _resolve_reference(line, listing.root)):
            raise UserError(
                f"{source}: lists {line}, which is not there. Add it, or remove the line."
            )
        yield image
