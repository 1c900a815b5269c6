"""Discovery of the videos below a directory, and of the file or directory with their tracks."""

import configparser
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path

from enformer_mm.data.tracks.boxes import Tracks, require_file_within_limit, wrap_track_errors
from enformer_mm.data.tracks.cvat import read_cvat
from enformer_mm.data.tracks.mot_frames import map_mot_frames
from enformer_mm.data.tracks.tables import read_boxes_csv, read_mot
from enformer_mm.data.tracks.voc import index_files_by_number, read_voc
from enformer_mm.errors import UserError
from enformer_mm.files.directories import (
    IMAGE_SUFFIXES,
    list_files,
    list_subdirectories,
    walk_files,
)
from enformer_mm.files.inputs import is_video, open_video
from enformer_mm.files.special_files import require_file_contents
from enformer_mm.files.text import decode_text, read_bytes, read_rows, read_text
from enformer_mm.files.video.sources import ImageSequence, VideoSource

BOXES_SUFFIX = ".boxes.csv"
_FRAMES_SUFFIX = "_frames"
_SIDECAR_SUFFIXES = (
    *(".xml", ".cvat.xml", ".txt", ".mot.txt", ".gt.txt", "_gt.txt", ".zip"),
    *("_annotations", "_annotation"),
)
_EXPORT_FILES = ("annotations.xml", "gt/gt.txt", "gt.txt")


@dataclass(frozen=True)
class VideoLocation:
    """The paths of one video and of its annotations."""

    path: Path
    """A video file, or a directory of frames."""
    stem: str
    open: Callable[[], VideoSource]
    sources: list[Path]
    """Every path that may contain the video's tracks."""

    def read_tracks(self) -> Tracks:
        """Return the video's `Tracks`; raise `UserError` unless `sources` has exactly one path."""
        if len(self.sources) > 1:
            raise UserError(f"{self.path}: has {' and '.join(map(str, self.sources))}. Keep one.")
        if not self.sources:
            raise UserError(
                f"{self.path}: has no {self.stem}{BOXES_SUFFIX}, and no MOT, CVAT or VOC tracks. "
                "If it shows no polyp, move it to --negatives."
            )
        (path,) = self.sources
        if path.is_dir():
            files_by_number = index_files_by_number(path, {".xml"})
            is_one_based = (
                self.path.is_file()
                and 0 not in files_by_number
                and self._count_frames() in files_by_number
            )
            return read_voc(path, files_by_number, first=int(is_one_based))
        with wrap_track_errors(path, "a readable file of tracks"):
            require_file_contents(path)
            require_file_within_limit(path, path.stat().st_size)
        if path.suffix.lower() == ".csv":
            return read_boxes_csv(path)
        return _read_track_export(path, self._count_frames if self.path.is_file() else None)

    def _count_frames(self) -> int:
        video = self.open()
        return video.frame_count or max(frame.number for frame in video.read_frames()) + 1


def find_videos(
    directory: Path, excluded: Path | None, ancestors: tuple[Path, ...] = ()
) -> Iterator[VideoLocation]:
    """Yield a `VideoLocation` for each video under `directory`, in pre-order traversal.

    Args:
        excluded: The resolved path of a directory to exclude from the traversal.
        ancestors: The resolved directories being traversed, to detect symlink loops.
    """
    if (resolved := directory.resolve()) in (*ancestors, excluded):
        return
    if (directory / "seqinfo.ini").is_file():
        yield VideoLocation(
            directory,
            directory.name,
            partial(_open_mot_sequence, directory),
            _list_export_files(directory),
        )
        return
    files, subdirectories = list_files(directory, [""]), list_subdirectories(directory)
    paths_by_name = {path.name.casefold(): path for path in (*files, *subdirectories)}
    videos = [path for path in files if is_video(path)]
    locations = [
        VideoLocation(
            path,
            path.stem,
            partial(open_video, path),
            _find_track_sources(path.stem, paths_by_name)
            or _find_track_sources(path.name, paths_by_name)
            or (_list_export_files(directory) if len(videos) == 1 else []),
        )
        for path in videos
    ]
    for path in subdirectories:
        stem = path.name.removesuffix(_FRAMES_SUFFIX)
        is_extracted = stem != path.name and not any(video.stem == stem for video in videos)
        if is_extracted and _is_real_colon_layout(
            sources := _find_track_sources(stem, paths_by_name)
        ):
            locations.append(
                VideoLocation(path, stem, partial(_open_real_colon_sequence, path, stem), sources)
            )
    yield from locations
    used_paths = {video.path for video in locations}.union(*(video.sources for video in locations))
    for path in subdirectories:
        if path not in used_paths:
            yield from find_videos(path, excluded, (*ancestors, resolved))


def _find_track_sources(stem: str, paths_by_name: dict[str, Path]) -> list[Path]:
    """Return the sibling paths that may contain the tracks of the video named `stem`."""
    stem = stem.casefold()
    if boxes_path := paths_by_name.get(stem + BOXES_SUFFIX):
        return [boxes_path]
    sidecars = [
        paths_by_name[stem + suffix]
        for suffix in _SIDECAR_SUFFIXES
        if stem + suffix in paths_by_name
    ]
    return sidecars + (_list_export_files(paths_by_name[stem]) if stem in paths_by_name else [])


def _list_export_files(directory: Path) -> list[Path]:
    return [directory / name for name in _EXPORT_FILES if (directory / name).is_file()]


def _read_track_export(path: Path, count_frames: Callable[[], int] | None) -> Tracks:
    """Return the `Tracks` in the MOT or CVAT export at `path`, which may be a ZIP archive."""
    with wrap_track_errors(path, f"an export that contains {' or '.join(_EXPORT_FILES)}"):
        name, labels = path.name, b""
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                members = {Path(member.filename).name: member for member in archive.infolist()}
                name = "annotations.xml" if "annotations.xml" in members else "gt.txt"
                selected = [members[name], *filter(None, [members.get("labels.txt")])]
                require_file_within_limit(path, sum(member.file_size for member in selected))
                contents, *label_files = map(archive.read, selected)
                labels = b"".join(label_files)
        else:
            contents = path.read_bytes()
            if name == "gt.txt" and path.with_name("labels.txt").is_file():
                labels = path.with_name("labels.txt").read_bytes()
    names = decode_text(labels, path, "error").splitlines()
    if name.lower().endswith(".xml"):
        return read_cvat(path, contents)
    return map_mot_frames(read_mot(path, contents, names), count_frames)


def _is_real_colon_layout(sources: list[Path]) -> bool:
    """Return whether a directory in `sources` has REAL-Colon's `video_info.csv` or XML tags.

    Still images with VOC boxes or masks may use the same directory names.
    """
    for directory in filter(Path.is_dir, sources):
        if directory.with_name("video_info.csv").is_file():
            return True
        first_xml_path = next(
            (path for path in walk_files(directory) if path.suffix == ".xml"), None
        )
        return first_xml_path is not None and any(
            marker in read_bytes(first_xml_path) for marker in (b"cosmoimd", b"<unique_id>")
        )
    return False


def _open_real_colon_sequence(directory: Path, name: str) -> VideoSource:
    table = directory.with_name("video_info.csv")
    with wrap_track_errors(
        table, f"REAL-Colon's table, with the unique_video_name and fps of {name}"
    ):
        header, *rows = (cells for _, cells in read_rows(table, lambda cells: "fps" in cells))
        records = [dict(zip(header, row, strict=False)) for row in rows]
        rates = {record["unique_video_name"]: record["fps"] for record in records}
        rate = _parse_frame_rate(rates[name].replace(",", "."))
    return _open_image_sequence(directory, rate, first=0)


def _open_mot_sequence(directory: Path) -> VideoSource:
    sequence_info = configparser.ConfigParser(interpolation=None)
    with wrap_track_errors(directory / "seqinfo.ini", "a [Sequence] with its frameRate"):
        sequence_info.read_string(read_text(directory / "seqinfo.ini", "error"), "seqinfo.ini")
        frame_rate, image_directory_name = (
            _parse_frame_rate(sequence_info["Sequence"]["frameRate"]),
            sequence_info["Sequence"].get("imDir", "img1"),
        )
    return _open_image_sequence(directory / image_directory_name, frame_rate, first=None)


def _open_image_sequence(directory: Path, rate: Fraction, first: int | None) -> VideoSource:
    """Return the numbered images in `directory` as a `VideoSource` with frame rate `rate`.

    `first` is the file number of frame 0; None selects the lowest file number.
    """
    if not (files := index_files_by_number(directory, IMAGE_SUFFIXES)):
        raise UserError(f"{directory}: contains no frames.")
    first = min(files) if first is None else first
    return ImageSequence({number - first: path for number, path in files.items()}, rate)


def _parse_frame_rate(text: str) -> Fraction:
    if not 0 < (rate := Fraction(text or 0)) < 10_000:
        raise ValueError(f"{text!r} is not a valid frame rate")
    return rate
