import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from helpers import (
    get_cli_error,
    make_noise_image,
    make_rectangle_mask,
    read_csv_rows,
    read_scores,
    run_cli,
    save_image,
    write_mask_dataset,
)
from hypothesis import given
from hypothesis import strategies as st
from reference_scores import compute_reference_scores
from scipy import ndimage
from scipy.spatial.distance import cdist

from enformer_mm.data.samples import Sample
from enformer_mm.postprocessing.detection import ConnectedRegions, OperatingPoint
from enformer_mm.scoring.benchmark import compute_benchmark_scores
from enformer_mm.scoring.calibration import choose_operating_point, compute_validation_scores
from enformer_mm.scoring.operating import compute_hausdorff_95, count_lesions
from enformer_mm.scoring.segmentation import SetScores, score_image

PUBLISHED_SCORES = {
    "CVC-ClinicDB": [0.89901, 0.84919, 0.89628, 0.93621, 0.96266, 0.97898, 0.00930],
    "CVC-300": [0.87101, 0.79674, 0.84330, 0.92532, 0.95000, 0.97160, 0.00987],
}


def make_box_mask(*bounds, shape=(20, 30)):
    mask = np.zeros(shape, bool)
    for top, left, bottom, right in bounds:
        mask[top:bottom, left:right] = True
    return mask


@pytest.mark.parametrize("name", PUBLISHED_SCORES)
def test_score_matches_pranet_toolbox(tmp_path, real_data_directory, name):
    run_cli(
        "score",
        real_data_directory / "pranet-maps" / name,
        real_data_directory / "polyp/TestDataset" / name,
        "--out",
        tmp_path,
    )
    actual = {row["image"]: row for row in read_csv_rows(tmp_path / "per_image.csv")}
    expected = read_csv_rows(real_data_directory / f"pranet-maps/{name}.expected.csv")
    assert len(actual) == len(expected)
    for row in expected:
        for key in row.keys() - {"image"}:
            assert float(actual[row["image"]][key]) == pytest.approx(
                float(row[key]), abs=2e-4 if key == "wFm" else 1e-7
            )
    summary = read_scores(tmp_path)["sets"][name]
    keys = ("mDice", "mIoU", "wFm", "Sm", "mEm", "maxEm", "MAE")
    assert [summary[key] for key in keys] == pytest.approx(PUBLISHED_SCORES[name], abs=2e-5)
    assert summary["already_stretched"]
    assert "false_alarm_rate" not in summary


def test_score_lists_missing_maps(real_data_directory):
    message = get_cli_error(
        "score", real_data_directory / "pranet-maps", real_data_directory / "polyp"
    )
    assert "100 of Kvasir's 100 maps" in message
    assert "cju0u82z3cuma0835wlxrnrjv" in message


@given(
    st.tuples(st.integers(0, 19), st.integers(0, 29), st.integers(1, 30), st.integers(1, 40)),
    st.sampled_from(
        [(np.uint8, 0, 255), (np.uint8, 30, 91), (np.uint8, 77, 77), (np.uint16, 900, 40_001)]
    ),
    st.integers(0, 99),
)
def test_benchmark_scores_match_reference_implementation(box, levels, seed):
    """Compare on rectangular masks, which have no nearest-pixel ties and often touch the border."""
    (top, left, height, width), (dtype, low, high) = box, levels
    truth = make_box_mask((top, left, top + height, left + width))
    levels = np.random.default_rng(seed).integers(low, high + 1, truth.shape).astype(dtype)
    assert compute_benchmark_scores(levels, truth).values == pytest.approx(
        compute_reference_scores(levels, truth), abs=1e-6
    )


@pytest.mark.parametrize("level", [0, 100, 255, None])
@pytest.mark.parametrize(
    "mask",
    [
        make_box_mask(),
        ~make_box_mask(),
        make_box_mask((5, 5, 6, 6)),
        make_box_mask((19, 29, 20, 30)),
        make_box_mask((0, 0, 20, 4)),
        np.ones((1, 1), bool),
    ],
)
def test_scores_are_finite_for_degenerate_masks(mask, level):
    levels = mask * np.uint8(255) if level is None else np.full(mask.shape, level, np.uint8)
    set_scores = SetScores()
    set_scores.add_row(*score_image(Sample("a", "s", Path()), levels, mask, OperatingPoint()))
    summary = set_scores.summarise_rows()
    json.dumps([summary, set_scores.rows[0].values], allow_nan=False)
    assert ("mDice" in summary) == mask.any() != ("false_alarm_rate" in summary)


def test_hd95_matches_scipy():
    first, second = make_box_mask((2, 2, 12, 14)), make_box_mask((4, 5, 20, 17), (0, 25, 3, 30))
    outlines = [np.argwhere(mask & ~ndimage.binary_erosion(mask)) for mask in (first, second)]
    distances = cdist(*outlines)
    expected = max(np.percentile(distances.min(axis=axis), 95) for axis in (0, 1))
    assert compute_hausdorff_95(first, second) == pytest.approx(expected)
    with patch("enformer_mm.scoring.operating._MAX_BRUTE_FORCE_PAIRS", 0):  # Use the k-d tree.
        assert compute_hausdorff_95(first, second) == pytest.approx(expected)
    assert compute_hausdorff_95(make_box_mask(shape=(3, 4)), ~make_box_mask(shape=(3, 4))) == 5


def test_lesions_match_one_to_one():
    truth = make_box_mask((0, 0, 5, 11), (10, 20, 15, 25))
    predicted = make_box_mask((0, 0, 5, 5), (0, 6, 5, 11), (14, 24, 20, 30))
    assert count_lesions(predicted, truth) == {"lesions": 2, "detections": 3, "matched": 1}


def test_operating_point_filters_by_threshold_area_and_confidence():
    large, small = make_box_mask((0, 0, 10, 10)), make_box_mask((15, 20, 17, 23))
    levels = (large * 153 + small * 255).astype(np.uint8)
    operating_points = [
        OperatingPoint(),
        OperatingPoint(0.7),
        OperatingPoint(0.5, 0.1),
        OperatingPoint(0.5, 0.1, 0.9),
    ]
    assert compute_validation_scores(levels, large, operating_points) == [200 / 206, 0, 1, 0]
    assert compute_validation_scores(levels, make_box_mask(), operating_points) == [0, 0, 0, 1]
    polyps = ConnectedRegions(levels, 0.5).list_polyps(operating_points[0])
    assert [(p.box, p.area, p.confidence) for p in polyps] == [
        ((20, 15, 23, 17), 6, 1),
        ((0, 0, 10, 10), 100, 0.6),
    ]


def test_calibration_rejects_operating_point_that_reduces_recall():
    polyps, negatives = np.full((100, 3), 0.9), np.zeros((40, 3))
    polyps[:1, 1] = polyps[:10, 2] = 0
    negatives[:10, 1] = negatives[:, 2] = 1
    assert (
        choose_operating_point(np.vstack([polyps, negatives]), np.arange(140) < 100, [None] * 140)
        == 1
    )


@pytest.mark.parametrize(("video_count", "expected_index"), [(1, 0), (2, 0), (8, 1)])
def test_calibration_requires_improvement_on_multiple_videos(video_count, expected_index):
    scores = np.vstack([np.full((100, 2), 0.9), np.tile([0, 1], (40, 1))])
    groups = [None] * 100 + [f"video{i % video_count}" for i in range(40)]
    assert choose_operating_point(scores, np.arange(140) < 100, groups) == expected_index


def test_score_does_not_normalize_maps_of_polyp_free_frames(tmp_path):
    write_mask_dataset(tmp_path / "data", "a")
    save_image(tmp_path / "maps/data/a.png", make_rectangle_mask())
    for name, level in (("faint", 20), ("alarm", 200), ("quiet", 0), ("dim", 127)):
        save_image(tmp_path / f"clean/{name}.png", make_noise_image(level))
        save_image(tmp_path / f"maps/polyp-free/{name}.png", make_rectangle_mask() // 255 * level)
    run_cli(
        "score",
        tmp_path / "maps",
        tmp_path / "data",
        "--negatives",
        tmp_path / "clean",
        "--out",
        tmp_path / "out",
    )
    sets = read_scores(tmp_path / "out")["sets"]
    assert (sets["data"]["Dice"], sets["polyp-free"]["false_alarm_rate"]) == (1, 0.25)


def test_score_requires_resize_for_mismatched_size(tmp_path):
    write_mask_dataset(tmp_path / "data", "a")
    save_image(tmp_path / "maps/a.png", make_rectangle_mask(48, 64))
    assert "--resize" in get_cli_error("score", tmp_path / "maps", tmp_path / "data")
    run_cli("score", tmp_path / "maps", tmp_path / "data", "--resize", "--out", tmp_path / "out")
    assert read_scores(tmp_path / "out")["sets"]["data"]["Dice"] == 1
