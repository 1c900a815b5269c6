"""The mapping of a MOT export's frame numbers to its video's, from the file names in `img1/`.

CVAT numbers the exported frames 1, 2, 3 in `gt.txt`, whatever the task's start, step or job.
"""

import re
import zipfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePath

from enformer_mm.data.tracks.boxes import Tracks
from enformer_mm.errors import UserError
from enformer_mm.files.directories import IMAGE_SUFFIXES, list_files

_IMAGE_DIRECTORY = "img1"
_EXPORT_HINT = 'Export it as "CVAT for video", which keeps the frame numbers of the video.'


def map_mot_frames(tracks: Tracks, count_frames: Callable[[], int] | None) -> Tracks:
    """Return `tracks` with video frame numbers, and `frames` restricted to the exported frames.

    Args:
        tracks: The tracks parsed from a MOT file, with zero-based indices of the exported frames.
        count_frames: A callable that returns the video's frame count, or None if the image sequence
            in `img1/` is the video source.
    """
    stems = _list_image_stems(tracks.path)
    if stems and all(re.fullmatch(r"frame_\d+", stem) for stem in stems):
        frame_numbers = sorted({int(stem.removeprefix("frame_")) for stem in stems})
        if count_frames is None:
            frame_numbers = [number - frame_numbers[0] for number in frame_numbers]
        if any(box.frame >= len(frame_numbers) for box in tracks.boxes):
            raise UserError(
                f"{tracks.path}: has boxes beyond the {len(frame_numbers)} frames in its "
                f"{_IMAGE_DIRECTORY}/. {_EXPORT_HINT}"
            )
        boxes = [box._replace(frame=frame_numbers[box.frame]) for box in tracks.boxes]
        return replace(tracks, boxes=boxes, frames=set(frame_numbers))
    if stems and count_frames and len(stems) < (frame_count := count_frames()):
        raise UserError(
            f"{tracks.path}: its {_IMAGE_DIRECTORY}/ has {len(stems)} of the video's {frame_count} "
            f"frames, and their names have no frame numbers. {_EXPORT_HINT}"
        )
    return tracks


def _list_image_stems(path: Path) -> list[str]:
    """Return the stems of the image files in `img1/` for the MOT file or archive at `path`."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            return [
                member.stem
                for member in map(PurePath, archive.namelist())
                if member.parent.name == _IMAGE_DIRECTORY
                and member.suffix.lower() in IMAGE_SUFFIXES
                and not member.name.startswith(".")
            ]
    root = path.parent.parent if path.parent.name == "gt" else path.parent
    if path.name != "gt.txt" or not (root / _IMAGE_DIRECTORY).is_dir():
        return []
    return [image.stem for image in list_files(root / _IMAGE_DIRECTORY, IMAGE_SUFFIXES)]
