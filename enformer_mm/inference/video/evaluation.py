"""Evaluation on videos: the findings that `predict` would report, against annotated tracks."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import numpy as np

from enformer_mm.data.fingerprints import compute_fingerprint, make_thumbnail
from enformer_mm.data.samples import Sample
from enformer_mm.data.tracks.sparse import FrameSubset
from enformer_mm.data.tracks.videos import AnnotatedVideo, require_frame_count
from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.errors import UserError, format_truncated_list
from enformer_mm.files.images import hash_pixels
from enformer_mm.files.parallel import show_progress
from enformer_mm.files.video.sources import VideoFrame, format_damaged_spans
from enformer_mm.inference.legacy_keys import build_legacy_evaluation_key
from enformer_mm.inference.predictor import Predictor
from enformer_mm.inference.streaming import DEFAULT_SMOOTHING_SECONDS, assign_track_ids
from enformer_mm.inference.video.journal import Journal
from enformer_mm.process import disable_opencv_threads
from enformer_mm.report.results import Scores
from enformer_mm.report.video_scores import MixedScores, ScoredVideo, VideoScores
from enformer_mm.scoring.video import VideoCounter, compute_covered_seconds
from enformer_mm.tracking.tracker import Tracker

_LEAKAGE_BATCH_SIZE = 250


class _TrainingFrameError(Exception):
    """An error raised when a test video contains a frame of the training data."""


def score_videos(
    predictor: Predictor, videos: Sequence[AnnotatedVideo], output_directory: Path
) -> list[ScoredVideo]:
    """Run `predictor` on `videos`, and return one `ScoredVideo` of detection counts per video.

    Results are journaled in `output_directory` until every video is scored, so the job can resume.
    """
    journals = []
    for video in videos:
        keys = _build_journal_key(predictor, video), build_legacy_evaluation_key(predictor, video)
        journals.append(journal := Journal(output_directory, f"test {video.path}", *keys))
        if not journal.state:
            with disable_opencv_threads():
                journal.commit_state(asdict(_score_video(predictor, video)))
    scored_videos = [ScoredVideo(**journal.state) for journal in journals]
    for journal in journals:
        journal.discard_files()
    return scored_videos


def summarise_videos(
    predictor: Predictor,
    videos: Sequence[ScoredVideo],
    protocol: Mapping[str, Any],
    image_scores: Scores | None,
) -> Scores:
    """Return the scores of `videos`, combined with the same test's `image_scores` if any."""
    if not image_scores and all(video.is_seen for video in videos):
        raise UserError(
            f"{format_truncated_list([video.name for video in videos])}: the model trained or "
            "validated on frames of every one of these videos, so a score would be inflated. "
            "Test on others."
        )
    task = predictor.task
    settings = {
        **task.settings,
        **task.provenance,
        "training_images_known": bool(predictor.info.training_index),
    }
    scores = VideoScores(videos, {**protocol, **settings})
    return MixedScores(image_scores, scores) if image_scores else scores


def _build_journal_key(predictor: Predictor, video: AnnotatedVideo) -> dict[str, Any]:
    """Return the journal key of `video`: predictor hash, names, file status and annotations."""
    stat, tracks = video.path.stat(), video.tracks
    return {
        "predictor": predictor.settings_hash,
        "names": [video.set_name, video.name, video.group],
        "file": [stat.st_size, stat.st_mtime_ns],
        "boxes": [
            [box.frame, box.id, *map(float, box.edges), box.label, box.is_ignored]
            for box in tracks.boxes
        ],
        "frames": _serialize_frames(tracks.frames),
        "size": tracks.size,
    }


def _serialize_frames(frames: Container[int]) -> object:
    """Convert the annotated frame numbers in `frames` to dicts and lists for hashing."""
    if isinstance(frames, range):
        return {"range": [frames.start, frames.stop, frames.step]}
    if isinstance(frames, FrameSubset):
        return {"included": _serialize_frames(frames.included), "excluded": sorted(frames.excluded)}
    return sorted(cast(Iterable[int], frames))


def _score_video(predictor: Predictor, video: AnnotatedVideo) -> ScoredVideo:
    """Track the detections of `predictor` in `video`, and return a `ScoredVideo`.

    The detections are matched against the video's annotated boxes.
    """
    source, tracker, counter = video.open(), Tracker(DEFAULT_SMOOTHING_SECONDS), VideoCounter()
    boxes: dict[tuple[int, bool], list[Any]] = defaultdict(list)
    for box in video.tracks.boxes:
        boxes[box.frame, box.is_ignored].append((box.id, box.edges))
    results = predictor.predict_frames(
        _reject_training_frames(source.read_frames(), predictor.info.training_index, video)
    )
    frame_count = 0
    try:
        for frame, prediction in show_progress(results, video.name, source.frame_count):
            findings = assign_track_ids(tracker, frame, prediction).findings
            if frame.number in video.tracks.frames:
                polyp_boxes, ignored_boxes = (
                    boxes.pop((frame.number, is_ignored), []) for is_ignored in (False, True)
                )
                counter.add_frame(
                    frame.seconds,
                    polyp_boxes,
                    [(finding.id, finding.box or ()) for finding in findings],
                    ignored_boxes,
                )
            frame_count += 1
    except _TrainingFrameError:
        return ScoredVideo(video.set_name, video.name, video.group, {}, [], is_seen=True)
    if not source.damage:
        require_frame_count(video, frame.number + 1)
    if not counter.times:
        raise UserError(f"{video.tracks.path}: covers no frame of {video.path.name}.")
    counts = counter.get_counts(
        compute_covered_seconds(counter.times, float(1 / source.frame_rate), source.damage)
    )
    warnings = [format_damaged_spans(source.damage)] if source.damage else []
    if missing_count := sum(not is_ignored for _, is_ignored in boxes):
        warnings.append(f"{missing_count} frames with a polyp are missing, and are not scored")
    if counts["frames"] < frame_count:
        warnings.append(
            f"only {counts['frames']} of its {frame_count} frames are annotated and scored"
        )
    annotation_rows = [[box.frame, box.is_ignored, *box.edges] for box in video.tracks.boxes]
    return ScoredVideo(
        video.set_name,
        video.name,
        video.group,
        counts,
        counter.get_polyp_rows(),
        "; ".join(warnings),
        reference=hash_pixels(np.array(annotation_rows, float)),
    )


def _reject_training_frames(
    frames: Iterable[VideoFrame], training_index: TrainingImageIndex, video: AnnotatedVideo
) -> Iterator[VideoFrame]:
    """Yield `frames`; raise `_TrainingFrameError` if any frame is in `training_index`.

    A single matching frame excludes the video from scoring, because adjacent frames are
    near-duplicates.
    """
    pending_samples: list[Sample] = []

    def check_pending_samples() -> None:
        if training_index.find_matches(pending_samples):
            raise _TrainingFrameError
        pending_samples.clear()

    for frame in frames:
        image = frame.image
        # A blank frame has no fingerprint.
        if training_index and (
            perceptual_hash := compute_fingerprint(make_thumbnail(image), image.shape[:2])
        ):
            pending_samples.append(
                Sample("", "", video.path, digest=hash_pixels(image), fingerprint=perceptual_hash)
            )
            if len(pending_samples) == _LEAKAGE_BATCH_SIZE:
                check_pending_samples()
        yield frame
    check_pending_samples()
