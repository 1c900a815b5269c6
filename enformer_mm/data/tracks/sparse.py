"""Sparse tracks: boxes on keyframes only, with unannotated (not polyp-free) frames between."""

import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from enformer_mm.data.tracks.boxes import TrackedBox, Tracks

_MIN_GAP_COUNT = 3
_MAX_MEAN_RUN_LENGTH = 6
"""Runs of consecutive boxes this short indicate keyframes, not a polyp that leaves the view."""
_MIN_REGULAR_FRACTION = 0.75
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FrameSubset:
    """The frame numbers in `included` that are not in `excluded`."""

    included: Container[int]
    excluded: frozenset[int]

    def __contains__(self, frame: object) -> bool:
        """Return whether `frame` is annotated."""
        return frame in self.included and frame not in self.excluded


def exclude_unannotated_frames(tracks: Tracks) -> Tracks:
    """Return `tracks` with the unannotated frames between keyframes removed from `frames`.

    A frame that has a box of another track is retained, with an interpolated ignore region. If no
    track is sparse, `tracks` is returned unchanged.
    """
    boxes_by_id: dict[str, dict[int, TrackedBox]] = defaultdict(dict)
    for box in tracks.boxes:
        boxes_by_id[box.id][box.frame] = box
    polyp_frames = {box.frame for box in tracks.boxes if not box.is_ignored}
    annotated_frames = sorted(tracks.frames) if isinstance(tracks.frames, set) else tracks.frames
    assert isinstance(annotated_frames, Sequence)
    excluded_frames, interpolated_boxes = set(), []
    for track_id, boxes in boxes_by_id.items():
        if all(box.is_ignored for box in boxes.values()):
            continue
        frames = sorted(boxes)
        # Steps are counted in annotated frames, since the format may have a frame step of its own.
        indices = [bisect_left(annotated_frames, frame) for frame in frames]
        skipped_frames = {
            annotated_frames[i]
            for i in _iter_unannotated_indices(indices)
            if 0 <= i < len(annotated_frames)
        }
        skipped_frames -= tracks.empty_frames
        excluded_frames |= skipped_frames - polyp_frames
        if shared_frames := sorted(skipped_frames & polyp_frames):
            edge_series = zip(*(boxes[frame].edges for frame in frames), strict=True)
            edges = zip(
                *(np.interp(shared_frames, frames, series).tolist() for series in edge_series),
                strict=True,
            )
            interpolated_boxes += [
                TrackedBox(frame, track_id, box_edges, is_ignored=True)
                for frame, box_edges in zip(shared_frames, edges, strict=True)
            ]
    if not (excluded_frames or interpolated_boxes):
        return tracks
    _log.warning(
        f"{tracks.path}: has boxes on keyframes only, so the frames between them are not counted "
        "as polyp-free. To score every frame, export interpolated tracks."
    )
    subset = FrameSubset(tracks.frames, frozenset(excluded_frames))
    return replace(tracks, boxes=tracks.boxes + interpolated_boxes, frames=subset)


def _iter_unannotated_indices(indices: Sequence[int]) -> Iterator[int]:
    """Yield the unannotated frame indices of a track that has boxes at the sorted `indices`."""
    steps = [next_index - index for index, next_index in pairwise(indices)]
    if not (step_indices := _find_keyframe_steps(steps)):
        return
    interval, count = Counter(sorted(steps[i] for i in step_indices)).most_common(1)[0]
    # At a regular interval, a sampled frame with no box shows that the polyp has left the view.
    is_regular = count >= _MIN_REGULAR_FRACTION * len(steps) and not any(
        step % interval for step in steps
    )
    for i in step_indices:
        start, stop = indices[i], indices[i + 1]
        yield from (
            index
            for index in range(start + 1, stop)
            if not is_regular or min(index - start, stop - index) < interval
        )
    # The polyp entered and left the view somewhere within one interval of its track.
    if 0 in step_indices and len(steps) > 1:
        yield from range(indices[0] - interval + 1, indices[0])
    if len(steps) - 1 in step_indices and len(steps) > 1:
        yield from range(indices[-1] + 1, indices[-1] + interval)


def _find_keyframe_steps(steps: Sequence[int]) -> set[int]:
    """Return the indices of the `steps` that are keyframe intervals rather than polyp absences."""
    gaps = {index for index, step in enumerate(steps) if step > 1}
    if len(gaps) >= max(_MIN_GAP_COUNT, len(steps) / _MAX_MEAN_RUN_LENGTH):
        return gaps
    # Otherwise, the gaps around two successive boxes that both lack an adjacent box.
    boundaries = gaps | {-1, len(steps)}
    between_isolated = {index for index in gaps if {index - 1, index + 1} <= boundaries}
    return gaps & {index + offset for index in between_isolated for offset in (-1, 0, 1)}
