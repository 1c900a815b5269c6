"""Backward compatibility with the files of release 0.4.0 in tests/fixtures/format2."""

import hashlib
import json
import os
import shutil

import av
import pytest
from helpers import FORMAT_1_DIRECTORY, load_checkpoint, read_csv_rows, read_scores

import enformer_mm as em
from enformer_mm.files.outputs import OutputDirectory
from enformer_mm.inference.video import evaluation

VIDEO_MTIME_NS = 10**18
"""The mtime of procedure.mkv in the stored journal. Git does not preserve mtimes."""


@pytest.fixture
def stored_directory(tmp_path, monkeypatch):
    """Copy the format 2 fixtures and their datasets into `tmp_path`, and return the copy's path.

    The copy becomes the working directory.
    """
    directory = shutil.copytree(FORMAT_1_DIRECTORY.with_name("format2"), tmp_path / "stored")
    for name in ("polyps", "findings"):
        shutil.copytree(FORMAT_1_DIRECTORY / name, directory / name)
    os.utime(directory / "procedure.mkv", ns=(VIDEO_MTIME_NS, VIDEO_MTIME_NS))
    monkeypatch.chdir(directory)
    return directory


@pytest.mark.parametrize(
    ("run", "exports", "data_options", "metric_names"),
    [
        (
            "seg",
            ["seg.onnx", "seg.safetensors"],
            dict(data="polyps", polyp_values=(2,)),
            ("images", "mDice", "Dice", "HD95"),
        ),
        ("cls", ["cls.onnx"], dict(data="findings"), ("images", "accuracy", "F1")),
    ],
)
def test_stored_runs_and_exports_reproduce_scores_and_resume(
    stored_directory, run, exports, data_options, metric_names
):
    ((name, expected),) = read_scores(stored_directory / run / "test")["sets"].items()
    results = [em.test(model, **data_options) for model in (run, *exports)]
    for result in results:
        assert [result.sets[name][key] for key in metric_names] == pytest.approx(
            [expected[key] for key in metric_names], abs=1e-4
        )
    for difference in em.compare(f"{run}/test", results).differences:
        assert difference.mean == pytest.approx(0, abs=1e-4)

    stored_meta = load_checkpoint(stored_directory / run / "last.pth")["meta"]
    epoch_count = stored_meta["epoch"] + 1
    history = em.train(work_dir=run, resume=True, epochs=epoch_count, **data_options).history
    assert history[:-1] == stored_meta["history"]
    assert history[-1]["epoch"] == epoch_count


def test_study_resumes_without_training_and_loads_as_ensemble(stored_directory):
    expected = read_scores(stored_directory / "study/pooled")["sets"]["polyps"]
    weights = (stored_directory / "study/fold1/best.pth").read_bytes()
    pooled_result = em.crossval(
        "seg.py", data="polyps", out="study", folds=2, epochs=2, polyp_values=(2,)
    )
    assert pooled_result.sets["polyps"]["mDice"] == pytest.approx(expected["mDice"], abs=1e-4)
    assert (stored_directory / "study/fold1/best.pth").read_bytes() == weights
    assert len(em.Predictor("study").backends) == 2


def test_predictions_table_keeps_its_rows(stored_directory):
    (expected,) = read_csv_rows(stored_directory / "predicted/predictions.csv")
    em.predict("seg.onnx", "polyps/images/01.png", out="predicted")
    rows = read_csv_rows(stored_directory / "predicted/predictions.csv")
    assert rows[0] == expected
    assert rows[-1]["image"] == "01"


def test_interrupted_video_job_resumes_and_redacts_side_panel(stored_directory, caplog):
    em.predict("seg.onnx", "procedure.mkv", out="stopped")
    assert "resuming at 0.2 s" in caplog.text
    resumed, expected = (
        read_csv_rows(stored_directory / name / "videos/procedure.detections.csv")
        for name in ("stopped", "finished")
    )
    for column in ("frame", "id", "left", "right"):
        assert [row[column] for row in resumed] == [row[column] for row in expected]
    with av.open(stored_directory / "stopped/videos/procedure.mp4") as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert len(frames) == 12
    assert max(frame[18:30, :24].max() for frame in frames) < 40  # The panel's text was white.


def hash_text(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def relocate_evaluation_journal(video_path, output_directory):
    """Write the 0.4.0 journal of a.mkv to `output_directory`, keyed for `video_path`.

    Release 0.4.0 hashed a key string whose absolute paths depend on the test's directory.
    """
    boxes = ", ".join(
        f"TrackedBox(frame={frame}, id='1', edges=(40.0, 8.0, 70.0, 40.0), label=None, "
        "is_ignored=False)"
        for frame in range(12)
    )
    key = (
        f"('d8ae31e230c700ba', ('clips', 'a', None), {video_path!r}, 31595, {VIDEO_MTIME_NS}, "
        f"Tracks(path={video_path.with_suffix('.boxes.csv')!r}, boxes=[{boxes}], "
        "frames=range(0, 2000000), size=None))"
    )
    record = json.loads(output_directory.with_name("stopped_test_note.json").read_text())
    directory = output_directory / ".enformer-unfinished" / hash_text(f"'test {video_path}'")
    directory.mkdir(parents=True)
    (directory / "note.json").write_text(json.dumps(record | {"request": hash_text(key)}))


def test_resumed_video_evaluation_skips_finished_videos(stored_directory, monkeypatch):
    (directory := stored_directory / "clips").mkdir()
    rows = "".join(f"{frame},1,40,8,70,40\n" for frame in range(12))
    for name in "ab":  # The stored job finished a, and was stopped in b.
        shutil.copy2("procedure.mkv", directory / f"{name}.mkv")
        (directory / f"{name}.boxes.csv").write_text(f"frame,id,left,top,right,bottom\n{rows}")
    relocate_evaluation_journal(directory / "a.mkv", stored_directory / "stopped_test")
    scored_names, score_video = [], evaluation._score_video

    def record_name(predictor, video):
        scored_names.append(video.name)
        return score_video(predictor, video)

    monkeypatch.setattr(evaluation, "_score_video", record_name)
    resumed = em.test("seg.onnx", data="clips", out="stopped_test")
    assert scored_names == ["b"]
    assert resumed.sets["clips"]["videos"] == 2
    assert resumed.sets["clips"]["frame_sensitivity"] == 1


def test_default_output_directory_is_reused_for_stored_settings(stored_directory):
    input_key = ["../seg.onnx"], str((stored_directory / "polyps").resolve())
    with (
        OutputDirectory("seg_test") as outputs,
        outputs.stage_files(input_key) as staging_directory,
    ):
        (staging_directory / "scores.json").write_text("{}")
    settings_key = (  # The text that 0.4.0 hashed.
        f"(DataSource(data_root='{stored_directory / 'polyps'}', images=None, masks=None, "
        "negatives=None, group_by=None, classes='polyp=2', split_seed=0), "
        "{'tta': False, 'threshold': 0.4}, None, {})"
    )
    with (outputs.state_directory / "written").open("a") as file:
        file.write(f"\n{hash_text(settings_key)}")
    names = [
        em.test("seg.onnx", data="polyps", polyp_values=(2,), threshold=threshold).directory.name
        for threshold in (0.6, 0.4, 0.6)
    ]
    assert names == ["seg_test-2", "seg_test", "seg_test-2"]
