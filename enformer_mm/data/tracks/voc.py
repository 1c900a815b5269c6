"""The reader of box tracks stored as one VOC XML file per frame, as in REAL-Colon."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from xml.etree import ElementTree

from enformer_mm.data.tracks.boxes import (
    TrackedBox,
    Tracks,
    require_file_within_limit,
    validate_edges,
    wrap_track_errors,
)
from enformer_mm.errors import UserError
from enformer_mm.files.directories import walk_files
from enformer_mm.files.parallel import show_progress
from enformer_mm.files.special_files import require_file_contents

_VOC_FORMAT = "VOC XML in which each object has a bndbox, and a unique_id or trackid"


def index_files_by_number(directory: Path, suffixes: Collection[str]) -> dict[int, Path]:
    """Return a dict of the paths under `directory` with `suffixes`, keyed by frame number.

    The frame number is the last integer in the stem: 7 for both `001-002_7.jpg` and
    `001-002_7.0.jpg`.
    """
    files: dict[int, Path] = {}
    for path in walk_files(directory):
        if path.suffix.lower() in suffixes:
            if not (number := re.search(r"(\d+)(?:\.0+)?\D*$", path.stem)):
                raise UserError(
                    f"{path}: its name has no frame number. Move it out of {directory}."
                )
            if files.setdefault(int(number[1]), path) != path:
                raise UserError(f"{files[int(number[1])]} and {path} are one frame. Keep one.")
    return files


def read_voc(directory: Path, files: Mapping[int, Path], first: int) -> Tracks:
    """Return the `Tracks` in the VOC XML `files`. `first` is the file number of frame 0."""
    if not files:
        raise UserError(
            f"{directory}: contains no .xml files. Expected {_VOC_FORMAT}, for each frame."
        )
    tracks = Tracks(directory)
    for number, path in show_progress(files.items(), f"Reading {directory.name}"):
        with wrap_track_errors(path, _VOC_FORMAT):
            require_file_contents(path)
            require_file_within_limit(path, path.stat().st_size)
            root = ElementTree.fromstring(path.read_bytes())
            size = tuple(
                int(float(root.findtext(f"size/{dimension}") or 0))
                for dimension in ("width", "height")
            )
            tracks.size = (size[0], size[1]) if all(size) else tracks.size
            tracks.boxes += [
                _parse_object(element, number - first) for element in root.iterfind("object")
            ]
    # If polyp-free frames have files too, a frame without a file is unannotated.
    tracks.empty_frames = {n - first for n in files} - {box.frame for box in tracks.boxes}
    if tracks.empty_frames:
        numbers = range(min(files) - first, max(files) - first + 1)
        tracks.frames = numbers if len(numbers) == len(files) else {n - first for n in files}
    return tracks


def _parse_object(element: ElementTree.Element, frame: int) -> TrackedBox:
    if not (
        track_id := (element.findtext("unique_id") or element.findtext("trackid") or "").strip()
    ):
        raise ValueError("an object has no id, which identifies its polyp")
    left, right, top, bottom = (
        float(element.findtext(f"bndbox/{side}", "")) for side in ("xmin", "xmax", "ymin", "ymax")
    )
    box = validate_edges(min(left, right), min(top, bottom), max(left, right), max(top, bottom))
    label, is_difficult = element.findtext("name", "").strip(), element.findtext("difficult") == "1"
    return TrackedBox(frame, track_id, box, label or None, is_difficult)
