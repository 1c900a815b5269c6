"""Box tracks in "CVAT for video" XML."""

import math
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from enformer_mm.data.tracks.boxes import (
    MAX_FRAMES,
    Edges,
    TrackedBox,
    Tracks,
    parse_frame_number,
    validate_edges,
    wrap_track_errors,
)


def read_cvat(path: Path, contents: bytes) -> Tracks:
    """Return the `Tracks` in `contents`, the XML export of one CVAT task or job at `path`."""
    with wrap_track_errors(path, 'one task or job, exported as "CVAT for video"'):
        root = ElementTree.fromstring(contents)
        if root.tag != "annotations" or root.find("image") is not None:
            raise ValueError("it has no tracks, which identify each polyp")
        if len(root.findall("meta//task")) > 1:
            raise ValueError("it contains a project of several videos")
        step_match = re.search(r"step\s*=\s*(\d+)", root.findtext("meta//frame_filter") or "")
        start_frame = int(root.findtext("meta//start_frame") or 0)
        stop_frame = int(root.findtext("meta//stop_frame") or MAX_FRAMES)
        tracks = Tracks(
            path, frames=range(start_frame, stop_frame + 1, int(step_match[1]) if step_match else 1)
        )
        if (size := root.find("meta//original_size")) is not None:
            tracks.size = int(size.findtext("width", "")), int(size.findtext("height", ""))
        for track in root.iterfind("track"):
            track_id, label = track.attrib["id"], track.get("label")
            tracks.boxes += [
                TrackedBox(frame, track_id, box, label)
                for frame, box in _iter_track_boxes(track)
                if frame in tracks.frames
            ]
            if len(tracks.boxes) > MAX_FRAMES:
                raise ValueError(f"it has over {MAX_FRAMES} boxes")
    return tracks


def _iter_track_boxes(track: ElementTree.Element) -> Iterator[tuple[int, Edges]]:
    """Yield the frame number and edges of each visible shape in `track`.

    Exports list every frame. If a file has only keyframes, the frames between them are interpolated
    linearly, as in CVAT.
    """
    shapes = {
        parse_frame_number(shape.attrib["frame"]): shape
        for shape in track
        if shape.tag != "attribute"
    }
    for frame, next_frame in pairwise([*sorted(shapes), None]):
        if frame is not None and shapes[frame].get("outside") != "1":
            box = _compute_bounds(shapes[frame])
            yield frame, box
            if next_frame is not None and next_frame > frame + 1:
                interpolated = np.linspace(
                    box, _compute_bounds(shapes[next_frame]), next_frame - frame + 1
                )
                yield from enumerate(map(tuple, interpolated[1:-1].tolist()), start=frame + 1)


def _compute_bounds(shape: ElementTree.Element) -> Edges:
    """Return the axis-aligned bounding box of the CVAT element `shape`, which may be rotated."""

    def parse_attributes(*names: str) -> list[float]:
        return [float(shape.attrib[name]) for name in names]

    angle = math.radians(float(shape.get("rotation") or 0))
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    if shape.tag == "box":
        left, top, right, bottom = validate_edges(*parse_attributes("xtl", "ytl", "xbr", "ybr"))
        radius_x, radius_y = (right - left) / 2, (bottom - top) / 2
        x, y = left + radius_x, top + radius_y
        half_width, half_height = radius_x * cos + radius_y * sin, radius_x * sin + radius_y * cos
    elif shape.tag == "ellipse":
        x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
        half_width = math.hypot(radius_x * cos, radius_y * sin)
        half_height = math.hypot(radius_x * sin, radius_y * cos)
    elif shape.tag == "mask":
        left, top, width, height = parse_attributes("left", "top", "width", "height")
        return validate_edges(left, top, left + width, top + height)
    else:
        points = np.array(re.split("[,;]", shape.attrib["points"]), float).reshape(-1, 2)
        return validate_edges(*points.min(axis=0).tolist(), *points.max(axis=0).tolist())
    return validate_edges(x - half_width, y - half_height, x + half_width, y + half_height)
