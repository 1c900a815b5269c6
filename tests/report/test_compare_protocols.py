"""`compare` on results of videos, and on results with different operating points."""

import json
from pathlib import Path

import numpy as np
import pytest

from enformer_mm.data.samples import Sample
from enformer_mm.errors import UserError
from enformer_mm.jobs.compare import compare
from enformer_mm.postprocessing.detection import OperatingPoint
from enformer_mm.report.results import Scores, StoredResult
from enformer_mm.report.video_scores import MixedScores, ScoredVideo, VideoScores
from enformer_mm.scoring.segmentation import score_image
from enformer_mm.scoring.video import COUNTS
from enformer_mm.tasks.segmentation import SegmentationTask

DEFAULT_TASK = SegmentationTask(("polyp",))
UNCALIBRATED_TASK = SegmentationTask(("polyp",), OperatingPoint(min_area=0.001))
CALIBRATED_TASK = SegmentationTask(("polyp",), OperatingPoint(0.7), calibrated=True)


def build_video_scores(
    false_alarms, *, detected=1, polyps=2, reference="boxes", task=DEFAULT_TASK
) -> VideoScores:
    counts = dict.fromkeys(COUNTS, 0) | {"frames": 100, "minutes": 2.0, "polyps": polyps}
    counts |= {"polyps_found": detected, "polyp_tracks": detected}
    videos = [
        ScoredVideo(
            "clips", f"-{n}", None, counts | {"false_alarms": count}, [], reference=reference
        )
        for n, count in enumerate(false_alarms)
    ]
    return VideoScores(videos, task.settings | task.provenance)


def save_video_scores(directory, false_alarms, **options):
    build_video_scores(false_alarms, **options).save_results(directory)
    return directory


def build_image_scores(task: SegmentationTask) -> Scores:
    mask = np.pad(np.ones((8, 8), np.uint8), 4)
    rows = [score_image(Sample(name, "s", Path()), 255 * mask, mask, task.point) for name in "ab"]
    scores = task.summarise_scores(rows, {"model": "polyp_v1"})
    scores._write_page = lambda directory: None  # The page needs image files.
    return scores


def save_image_scores(directory, task):
    build_image_scores(task).save_results(directory)
    return directory


def test_compare_pairs_results_by_video(tmp_path):
    first = save_video_scores(tmp_path / "a", [4, 6, 8])
    second = save_video_scores(tmp_path / "b", [1, 2, 3], detected=2)
    comparison = compare(first, second, out=tmp_path / "tables", published=True)
    sensitivity, false_alarms = comparison.differences
    assert (sensitivity.key, sensitivity.mean) == ("polyp_sensitivity", 0.5)
    assert (false_alarms.key, false_alarms.mean) == ("false_alarms_per_minute", -2)
    assert sensitivity.interval[0] < 0 < sensitivity.interval[1]  # 3 of 6 against 6 of 6.
    assert false_alarms.p_value == pytest.approx(2 * 2 / 2**3, abs=0.03)  # Holm, over two tests.
    assert "polyp_sensitivity" in (tmp_path / "tables/scores.csv").read_text()


def test_compare_averages_seeds_of_video_results(tmp_path):
    seeds = [save_video_scores(tmp_path / f"seed{n}", [n, n]) for n in (2, 6)]
    results = {"base": save_video_scores(tmp_path / "base", [0, 0]), "new": seeds}
    (difference,) = compare(results, metrics=["false_alarms_per_minute"]).differences
    assert difference.mean == 2


def test_compare_skips_score_undefined_for_one_model(tmp_path):
    first, second = (save_video_scores(tmp_path / str(n), [0, 0], detected=n) for n in (1, 0))
    assert compare(first, second, metrics=["tracks_per_polyp"]).differences == []


def test_compare_pairs_mixed_image_and_video_results(tmp_path):
    for name, false_alarms in (("a", [1, 1]), ("b", [3, 5])):
        videos = build_video_scores(false_alarms, detected=0, polyps=0)
        MixedScores(build_image_scores(DEFAULT_TASK), videos).save_results(tmp_path / name)
    differences = compare(tmp_path / "a", tmp_path / "b").differences
    assert {d.key: d.mean for d in differences} == {"mDice": 0, "false_alarms_per_minute": 1.5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"polyps": 3}, "different videos, boxes"),
        ({"reference": "moved boxes"}, "different videos, boxes"),
        ({"task": UNCALIBRATED_TASK}, "--min-area 0.0"),
    ],
)
def test_compare_rejects_incomparable_video_results(tmp_path, options, message):
    first = save_video_scores(tmp_path / "a", [1, 2])
    with pytest.raises(UserError, match=message):
        compare(first, save_video_scores(tmp_path / "b", [1, 2], **options))


def test_compare_rejects_edited_video_counts(tmp_path):
    path = save_video_scores(tmp_path / "a", [1, 77]) / "per_video.csv"
    path.write_text(path.read_text().replace(",77,", ",7,"))
    with pytest.raises(UserError, match=r"per_video\.csv: no longer agrees"):
        compare(path.parent)


def test_compare_validates_operating_point_only_for_dependent_scores(tmp_path):
    results = (
        save_image_scores(tmp_path / "a", UNCALIBRATED_TASK),
        save_image_scores(tmp_path / "b", DEFAULT_TASK),
    )
    assert compare(results).differences[0].key == "mDice"
    with pytest.raises(UserError, match=r"--min-area 0\.001"):
        compare(results, metrics=["Dice"])


def test_compare_accepts_calibrated_operating_point_unless_overridden(tmp_path):
    baseline = save_image_scores(tmp_path / "a", DEFAULT_TASK)
    assert compare(
        baseline, save_image_scores(tmp_path / "b", CALIBRATED_TASK), metrics=["Dice"]
    ).differences
    overridden = save_image_scores(
        tmp_path / "c", CALIBRATED_TASK.override_settings({"threshold": 0.9})
    )
    with pytest.raises(UserError, match=r"--threshold 0\.5"):
        compare(baseline, overridden)


def test_stored_result_clears_calibrated_flag_of_legacy_polyp_v1(tmp_path):
    path = save_image_scores(tmp_path / "a", UNCALIBRATED_TASK) / "scores.json"
    stored = json.loads(path.read_text())
    del stored["protocol"]["point_overridden"]
    stored["protocol"]["calibrated"] = True
    path.write_text(json.dumps(stored))
    assert StoredResult.from_directory(path).protocol["calibrated"] is False
