"""The videos that `test` scores: annotated ones from DATA, polyp-free ones from `--negatives`."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from enformer_mm.data.label_map import BACKGROUND, IGNORED, POLYP, Label, LabelMap
from enformer_mm.data.layouts.listing import find_split_directories
from enformer_mm.data.samples import POLYP_FREE
from enformer_mm.data.source import DataSource
from enformer_mm.data.tracks.boxes import Tracks
from enformer_mm.data.tracks.layouts import BOXES_SUFFIX, VideoLocation, find_videos
from enformer_mm.data.tracks.negatives import require_no_polyps
from enformer_mm.data.tracks.sparse import exclude_unannotated_frames
from enformer_mm.errors import ErrorCollector, UserError, format_truncated_list
from enformer_mm.files.directories import (
    IMAGE_SUFFIXES,
    list_files,
    list_subdirectories,
    walk_files,
)
from enformer_mm.files.inputs import is_video
from enformer_mm.files.video.sources import VideoSource

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AnnotatedVideo:
    """A video to score, with its ground-truth tracks."""

    name: str
    set_name: str
    path: Path
    open: Callable[[], VideoSource]
    tracks: Tracks
    """Lesions and ignore regions only."""
    group: str | None = None


def separate_videos(
    source: DataSource, classes: Sequence[str]
) -> tuple[DataSource | None, list[AnnotatedVideo]]:
    """Return a `DataSource` for the images in `source` (None for a video dataset) and its videos.

    The videos are those of DATA and of `--negatives`.
    """
    annotated, polyp_free = annotated_videos(source, classes), list_polyp_free_videos(source)
    negatives = Path(source.negatives or "").expanduser()
    if annotated:
        if source.negatives and not polyp_free:
            raise UserError(f"--negatives {negatives}: contains no videos, but DATA does.")
        if (
            polyp_free
            and _has_images(_find_test_directory(negatives))
            and polyp_free[0].path.is_file()
        ):
            _log.warning(f"Not using the images in {negatives}, since DATA is a video dataset.")
        return None, annotated + polyp_free
    if polyp_free and _has_images(_find_test_directory(negatives)):
        return source, [replace(video, set_name=f"{POLYP_FREE} videos") for video in polyp_free]
    return replace(source, negatives=None) if polyp_free else source, polyp_free


def annotated_videos(source: DataSource, classes: Sequence[str]) -> list[AnnotatedVideo]:
    """Return the validated annotated videos in `source`, or an empty list for an image dataset.

    `classes` are the model's class names.
    """
    root, negatives = source.root, source.negatives and Path(source.negatives).expanduser()
    if root.is_file() and is_video(root):
        # `find_videos` yields it before it searches any subdirectory.
        matches = (video for video in find_videos(root.parent, None) if video.path == root)
        locations = list(islice(matches, 1))
        directory = root.parent
    elif root.is_dir() and not (source.images or source.masks):
        directory = _find_test_directory(root)
        locations = list(find_videos(directory, negatives.resolve() if negatives else None))
        if not any(video.sources for video in locations) and (
            not locations or _has_images(directory)
        ):
            return []
        _report_unused_files(directory, locations, negatives or None)
    else:
        return []
    errors, videos = ErrorCollector(), []
    set_name = root.stem if root.is_file() else root.resolve().name
    for video in locations:
        with errors.collect_errors():
            name = "/".join([*video.path.relative_to(directory).parts[:-1], video.stem])
            videos.append(
                AnnotatedVideo(name, set_name, video.path, video.open, video.read_tracks())
            )
            _require_tracks_match_video(videos[-1])
    errors.add_messages(_iter_duplicate_video_errors(videos))
    errors.raise_if_any()
    videos = _filter_lesion_tracks(videos, source, classes)
    errors.add_messages(_iter_untracked_shape_errors(videos))
    errors.raise_if_any()
    videos = [replace(video, tracks=exclude_unannotated_frames(video.tracks)) for video in videos]
    return _assign_groups(videos, source)


def list_polyp_free_videos(source: DataSource) -> list[AnnotatedVideo]:
    """Return the validated videos in `source.negatives`, each with empty `Tracks`."""
    root = Path(source.negatives or "").expanduser()
    if not (source.negatives and root.is_dir()):
        return []
    directory, errors, videos = _find_test_directory(root), ErrorCollector(), []
    for video in find_videos(directory, None):
        with errors.collect_errors():
            name = "/".join([*video.path.relative_to(directory).parts[:-1], video.stem])
            require_no_polyps(video, source.classes)
            videos.append(
                AnnotatedVideo(name, POLYP_FREE, video.path, video.open, Tracks(directory))
            )
            _require_tracks_match_video(videos[-1])
    errors.raise_if_any()
    return _assign_groups(videos, source)


def _has_images(directory: Path) -> bool:
    return any(path.suffix.lower() in IMAGE_SUFFIXES for path in walk_files(directory))


def _find_test_directory(root: Path) -> Path:
    return find_split_directories(root).get("test", root)


def _report_unused_files(
    directory: Path, locations: Sequence[VideoLocation], negatives: Path | None
) -> None:
    """Log a warning for the paths in `directory` that none of `locations` references.

    Raise `UserError` if such a path is a `.boxes.csv` file.
    """
    used_paths = {path for video in locations for path in (video.path, *video.sources)}
    ancestors = {parent for path in used_paths for parent in path.parents}
    used_paths |= {negatives} if negatives else set()

    def iter_unused_paths(current_directory: Path) -> Iterator[Path]:
        yield from (path for path in list_files(current_directory, [""]) if path not in used_paths)
        for child in list_subdirectories(current_directory):
            if child not in used_paths:
                yield from iter_unused_paths(child) if child in ancestors else [child]

    auxiliary_names = ("video_info.csv", "labels.txt")
    if directory in used_paths:
        return
    unused_paths = [
        path for path in iter_unused_paths(directory) if path.name not in auxiliary_names
    ]
    if orphaned_paths := [path for path in unused_paths if path.name.endswith(BOXES_SUFFIX)]:
        raise UserError(
            f"{format_truncated_list(orphaned_paths)}: no video has this name. Add it, or "
            "remove the boxes."
        )
    if unused_paths:
        formatted_paths = format_truncated_list(
            [path.relative_to(directory) for path in unused_paths], 10
        )
        _log.warning(
            f"{directory}: not using {formatted_paths}, which no annotated video refers to."
        )


def _require_tracks_match_video(video: AnnotatedVideo) -> None:
    """Raise `UserError` if the boxes of `video` do not match its frame size or frame count.

    Boxes from a differently trimmed or resized video would silently give incorrect scores.
    """
    video_source, tracks = video.open(), video.tracks
    with closing(video_source.read_frames()) as frames:
        height, width = next(frames).image.shape[:2]
    if tracks.size not in (None, (width, height)):
        raise UserError(
            "{}: was annotated at {}×{}, but ".format(tracks.path, *tracks.size or ())
            + f"{video.path.name} is {width}×{height}. Use the video that was annotated."
        )
    if tracks.boxes and all(max(box.edges) <= 1 for box in tracks.boxes):
        raise UserError(f"{tracks.path}: its coordinates are normalized. Write them in pixels.")
    out_of_bounds_boxes = [
        box for box in tracks.boxes if box.edges[0] > width or box.edges[1] > height
    ]
    if out_of_bounds_boxes:
        raise UserError(
            f"{tracks.path}: a box in frame {out_of_bounds_boxes[0].frame} lies outside the "
            f"{width}×{height} image. Was it annotated on a larger copy of {video.path.name}?"
        )
    if video_source.frame_count and video.path.is_file():
        require_frame_count(video, video_source.frame_count)


def _iter_duplicate_video_errors(videos: Sequence[AnnotatedVideo]) -> Iterator[str]:
    """Yield an error message for each of `videos` that shares a track file with an earlier one.

    A recording and its transcoded copy would otherwise both be scored.
    """
    video_by_tracks: dict[Path, Path] = {}
    for video in videos:
        if (first_path := video_by_tracks.setdefault(video.tracks.path, video.path)) != video.path:
            yield (
                f"{video.tracks.path}: fits both {first_path.name} and {video.path.name}. Keep one."
            )


def _iter_untracked_shape_errors(videos: Sequence[AnnotatedVideo]) -> Iterator[str]:
    """Yield an error message for each of `videos` in which most track ids have a single box.

    Per-frame shapes each have a distinct track id, so each would be scored as a separate polyp.
    """
    for video in videos:
        track_lengths = Counter(box.id for box in video.tracks.boxes if not box.is_ignored)
        if (single_box_count := Counter(track_lengths.values())[1]) > max(
            2, len(track_lengths) / 2
        ):
            yield (
                f"{video.tracks.path}: {single_box_count} of its {len(track_lengths)} ids have "
                "only one box. Give each polyp one id in all its frames; in CVAT, merge its shapes "
                "into a track."
            )


def require_frame_count(video: AnnotatedVideo, frame_count: int) -> None:
    """Raise a `UserError` if `video` has a box beyond its `frame_count` frames."""
    if (last_frame := max((box.frame for box in video.tracks.boxes), default=0)) >= frame_count:
        raise UserError(
            f"{video.tracks.path}: has a box in frame {last_frame}, counted from 0, but "
            f"{video.path.name} has {frame_count} frames. Check how the frames were numbered."
        )


def _filter_lesion_tracks(
    videos: list[AnnotatedVideo], source: DataSource, classes: Sequence[str]
) -> list[AnnotatedVideo]:
    """Filter the boxes of `videos` in place to lesions and ignore regions; return `videos`.

    `source.classes` determines which labels are lesions.
    """
    names = {box.label for video in videos for box in video.tracks.boxes if not box.is_ignored}
    labels = sorted(name for name in names if name and Label(name).is_class)
    label_map = LabelMap.from_option(source.classes, labels) if source.classes else LabelMap()
    model_classes = {name.casefold() for name in classes}
    if (
        not source.classes
        and len(labels) > 1
        and not model_classes.issuperset(map(str.casefold, labels))
    ):
        raise UserError(
            f"{source.root}: its tracks have several labels. Select the polyp labels by removing "
            f"the others from --classes '{POLYP}={'+'.join(labels)}'"
        )
    class_by_label = {name: label_map.get_class(Label(name)) if name else POLYP for name in names}
    if labels and not any(class_by_label[name] for name in labels):
        raise UserError(f"--classes {source.classes}: the tracks' labels are {', '.join(labels)}.")
    if unused_labels := [name for name in labels if class_by_label[name] is None]:
        _log.warning(
            f"Not using the tracks of {format_truncated_list(unused_labels, 20)}, which --classes "
            "leaves out."
        )
    for video in videos:
        video.tracks.boxes = [
            box._replace(is_ignored=box.is_ignored or class_by_label[box.label] == IGNORED)
            for box in video.tracks.boxes
            if box.is_ignored or class_by_label[box.label] not in (None, BACKGROUND)
        ]
    return videos


def _assign_groups(videos: list[AnnotatedVideo], source: DataSource) -> list[AnnotatedVideo]:
    """Return `videos` with the groups that `--group-by` extracts from their names."""
    if not source.group_by:
        return videos
    if unmatched_names := [video.name for video in videos if not source.match_group(video.name)]:
        raise UserError(
            f"--group-by {source.group_by} misses {format_truncated_list(unmatched_names)}. Use a "
            "pattern that matches every video."
        )
    return [replace(video, group=source.match_group(video.name)) for video in videos]
