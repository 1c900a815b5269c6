"""Assignment of an id to each finding in a video, which lasts as long as it is visible.

Trackers for people and cars predict each object's motion. Polyps are static while the camera moves
abruptly, so here a track follows the optical flow of the surrounding tissue, whether or not the
polyp is detected. Where blur or a cut breaks the flow, the polyp is re-identified by appearance.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from enformer_mm.data.annotations.geometry import compute_overlap
from enformer_mm.postprocessing.boxes import Box
from enformer_mm.postprocessing.detection import Finding
from enformer_mm.tracking.motion import DownsampledFrame, OpticalFlow

MAX_TRACK_AGE = 2.0
"""The time in seconds for which an undetected polyp keeps its id."""
_MIN_SPLIT_SECONDS = 0.5
"""The seconds for which a component of a polyp's mask must stay separate to get a new id."""
_MAX_TRACK_COUNT = 32
_MIN_OVERLAP = 0.5
_MAX_DRIFT = 24
"""In pixels of a `DownsampledFrame`. Beyond it, position alone is weak evidence of a match."""
# Thresholds of `OpticalFlow.correlation`: unrelated frames give 0.1 to 0.3, and adjacent ones 0.9.
_SCENE_CUT_CORRELATION, _MIN_CORRELATION, _STABLE_CORRELATION = 0.3, 0.45, 0.7
# Thresholds of similarity: different polyps give about 0.3, and one polyp 0.7 after ten frames.
_MIN_SIMILARITY, _HIGH_SIMILARITY = 0.45, 0.7
_ARRAY_KEYS = ("box", "core", "extent", "seen_at", "patch")
_JOURNAL_KEYS = {
    "detection_count": "sightings",
    "uncertainty": "doubt",
    "detected_box": "seen_at",
    "last_unsplit_time": "last_whole",
    "has_scene_cut": "is_cut_off",
}
"""The stored key of each `_Track` field whose name differs from it."""
_FIELD_NAMES = {key: name for name, key in _JOURNAL_KEYS.items()}


@dataclass
class _Track:
    """The state of one polyp's track. Journals store its fields; see `_JOURNAL_KEYS`."""

    id: int
    last_seen: float
    detection_count: int
    box: np.ndarray
    """Its last detection, propagated to the current frame, on a `DownsampledFrame`."""
    core: np.ndarray
    """The region common to its detections. Masks merge with folds and split from them again."""
    extent: np.ndarray
    """The region that its recent detections cover together."""
    detected_box: np.ndarray
    patch: np.ndarray
    last_unsplit_time: float
    """The last time at which its mask was a single component."""
    uncertainty: float = 0.0
    """The estimated bound on its drift from `box`, in downsampled pixels."""
    is_lost: bool = False
    """Whether optical flow has failed since it was last detected."""
    has_scene_cut: bool = False
    """Whether that failure was a scene cut between two clear frames, as in an edited video."""

    def extend_to_box(self, box: np.ndarray, seconds: float, patch: np.ndarray) -> _Track:
        """Return a new track updated with a detection at `box`, smoothing `core` and `extent`."""
        core = extent = box
        if compute_overlap(self.core, box, of_smaller=True) >= _MIN_OVERLAP:
            is_expanding = (box - self.core) * (-1, -1, 1, 1) > 0
            core = self.core + (box - self.core) * np.where(is_expanding, 0.1, 0.5)
            is_expanding = (box - self.extent) * (-1, -1, 1, 1) > 0
            extent = self.extent + (box - self.extent) * np.where(is_expanding, 1, 0.05)
        detection_count = self.detection_count + 1
        return _Track(
            self.id, seconds, detection_count, box, core, extent, box, patch, self.last_unsplit_time
        )


class Tracker:
    """An online tracker: every finding gets an id immediately, counting from 1.

    Only components of one polyp's mask share an id. A finding without a box is a frame-level class,
    whose id is reused while that class recurs within `gap` seconds.
    """

    def __init__(self, gap: float = 0.0) -> None:
        self.gap = gap
        self._last_id, self._seconds, self._flow_correlation = 0, 0.0, 0.0
        self._tracks: list[_Track] = []
        self._class_runs: dict[str, tuple[int, float]] = {}
        self._previous_frame: DownsampledFrame | None = None

    def assign_ids(
        self, seconds: float, image: np.ndarray, findings: Sequence[Finding]
    ) -> list[int]:
        """Update the tracks with `image` at time `seconds`; return a track id per finding."""
        boxes = [finding.box for finding in findings if finding.box]
        polyp_ids = iter(self._track_boxes(seconds, image, boxes))
        ids = [
            next(polyp_ids) if finding.box else self._track_class(seconds, finding.label)
            for finding in findings
        ]
        self._seconds = seconds
        return ids

    def get_state(self) -> dict[str, Any]:
        """Return the JSON-serializable state that `restore_state` accepts."""
        tracks = [
            {
                _JOURNAL_KEYS.get(name, name): np.asarray(value).tolist()
                for name, value in asdict(track).items()
            }
            for track in self._tracks
        ]
        counters = [self._last_id, self._seconds, self._flow_correlation]
        return {"counters": counters, "tracks": tracks, "runs": dict(self._class_runs)}

    def restore_state(self, state: dict[str, Any], image: np.ndarray) -> None:
        """Restore `state`, a result of `get_state`. `image` is the last tracked frame."""
        self._last_id, self._seconds, self._flow_correlation = state["counters"]
        self._class_runs, self._previous_frame = dict(state["runs"]), DownsampledFrame(image)
        self._tracks = [_deserialize_track(track) for track in state["tracks"]]

    def _allocate_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def _track_class(self, seconds: float, label: str) -> int:
        track_id, last_seen = self._class_runs.get(label, (0, -np.inf))
        if self._seconds - last_seen > self.gap + 1e-6:
            track_id = self._allocate_id()
        self._class_runs[label] = track_id, seconds
        return track_id

    def _track_boxes(
        self, seconds: float, image: np.ndarray, detected_boxes: list[Box]
    ) -> list[int]:
        min_last_seen = min(seconds - max(MAX_TRACK_AGE, self.gap), self._seconds)
        self._tracks = [track for track in self._tracks if track.last_seen >= min_last_seen]
        if not (self._tracks or detected_boxes):
            self._flow_correlation = 0.0
            return []
        frame = DownsampledFrame(image)
        self._propagate_tracks(frame)
        boxes = [np.array(box) * frame.scale for box in detected_boxes]
        updated_tracks = {
            index: track.extend_to_box(boxes[index], seconds, frame.extract_patch(boxes[index]))
            for index, track in self._match_boxes(boxes, frame).items()
        }
        parents = [
            track
            for track in updated_tracks.values()
            if self._seconds - track.last_unsplit_time < _MIN_SPLIT_SECONDS
        ]
        ids = []
        for index, box in enumerate(boxes):
            parent = updated_tracks.get(index) or _find_enclosing_track(box, parents)
            if not parent:
                track_id, patch = self._allocate_id(), frame.extract_patch(box)
                parent = updated_tracks[index] = _Track(
                    track_id, seconds, 1, box, box, box, box, patch, seconds
                )
            ids.append(parent.id)
        for track in updated_tracks.values():
            track.last_unsplit_time = (
                seconds if ids.count(track.id) == 1 else track.last_unsplit_time
            )
        # Bound the cost per frame for a model with very many false positives.
        tracks = {track.id: track for track in (*self._tracks, *updated_tracks.values())}.values()
        self._tracks = sorted(
            tracks, key=lambda track: (track.detection_count < 3, -track.last_seen)
        )[:_MAX_TRACK_COUNT]
        return ids

    def _match_boxes(self, boxes: list[np.ndarray], frame: DownsampledFrame) -> dict[int, _Track]:
        """Match `boxes` to tracks greedily by cost; return a dict of tracks keyed by box index."""
        pairs = sorted(
            (cost, index, track.id)
            for index, box in enumerate(boxes[:_MAX_TRACK_COUNT])
            for track in self._tracks
            if (cost := self._compute_match_cost(track, box, frame)) is not None
        )
        unmatched, matched = {track.id: track for track in self._tracks}, {}
        for _, index, track_id in pairs:
            if index not in matched and track_id in unmatched:
                matched[index] = unmatched.pop(track_id)
        return matched

    def _propagate_tracks(self, frame: DownsampledFrame) -> None:
        """Shift each track by the optical flow to `frame`, or mark it as lost."""
        previous_frame, self._previous_frame = self._previous_frame, frame
        was_tracked, self._flow_correlation = self._flow_correlation >= _MIN_CORRELATION, 0.0
        if (
            previous_frame is None
            or previous_frame.grey.shape != frame.grey.shape
            or not self._tracks
        ):
            return
        flow = OpticalFlow(previous_frame, frame)
        self._flow_correlation = flow.correlation
        is_scene_cut = (
            was_tracked and flow.correlation < _SCENE_CUT_CORRELATION and not flow.has_lost_texture
        )
        for track in self._tracks:
            if flow.correlation >= _MIN_CORRELATION:
                shift = flow.estimate_shift(track.core)
                boxes = np.array([track.box, track.core, track.extent]) + np.tile(shift, 2)
                track.box, track.core, track.extent = boxes
                track.uncertainty += 0.25 * float(np.hypot(*shift))
            else:
                track.is_lost = True
                track.has_scene_cut |= is_scene_cut
            track.uncertainty += 20 * max(_STABLE_CORRELATION - flow.correlation, 0)

    def _compute_match_cost(
        self, track: _Track, box: np.ndarray, frame: DownsampledFrame
    ) -> tuple[int, float] | None:
        """Return the cost of matching `box` to `track`, or None if they cannot be one polyp."""
        sizes = np.maximum(track.box[2:] - track.box[:2], box[2:] - box[:2])
        offset = (box[:2] + box[2:] - track.box[:2] - track.box[2:]) / 2
        distance = float(np.hypot(*offset / (0.75 * sizes + 3 + track.uncertainty)))
        if distance > 1 and not track.is_lost:
            return None
        similarity = frame.compute_similarity(box, track.patch)
        if (track.is_lost or track.uncertainty > _MAX_DRIFT) and similarity < _HIGH_SIMILARITY:
            is_stationary = (
                track.last_seen == self._seconds and compute_overlap(track.detected_box, box) >= 0.5
            )
            if track.has_scene_cut or not (
                is_stationary or (distance <= 1 and similarity >= _MIN_SIMILARITY)
            ):
                return None
        # Where masks merge, the track with the most detections continues, whichever fits better.
        is_covered = compute_overlap(track.core, box, of_smaller=True) >= _MIN_OVERLAP
        match_cost = (
            min(distance, 1.5)
            + (1 - similarity) / 2
            + 2 * (1 - float(compute_overlap(track.core, box)))
        )
        return -track.detection_count if is_covered else 0, match_cost


def _deserialize_track(stored: dict[str, Any]) -> _Track:
    """Return the `_Track` for `stored`, an entry of `Tracker.get_state()["tracks"]`."""
    values = stored | {key: np.array(stored[key]) for key in _ARRAY_KEYS}
    return _Track(**{_FIELD_NAMES.get(key, key): value for key, value in values.items()})


def _find_enclosing_track(box: np.ndarray, tracks: Sequence[_Track]) -> _Track | None:
    """Return the first of `tracks` whose `extent` overlaps `box` by `_MIN_OVERLAP`, or None."""
    enclosing_tracks = (
        track
        for track in tracks
        if compute_overlap(track.extent, box, of_smaller=True) >= _MIN_OVERLAP
    )
    return next(enclosing_tracks, None)
