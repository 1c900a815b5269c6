"""Aggregation of per-frame detections into one event per polyp, or per run of a class."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

HIGH_CONFIDENCE = 0.9
"""A detection with at least this confidence is exempt from smoothing and filtering."""


@dataclass(frozen=True)
class Event:
    """A summary of a polyp track, or of consecutive frames of one class. Times are in seconds."""

    id: int
    finding: str
    first_seen: float
    last_seen: float
    peak_confidence: float
    frames: int
    best_frame: int
    best_seconds: float
    rank: int
    """The one-based rank within its class, by confidence summed over its frames."""


class Detection(NamedTuple):
    """The fields of a detections.csv row from which events are aggregated."""

    frame: int
    seconds: float
    id: int
    label: str
    confidence: float
    area: int

    @property
    def quality(self) -> tuple[float, int]:
        """The sort key for a track's best frame. Confidence saturates at 1, so area breaks ties."""
        return self.confidence, self.area


@dataclass
class _TrackSummary:
    first: Detection
    best: Detection
    last: Detection
    frame_count: int = 0
    confidence_sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))


class EventLog:
    """An accumulator of detections by track id.

    Tracks are ranked by confidence summed over frames. A polyp track is discarded only if it has at
    most `max_flicker_frames` frames and its confidence is below `HIGH_CONFIDENCE`.
    """

    def __init__(self) -> None:
        self._tracks: dict[int, _TrackSummary] = {}

    def add_detection(self, detection: Detection) -> bool:
        """Add `detection` to its track; return whether it has the track's highest `quality`."""
        track = self._tracks.setdefault(
            detection.id, _TrackSummary(detection, detection, detection)
        )
        # Further components of a mask in the same frame are not counted again.
        if not track.frame_count or track.last.frame < detection.frame:
            track.last, track.frame_count = detection, track.frame_count + 1
            track.confidence_sums[detection.label] += detection.confidence
        track.best = max(track.best, detection, key=lambda candidate: candidate.quality)
        return track.best is detection

    def __len__(self) -> int:
        return len(self._tracks)

    def list_events(self, max_flicker_frames: float = 0) -> list[Event]:
        """Return the events in order of appearance, each with its majority class.

        A low-confidence polyp track of up to `max_flicker_frames` frames is dropped.
        """
        events, ranks = [], Counter[str]()
        tracks = [
            track
            for track in self._tracks.values()
            if track.frame_count > max_flicker_frames
            or track.best.confidence >= HIGH_CONFIDENCE
            or not track.best.area
        ]
        for track in sorted(tracks, key=lambda track: -sum(track.confidence_sums.values())):
            label, best = (
                max(track.confidence_sums, key=track.confidence_sums.__getitem__),
                track.best,
            )
            ranks[label] += 1
            times = track.first.seconds, track.last.seconds
            statistics = best.confidence, track.frame_count, best.frame, best.seconds, ranks[label]
            events.append(Event(best.id, label, times[0], times[1], *statistics))
        return sorted(events, key=lambda event: event.id)


class FindingSmoother:
    """A majority filter over the frame labels of the last `window` seconds.

    A label with a confidence of at least `HIGH_CONFIDENCE` is returned unfiltered.
    """

    def __init__(
        self, window: float, recent: Iterable[Any] = (), majority_label: str | None = None
    ) -> None:
        self.window, self._recent_labels, self._majority_label = (
            window,
            deque(recent),
            majority_label,
        )
        self._label_counts = Counter(label for _, label in self._recent_labels)

    def get_state(self) -> list[Any]:
        """Return the constructor arguments after `window` that restore this smoother."""
        return [list(self._recent_labels), self._majority_label]

    def add_frame(self, seconds: float, label: str | None, confidence: float) -> str | None:
        """Add a frame's `label` (None without a finding), and return the smoothed label."""
        self._recent_labels.append((seconds, label))
        self._label_counts[label] += 1
        while len(self._recent_labels) > 1 and self._recent_labels[0][0] <= seconds - self.window:
            self._label_counts[self._recent_labels.popleft()[1]] -= 1
        top_label, top_count = self._label_counts.most_common(1)[0]
        if 2 * top_count > len(self._recent_labels):
            self._majority_label = top_label
        return label if confidence >= HIGH_CONFIDENCE else self._majority_label
