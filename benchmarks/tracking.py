"""Track ID stability under simulated camera motion, compared with an IoU-matching baseline.

python benchmarks/tracking.py DATA

Each video shows five of DATA's images in turn, with a cut between them. The masks stand in for a
model: their boxes are jittered, a fifth are dropped, and each polyp has a gap of half a second.
"""

import sys
from collections import defaultdict
from itertools import count
from pathlib import Path

import cv2
import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from camera import SimulatedFinding, sample_camera_poses, simulate_camera

from enformer_mm.data.annotations.geometry import compute_overlap
from enformer_mm.errors import ErrorCollector
from enformer_mm.files.directories import list_images
from enformer_mm.files.images import read_image
from enformer_mm.postprocessing.boxes import Box
from enformer_mm.tracking.tracker import MAX_TRACK_AGE, Tracker

IMAGE_COUNT, FRAMES_PER_IMAGE, FRAME_RATE = 40, 50, 25


class OverlapTracker:
    """A baseline tracker that assigns each box to the recent track with the largest overlap."""

    def __init__(self) -> None:
        self.tracks, self.numbers = {}, count(1)

    def assign_ids(self, seconds: float, _: np.ndarray, detections: list) -> list[int]:
        recent = {
            n: box
            for n, (box, last_timestamp) in self.tracks.items()
            if seconds - last_timestamp <= MAX_TRACK_AGE
        }
        ids = []
        for detection in detections:
            overlaps = {
                n: compute_overlap(box, detection.box) for n, box in recent.items() if n not in ids
            }
            best = max(overlaps, key=overlaps.get, default=None)
            ids.append(best if best and overlaps[best] > 0.1 else next(self.numbers))
            self.tracks[ids[-1]] = detection.box, seconds
        return ids


def jitter_box(box: Box, rng: np.random.Generator) -> Box:
    sides = np.tile(np.subtract(box[2:], box[:2]), 2)
    return Box(*(box + 0.1 * sides * rng.normal(size=4).clip(-2, 2)).round().astype(int).tolist())


def main(directory: str) -> None:
    cv2.setNumThreads(1)
    images, masks = (
        list_images(Path(directory, name), ErrorCollector()) for name in ("images", "masks")
    )
    print("Speed, in widths a frame | tracker | ids a polyp | polyps that share an id")
    for speed in (0.02, 0.06):
        rng, polyps_by_track = np.random.default_rng(0), defaultdict(lambda: defaultdict(set))
        for index, name in enumerate(list(images)[:IMAGE_COUNT]):
            if index % 5 == 0:
                trackers = {"enformer_mm": Tracker(), "overlap": OverlapTracker()}
            polyp = (read_image(masks[name]).max(axis=2) > 127).view(np.uint8)
            labels, gap = cv2.connectedComponents(polyp)[1].astype(np.uint8), rng.integers(5, 30)
            frames = simulate_camera(
                read_image(images[name]), labels, sample_camera_poses(rng, FRAMES_PER_IMAGE, speed)
            )
            for number, (image, boxes) in enumerate(frames):
                visible_labels = [
                    v
                    for v in boxes
                    if rng.random() > 0.2 and not 0 <= number - gap < FRAME_RATE / 2
                ]
                detections = [
                    SimulatedFinding(jitter_box(boxes[value], rng)) for value in visible_labels
                ]
                for kind, tracker in trackers.items():
                    ids = tracker.assign_ids(
                        (index * FRAMES_PER_IMAGE + number) / FRAME_RATE, image, detections
                    )
                    for value, track_id in zip(visible_labels, ids, strict=True):
                        polyps_by_track[kind][index // 5, track_id].add((name, value))
        for kind, tracks in polyps_by_track.items():
            polyps = set().union(*tracks.values())
            shared = set().union(*(members for members in tracks.values() if len(members) > 1))
            ids = sum(map(len, tracks.values())) / len(polyps)
            print(f"{speed} | {kind} | {ids:.2f} | {len(shared)} of {len(polyps)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
