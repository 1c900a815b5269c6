import numpy as np
import pytest

from enformer_mm.scoring.video import (
    VideoCounter,
    compute_covered_seconds,
    compute_ratios,
    summarise_video_counts,
)

LEFT_BOX, RIGHT_BOX, DISJOINT_BOX = (0, 0, 10, 10), (20, 0, 30, 10), (50, 50, 60, 60)


def count_frames(frames, seconds):
    counter = VideoCounter()
    for second, frame in enumerate(frames):
        counter.add_frame(second, *frame)
    return counter.get_counts(seconds)


def test_ratios_match_manual_calculation():
    frames = [
        ([], [(1, DISJOINT_BOX)]),  # A false alarm, of two frames.
        ([("a", LEFT_BOX)], [(1, DISJOINT_BOX)]),
        ([("a", LEFT_BOX)], []),
        (
            [("a", LEFT_BOX), ("b", RIGHT_BOX)],
            [(2, LEFT_BOX)],
        ),  # a is detected after 2 s, and b never.
        # A second box on a is a false positive, but not a false alarm.
        ([("a", LEFT_BOX)], [(3, LEFT_BOX), (4, (0, 0, 10, 5))]),
        ([], [(3, LEFT_BOX)]),  # Nor is a track that continues after its polyp disappears.
        ([("c", RIGHT_BOX)], [(5, RIGHT_BOX)]),
        ([], []),
    ]
    assert compute_ratios(count_frames(frames, 30)) == pytest.approx(
        {
            "polyp_sensitivity": 2 / 3,
            "frame_sensitivity": 3 / 5,
            "box_precision": 3 / 7,
            "seconds_to_detection": (2 + 0) / 2,
            "false_alarms_per_minute": 2,
            "false_alarm_rate": 2 / 3,
            "tracks_per_polyp": 3 / 2,
        }
    )


@pytest.mark.parametrize(("box", "is_detected"), [((0, 0, 5, 5), 1), ((0, 0, 5, 4.9), 0)])
def test_detection_requires_minimum_iou(box, is_detected):
    scores = compute_ratios(count_frames([([("a", LEFT_BOX)], [(1, box)])], 60))
    assert (scores["polyp_sensitivity"], scores["false_alarms_per_minute"]) == (
        is_detected,
        1 - is_detected,
    )


def test_box_matches_at_most_one_polyp():
    polyps = [("a", LEFT_BOX), ("b", (10, 0, 20, 10))]
    assert count_frames([(polyps, [(1, (0, 0, 19, 10))])], 1)["polyps_found"] == 1
    assert (
        count_frames([(polyps, [(1, (0, 0, 19, 10)), (2, (0, 0, 3, 10))])], 1)["polyps_found"] == 2
    )


def test_counter_excludes_ignored_boxes():
    frames = [([], [(1, LEFT_BOX)], [("x", LEFT_BOX)]), ([], [], [("x", LEFT_BOX)])]
    assert compute_ratios(count_frames(frames, 60)) == {"false_alarms_per_minute": 0}


@pytest.mark.parametrize(
    ("frames", "lost_spans", "seconds"),
    [
        ([*range(250), *range(15000, 15250)], [], 20),
        ([*range(50), *range(55, 100)], [(2, 2.2)], 3.8),
        ([*range(50), *range(100, 150)], [(2, 4)], 4),
        (range(0, 501, 50), [], 20.04),
        ([7], [], 0.04),
    ],
    ids=["two segments", "damage", "long damage", "a frame every 2 s", "one frame"],
)
def test_covered_seconds_exclude_unscored_spans(frames, lost_spans, seconds):
    assert compute_covered_seconds([n / 25 for n in frames], 0.04, lost_spans) == pytest.approx(
        seconds
    )


def test_false_alarm_rate_has_upper_bound_for_one_video():
    summary = summarise_video_counts([count_frames([([], [])], 600)], [None])
    assert summary["intervals"]["false_alarms_per_minute"] == pytest.approx((0, 0.3689), abs=1e-4)


def test_summary_pools_counts_over_videos():
    one_polyp = count_frames([([("a", LEFT_BOX)], [(1, LEFT_BOX)])], 60)
    three_polyps = count_frames(
        [([("a", LEFT_BOX), ("b", RIGHT_BOX), ("c", DISJOINT_BOX)], [(1, (90, 0, 99, 9))])], 180
    )
    summary = summarise_video_counts([one_polyp, three_polyps], [None, None])
    assert (summary["polyp_sensitivity"], summary["false_alarms_per_minute"]) == (0.25, 0.25)
    assert summary["intervals"]["polyp_sensitivity"] == (0, 1)
    assert summary["intervals"]["seconds_to_detection"] is None
    assert (
        summarise_video_counts([one_polyp, three_polyps], ["patient"] * 2)["intervals"][
            "polyp_sensitivity"
        ]
        is None
    )


def test_intervals_have_nonzero_width_for_perfect_result():
    summary = summarise_video_counts(
        [count_frames([([("a", LEFT_BOX)], [(1, LEFT_BOX)])] * 100, 120)] * 5, [None] * 5
    )
    assert summary["intervals"]["frame_sensitivity"] == pytest.approx((0.478, 1), abs=1e-3)
    assert summary["intervals"]["false_alarms_per_minute"] == pytest.approx((0, 0.3689), abs=1e-4)


def test_intervals_reach_nominal_coverage_for_heterogeneous_videos():
    rng, zero_counts, covered_count = np.random.default_rng(0), count_frames([], 0), 0
    for _ in range(200):
        minutes = rng.uniform(5, 30, size=15)
        false_alarms = rng.poisson(
            minutes * rng.gamma(2, 1.5, size=15)
        )  # The mean is 3 per minute.
        pairs = zip(minutes, false_alarms, strict=True)
        videos = [
            zero_counts | {"minutes": duration, "false_alarms": count} for duration, count in pairs
        ]
        low, high = summarise_video_counts(videos, [None] * 15)["intervals"][
            "false_alarms_per_minute"
        ]
        covered_count += low <= 3 <= high
    assert 180 <= covered_count <= 198
