import json

import cv2
import numpy as np
import pytest
from camera import SimulatedFinding, sample_camera_poses, simulate_camera
from recordings import make_tissue_image

from enformer_mm.data.annotations.geometry import compute_overlap
from enformer_mm.files.images import read_image
from enformer_mm.postprocessing.boxes import Box
from enformer_mm.tracking.tracker import Tracker


def make_scene(seed, *centres):
    """Return an image and a label mask with an identical polyp at each of `centres`."""
    image, mask = make_tissue_image(seed, 256, 640), np.zeros((256, 640), np.uint8)
    for value, centre in enumerate(centres, start=1):
        cv2.circle(image, centre, 12, (220, 150, 140), cv2.FILLED)
        cv2.circle(mask, centre, 12, value, cv2.FILLED)
    return image, mask


def make_pan_poses(*offsets):
    return [(x, 0, 0, 2.5) for x in offsets]


def collect_track_ids(frames, is_hidden=lambda number, value: False):
    tracker, ids = Tracker(), {}
    for number, (image, boxes) in enumerate(frames):
        visible = [value for value in boxes if not is_hidden(number, value)]
        track_ids = tracker.assign_ids(
            number / 25, image, [SimulatedFinding(boxes[value]) for value in visible]
        )
        for value, track_id in zip(visible, track_ids, strict=True):
            ids.setdefault(value, set()).add(track_id)
    return ids


def test_compute_overlap_returns_iou_or_fraction_of_smaller_box():
    assert compute_overlap([0, 0, 4, 4], [[2, 0, 6, 4], [4, 4, 5, 5]]).tolist() == [8 / 24, 0]
    assert compute_overlap([0, 0, 4, 4], [3, 0, 5, 1], of_smaller=True) == 0.5


def test_tracker_keeps_ids_when_pan_swaps_identical_polyps():
    """Pan by the 50-pixel distance between two identical polyps, while neither is detected."""
    frames = simulate_camera(
        *make_scene(0, (300, 128), (340, 128)),
        make_pan_poses(0, 0, *np.arange(1, 11) * 50 / 320 / 5),
    )
    assert collect_track_ids(frames, lambda number, _: 2 <= number < 6) == {1: {1}, 2: {2}}


def test_tracker_assigns_new_id_to_neighbouring_polyp():
    frames = simulate_camera(*make_scene(0, (290, 128), (350, 128)), make_pan_poses(*[0] * 10))
    assert collect_track_ids(frames, lambda number, value: (number < 5) == (value == 2)) == {
        1: {1},
        2: {2},
    }


def test_tracker_keeps_id_after_polyp_leaves_frame():
    offsets = np.r_[0:0.5:10j, 0.5:0:10j]
    frames = list(simulate_camera(*make_scene(1, (270, 128)), make_pan_poses(*offsets)))
    assert sum(not boxes for _, boxes in frames) >= 6
    assert collect_track_ids(frames) == {1: {1}}


@pytest.mark.parametrize(("seconds", "expected"), [(0.6, {1}), (2.5, {1, 2})])
def test_tracker_keeps_id_through_short_occlusion_only(seconds, expected):
    before, after = simulate_camera(*make_scene(2, (320, 128)), make_pan_poses(0, 0.3), exposures=1)
    uniform_frame = np.full_like(before[0], (190, 70, 60)), {}
    assert collect_track_ids([before] * 3 + [uniform_frame] * int(25 * seconds) + [after] * 3) == {
        1: expected
    }


def test_tracker_assigns_new_id_after_scene_cut():
    box = {1: Box(40, 30, 90, 70)}
    assert collect_track_ids([(make_tissue_image(seed), box) for seed in (0, 0, 0, 1, 1, 1)]) == {
        1: {1, 2}
    }


def test_tracker_keeps_id_when_mask_merges_and_splits():
    polyp, fold, merged = Box(40, 10, 70, 40), Box(35, 48, 85, 90), Box(35, 10, 85, 90)
    tracker = Tracker()
    detections = [
        [polyp],
        [polyp],
        [merged],
        [fold, polyp],
        [merged],
        [merged],
        [polyp],
        [fold, polyp],
    ]
    detections += [[fold, polyp]] * 15
    ids = [
        tracker.assign_ids(
            number / 25, make_tissue_image(0), [SimulatedFinding(box) for box in boxes]
        )
        for number, boxes in enumerate(detections)
    ]
    assert ids[:8] == [[1], [1], [1], [1, 1], [1], [1], [1], [1, 1]]
    assert ids[-1] == [2, 1]  # The fold has stayed separate, and the polyp has kept its id.


def test_tracker_assigns_ids_to_many_small_detections():
    tracker, rng = Tracker(), np.random.default_rng(0)
    for number in range(3):
        corners = rng.integers(90, size=(200, 2)).tolist()
        detections = [SimulatedFinding(Box(x, y, x + 1, y + 1)) for x, y in corners]
        ids = tracker.assign_ids(number / 25, make_tissue_image(0), detections)
        assert len(ids) == 200
        assert len(set(ids)) > 150


@pytest.mark.parametrize(
    ("labels", "step", "expected"),
    [
        ("nnbnnbnnbn", 0.04, "1121121121"),
        ("nnbnnbnnbn", 0.5, "1123345567"),
        ("bnnnnnnnnb", 0.04, "1222222223"),
    ],
)
def test_tracker_assigns_one_id_per_class_run(labels, step, expected):
    tracker = Tracker(gap=0.3)
    ids = [
        tracker.assign_ids(n * step, make_tissue_image(0), [SimulatedFinding(None, label)])
        for n, label in enumerate(labels)
    ]
    assert "".join(str(track_id) for (track_id,) in ids) == expected


def test_restored_tracker_matches_uninterrupted_tracker():
    poses = [
        (x, y, angle, 2.5) for x, y, angle, _ in sample_camera_poses(np.random.default_rng(0), 12)
    ]
    frames = list(simulate_camera(*make_scene(3, (300, 128), (345, 110)), poses))
    uninterrupted, resumed = Tracker(), Tracker()
    for number, (image, boxes) in enumerate(frames):
        for tracker in (uninterrupted, resumed):
            tracker.assign_ids(
                number / 25, image, [SimulatedFinding(b) for b in boxes.values() if number % 3 == 0]
            )
        serialized_state, resumed = json.dumps(resumed.get_state()), Tracker()
        resumed.restore_state(json.loads(serialized_state), image)
        assert resumed.get_state() == uninterrupted.get_state()


def test_tracker_keeps_ids_of_real_polyps_under_camera_motion(real_data_directory):
    directory, rng = (
        real_data_directory / "polyp/TestDataset/CVC-ClinicDB",
        np.random.default_rng(0),
    )
    id_counts = []
    for path in sorted((directory / "images").iterdir())[::10]:
        mask = (read_image(directory / "masks" / path.name)[..., 0] > 127).view(np.uint8)
        frames = simulate_camera(read_image(path), mask, sample_camera_poses(rng, 30))
        id_counts.append(len(collect_track_ids(frames, lambda n, _: 10 <= n < 20 or n % 4 == 3)[1]))
    assert id_counts == [1] * 7
