"""Discovery of the input files of `predict` and `explain`, each with a unique output name."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files import dicom
from enformer_mm.files.directories import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, walk_files
from enformer_mm.files.special_files import require_regular_file
from enformer_mm.files.video.sources import DicomFrameSource, VideoSource

# A file with one of these is a video even if it cannot be decoded, so that the error is reported.
_VIDEO_SUFFIXES = frozenset(
    {".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf"}
    | {".ts", ".vob", ".webm", ".wmv"}
)
_IMAGE_FILE_SUFFIXES = IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES
# Not probed: annotation files are numerous, and FFmpeg would decode text as a terminal video.
_TEXT_SUFFIXES = frozenset({".csv", ".json", ".txt", ".xml"})
_KNOWN_SUFFIXES = _VIDEO_SUFFIXES | _IMAGE_FILE_SUFFIXES | _TEXT_SUFFIXES
_MAX_LISTED_FILES = 10
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputFile:
    """An image or a video to process, with the unique `name` of its outputs."""

    path: Path
    name: str
    is_video: bool = False


def is_video(path: Path) -> bool:
    """Return whether `path` is a video, by its suffix or else by probing its contents."""
    if path.is_file() and dicom.is_dicom(path):
        with suppress(UserError):  # Reading it as an image will report the error.
            return (header := dicom.read_header(path)).is_video or header.frame_count > 1
        return False
    if (suffix := path.suffix.lower()) in _KNOWN_SUFFIXES:
        return suffix in _VIDEO_SUFFIXES
    from enformer_mm.files.video.reading import contains_video

    return path.is_file() and contains_video(path)


def open_video(path: Path) -> VideoSource:
    """Return the frame source for the video file or multi-frame DICOM file at `path`."""
    from enformer_mm.files.video.reading import VideoFile

    if not dicom.is_dicom(path):
        return VideoFile(path)
    if (header := dicom.read_header(path)).is_video:
        return VideoFile(path, partial(dicom.open_video_stream, path), header.fps)
    return DicomFrameSource(path, header)


def _is_image_file(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_FILE_SUFFIXES or (path.is_file() and dicom.is_dicom(path))


def find_inputs(paths: Iterable[Path], errors: ErrorCollector) -> list[InputFile]:
    """Return the images and videos at or below `paths`, recording invalid paths in `errors`.

    `InputFile.name` is derived from the path relative to the input directory, or from the stem for
    a file listed in `paths`. Name collisions are resolved by prepending parent directories.
    """
    depths: dict[Path, int] = {}
    is_video_cached = cache(is_video)
    for input_path in paths:
        path = Path(os.path.abspath(input_path))  # noqa: PTH100 - `resolve` would rename links
        if path.is_dir():
            is_supported = {
                file: _is_image_file(file) or is_video_cached(file) for file in walk_files(path)
            }
            depths.update(
                (file, len(file.parts) - len(path.parts))
                for file in is_supported
                if is_supported[file]
            )
            if not any(is_supported.values()):
                errors.add_message(f"{input_path}: holds no images or videos.")
            _warn_of_skipped_files(path, [file for file in is_supported if not is_supported[file]])
        elif path.exists():
            depths.setdefault(path, 1)
        else:
            errors.add_message(f"{input_path}: no such file or directory.")
    for path in list(depths):
        try:
            require_regular_file(path)
        except UserError as error:
            errors.add_message(str(error))
            del depths[path]
    return [
        InputFile(path, name, is_video_cached(path))
        for path, name in _assign_output_names(depths).items()
    ]


def _warn_of_skipped_files(directory: Path, files: Sequence[Path]) -> None:
    """Log a warning that lists the `files` skipped in `directory`, round-robin by suffix."""
    suffix_counts: Counter[str] = Counter()
    ranks = {}
    for file in files:
        suffix_counts[file.suffix] += 1
        ranks[str(file.relative_to(directory))] = suffix_counts[file.suffix]
    listed_names = sorted(ranks, key=ranks.__getitem__)[
        : max(_MAX_LISTED_FILES, min(len(suffix_counts), 3 * _MAX_LISTED_FILES))
    ]
    remainder = (
        f" and {len(files) - len(listed_names)} more" if len(files) > len(listed_names) else ""
    )
    if files:
        _log.warning(
            f"{directory}: left out {', '.join(listed_names)}{remainder}: no image or video."
        )


def _assign_output_names(depths: dict[Path, int]) -> dict[Path, str]:
    """Return a dict of unique output names, keyed by the paths in `depths`.

    Each name has at least the last `depths[path]` components of its path.
    """
    stem_counts = Counter(str(path.with_suffix("")).casefold() for path in depths)

    def format_name(path: Path) -> str:
        is_stem_shared = stem_counts[str(path.with_suffix("")).casefold()] > 1
        stem = (
            path.name if is_stem_shared or path.suffix[1:].isdigit() else path.stem
        )  # A DICOM UID.
        return "/".join([*path.parts[1:][-depths[path] : -1], stem])

    while True:
        name_counts = Counter(format_name(path).casefold() for path in depths)
        colliding_paths = [path for path in depths if name_counts[format_name(path).casefold()] > 1]
        if not (
            extendable_paths := [
                path for path in colliding_paths if depths[path] < len(path.parts) - 1
            ]
        ):
            break
        for path in extendable_paths:
            depths[path] += 1
    # Names that still collide differ only by letter case, which some file systems ignore.
    number_suffixes = {path: f"-{number}" for number, path in enumerate(colliding_paths, start=1)}
    return {path: format_name(path) + number_suffixes.get(path, "") for path in depths}
