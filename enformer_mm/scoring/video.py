"""Detection scores on video: per polyp, per frame, and false alarms per minute."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from enformer_mm.data.annotations.geometry import compute_overlap
from enformer_mm.scoring.intervals import estimate_mean
from enformer_mm.scoring.operating import LESION_IOU
from enformer_mm.scoring.small_samples import (
    NONNEGATIVE,
    PROPORTION,
    RATE,
    ScoreRange,
    compute_poisson_interval,
)

RATIOS = {
    "polyp_sensitivity": ("polyps_found", "polyps"),
    "frame_sensitivity": ("polyp_frames_found", "polyp_frames"),
    "box_precision": ("detections_matched", "detections"),
    "seconds_to_detection": ("seconds_waited", "polyps_found"),
    "false_alarms_per_minute": ("false_alarms", "minutes"),
    "false_alarm_rate": ("clean_frames_flagged", "clean_frames"),
    "tracks_per_polyp": ("polyp_tracks", "polyps_found"),
}
"""Each score's numerator and denominator. Both counts are summed over a set's videos."""
PROPORTION_KEYS = ("polyp_sensitivity", "frame_sensitivity", "box_precision", "false_alarm_rate")
SCORE_RANGES = dict.fromkeys(PROPORTION_KEYS, PROPORTION) | {
    "seconds_to_detection": NONNEGATIVE,
    "false_alarms_per_minute": RATE,
    "tracks_per_polyp": ScoreRange(1, is_count=True),
}
COUNTS = ("frames", *dict.fromkeys(count for pair in RATIOS.values() for count in pair[::-1]))
_MIN_GAP_SECONDS = 1.0
type Boxes = Sequence[tuple[Any, Sequence[float]]]
"""Pairs of an id and a box."""


@dataclass
class PolypCounts:
    """The detection counts of one annotated polyp."""

    first_seen: float
    detection_delay: float | None = None
    """The seconds from `first_seen` to the first detection."""
    frames: int = 0
    detected_frames: int = 0
    tracks: set[Hashable] = field(default_factory=set)


class VideoCounter:
    """An accumulator of one video's counts, updated per frame."""

    def __init__(self) -> None:
        self.polyps: dict[Hashable, PolypCounts] = {}
        self.times: list[float] = []
        self._counts: dict[str, float] = defaultdict(int)
        self._tracks: set[Hashable] = set()
        self._true_positive_tracks: set[Hashable] = set()

    def add_frame(
        self, seconds: float, polyps: Boxes, detections: Boxes, ignored: Boxes = ()
    ) -> None:
        """Update the counts with the `polyps` and `detections` of the frame at timestamp `seconds`.

        A detection that overlaps an `ignored` box and matches no polyp is not counted.
        """
        self.times.append(seconds)
        overlaps = _compute_pairwise_iou([*polyps, *ignored], detections)
        is_overlapping = overlaps >= LESION_IOU
        pairs = _match_boxes(overlaps[: len(polyps)])
        for polyp_id, _ in polyps:
            self.polyps.setdefault(polyp_id, PolypCounts(seconds))
        for polyp_id in {polyp_id for polyp_id, _ in polyps}:
            self.polyps[polyp_id].frames += 1
        for polyp_id in {polyps[row][0] for row in pairs}:
            polyp = self.polyps[polyp_id]
            polyp.detected_frames += 1
            if polyp.detection_delay is None:
                polyp.detection_delay = round(seconds - polyp.first_seen, 6)
        for row, column in pairs.items():
            self.polyps[polyps[row][0]].tracks.add(detections[column][0])
        for column, (track, _) in enumerate(detections):
            self._tracks.add(track)
            if is_overlapping[:, column].any():
                self._true_positive_tracks.add(track)
        is_ignored = np.array(is_overlapping[len(polyps) :].any(axis=0))
        is_ignored[list(pairs.values())] = False
        detection_count, is_polyp_free = (
            len(detections) - int(is_ignored.sum()),
            not (polyps or ignored),
        )
        for key, increment in (
            ("frames", 1),
            ("polyp_frames", bool(polyps)),
            ("polyp_frames_found", bool(pairs)),
            ("detections", detection_count),
            ("detections_matched", len(pairs)),
            ("clean_frames", is_polyp_free),
            ("clean_frames_flagged", is_polyp_free and bool(detections)),
        ):
            self._counts[key] += increment

    def get_polyp_rows(self) -> list[list[Any]]:
        """Return one per_polyp.csv row per polyp, without the `set` and `video` columns."""
        return [
            [
                polyp_id,
                polyp.first_seen,
                polyp.detection_delay,
                polyp.frames,
                polyp.detected_frames,
                len(polyp.tracks),
            ]
            for polyp_id, polyp in self.polyps.items()
        ]

    def get_counts(self, seconds: float) -> dict[str, float]:
        """Return a dict keyed by `COUNTS`, for frames with a total duration of `seconds`."""
        detected = [p for p in self.polyps.values() if p.detected_frames]
        counts = self._counts | {
            "minutes": seconds / 60,
            "polyps": len(self.polyps),
            "polyps_found": len(detected),
            "polyp_tracks": sum(len(polyp.tracks) for polyp in detected),
            "seconds_waited": sum(polyp.detection_delay or 0 for polyp in detected),
            "false_alarms": len(self._tracks - self._true_positive_tracks),
        }
        return {key: counts.get(key, 0) for key in COUNTS}


def compute_covered_seconds(
    times: Sequence[float], frame_interval: float, lost_spans: Sequence[tuple[float, float]] = ()
) -> float:
    """Return the duration in seconds of the frames at `times`, excluding `lost_spans`.

    A gap over `_MIN_GAP_SECONDS` and over twice the median gap counts as the median gap.
    """
    gaps = np.diff(times)
    for start, end in lost_spans:
        if times[0] < start < times[-1]:
            gaps[np.searchsorted(times, start) - 1] -= end - start
    median_gap = float(np.median(gaps)) if len(gaps) else frame_interval
    return (
        float(np.where(gaps > max(_MIN_GAP_SECONDS, 2 * median_gap), median_gap, gaps).sum())
        + frame_interval
    )


def compute_ratios(counts: dict[str, float]) -> dict[str, float]:
    """Return a dict of the scores in `RATIOS` whose denominator in `counts` is nonzero."""
    return {
        key: counts[numerator] / counts[denominator]
        for key, (numerator, denominator) in RATIOS.items()
        if counts[denominator]
    }


def summarise_video_counts(
    videos: Sequence[dict[str, float]],
    groups: Sequence[str | None],
    delays: Sequence[Sequence[float]] = (),
) -> dict[str, Any]:
    """Return a dict of scores and bootstrap intervals, computed from the counts in `videos`.

    Args:
        delays: For each video, the detection delay in seconds of each detected polyp. Their
            variance sets the minimum width of the delay's confidence interval.
    """
    columns = {key: np.array([video[key] for video in videos]) for key in COUNTS}
    totals = {key: column.sum().item() for key, column in columns.items()}
    scores, intervals = compute_ratios(totals), {}
    for key, score in scores.items():
        numerator, denominator = (columns[name] for name in RATIOS[key])
        interval = estimate_mean(numerator, groups, denominator, SCORE_RANGES[key])[1]
        if key == "false_alarms_per_minute" and not score:
            interval = compute_poisson_interval(0, totals["minutes"])
        elif key == "seconds_to_detection" and any(delays):
            sampling_units = [f"group {g}" if g else f"video {i}" for i, g in enumerate(groups)]
            polyp_units = np.repeat(sampling_units, [len(video) for video in delays]).tolist()
            _, interval = estimate_mean(
                np.concatenate(delays), polyp_units, score_range=NONNEGATIVE
            )
        intervals[key] = interval
    reported_counts = {key: totals[key] for key in ("frames", "minutes", "polyps", "false_alarms")}
    return {"videos": len(videos), **reported_counts, **scores, "intervals": intervals}


def _compute_pairwise_iou(rows: Boxes, columns: Boxes) -> np.ndarray:
    """Return the IoU matrix of the boxes in `rows` and `columns`."""
    first, second = (np.reshape([box for _, box in boxes], (-1, 4)) for boxes in (rows, columns))
    return compute_overlap(first[:, None], second[None])


def _match_boxes(overlaps: np.ndarray) -> dict[int, int]:
    """Return a row-to-column matching of `overlaps` that maximizes pair count, then total IoU."""
    from scipy.optimize import linear_sum_assignment

    is_eligible = overlaps >= LESION_IOU
    rows, columns = linear_sum_assignment(is_eligible * (len(overlaps) + overlaps), maximize=True)
    return {r: c for r, c in zip(rows.tolist(), columns.tolist(), strict=True) if is_eligible[r, c]}
