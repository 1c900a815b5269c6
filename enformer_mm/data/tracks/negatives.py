"""The check that a video in `--negatives` has no annotated polyp, in any format."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from enformer_mm.data.label_map import BACKGROUND, IGNORED, Label, LabelMap
from enformer_mm.data.tracks.boxes import MAX_BYTES
from enformer_mm.data.tracks.layouts import BOXES_SUFFIX, VideoLocation
from enformer_mm.errors import UserError
from enformer_mm.files.directories import walk_files
from enformer_mm.files.text import read_bytes

_ANNOTATION_SUFFIXES = (".json", ".txt", ".xml")
_SHAPE = re.compile(
    rb"<(box|polygon|polyline|points|ellipse|mask|bndbox)[\s>]"  # CVAT and VOC.
    rb'|"(bbox|points|sequence)"\s*:\s*\[\s*[^\]\s]'  # COCO, Datumaro and Label Studio.
    rb"|^(\xef\xbb\xbf)?\d+([,; \t]+-?\d[\d.]*){4}",  # MOT and YOLO.
    re.MULTILINE,
)


def require_no_polyps(video: VideoLocation, classes: str | None) -> None:
    """Raise a `UserError` if annotations of `video` have a shape that may be a polyp.

    Args:
        video: The paths of a video in `--negatives` and of its annotation files.
        classes: The value of `--classes`, which may assign labels to background or ignore.
    """
    for path in _list_annotation_paths(video):
        try:
            boxes = replace(video, sources=[path]).read_tracks().boxes
        except UserError:
            if path.name.lower().endswith(BOXES_SUFFIX):
                raise
            # Notes may share the video's name; shapes without track ids are still annotations.
            label_names = (
                {None} if any(map(_SHAPE.search, _iter_contents(path))) else set[str | None]()
            )
        else:
            label_names = {box.label for box in boxes if not box.is_ignored}
        label_map = (
            LabelMap.from_option(classes, sorted(filter(None, label_names)))
            if classes
            else LabelMap()
        )
        if any(
            not name or label_map.get_class(Label(name)) not in (BACKGROUND, IGNORED)
            for name in label_names
        ):
            raise UserError(
                f"{video.path}: has polyp boxes in {path}. Move it out of --negatives. For a "
                f"label that is not a polyp, add {BACKGROUND}=LABEL to --classes."
            )


def _list_annotation_paths(video: VideoLocation) -> list[Path]:
    """Return the paths in `video.sources`, plus the sibling `<stem>.json` if it exists."""
    json_path = video.path.with_name(f"{video.stem}.json")
    return [*video.sources, json_path] if json_path.is_file() else video.sources


def _iter_contents(path: Path) -> Iterator[bytes]:
    """Yield the bytes of each annotation file in the file, archive or directory at `path`."""
    if path.is_dir():
        files = (file for file in walk_files(path) if file.suffix.lower() in _ANNOTATION_SUFFIXES)
        yield from map(read_bytes, files)
    elif path.is_file() and zipfile.is_zipfile(path):
        with suppress(zipfile.BadZipFile, RuntimeError), zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if name.lower().endswith(_ANNOTATION_SUFFIXES):
                    with archive.open(name) as member:
                        yield member.read(MAX_BYTES)
    else:
        yield read_bytes(path)
