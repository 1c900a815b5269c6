"""Backward compatibility with the files of release 0.3.0 in tests/fixtures/format1."""

import json
import shutil

import pytest
from helpers import FORMAT_1_DIRECTORY, load_checkpoint, read_csv_rows, read_scores

import enformer_mm as em
from enformer_mm.report.results import StoredResult


@pytest.fixture
def stored_directory(tmp_path, monkeypatch):
    """Copy the format 1 fixtures into `tmp_path`, and return the copy's path.

    The copy becomes the working directory, since the fixtures' data paths are relative to it.
    """
    monkeypatch.chdir(directory := shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "stored"))
    return directory


@pytest.mark.parametrize(
    ("run", "data_options", "metric_names"),
    [
        ("seg", dict(data="polyps", polyp_values=(2,)), ("images", "mDice", "wFm", "Dice", "HD95")),
        ("cls", dict(data="findings"), ("images", "accuracy", "F1", "MCC")),
    ],
)
def test_stored_runs_and_exports_reproduce_scores_and_resume(
    stored_directory, run, data_options, metric_names
):
    ((name, expected),) = read_scores(stored_directory / run / "test")["sets"].items()
    results = [em.test(run), em.test(f"{run}.onnx", **data_options)]
    results.append(em.test(em.export(run, "new.safetensors"), **data_options))
    for result in results:
        assert [result.sets[name][key] for key in metric_names] == pytest.approx(
            [expected[key] for key in metric_names], abs=1e-4
        )
    assert results[0].directory.name == "test-2"
    differences = em.compare(f"{run}/test", results).differences
    assert [difference.mean for difference in differences] == pytest.approx([0] * 3, abs=1e-4)

    stored_meta = load_checkpoint(stored_directory / run / "last.pth")["meta"]
    history = em.train(work_dir=run, resume=True, epochs=11).history
    assert history[:10] == stored_meta["history"]
    assert history[10]["loss"] < history[0]["loss"]
    assert (
        load_checkpoint(stored_directory / run / "last.pth")["meta"]["seen"] == stored_meta["seen"]
    )
    em.train(start_from=run, work_dir="tuned", epochs=1)


def test_stored_result_excludes_absent_class_from_macro_average(stored_directory):
    path = stored_directory / "cls/test/scores.json"
    scores = json.loads(path.read_text())
    summary = scores["sets"]["findings"]
    expected, summary["F1"] = summary["F1"], summary["F1"] * 2 / 3
    summary["per_class"]["absent"] = {**summary["per_class"]["dyed"], "images": 0, "F1": 0.0}
    path.write_text(json.dumps(scores))
    assert StoredResult.from_directory(path).sets["findings"]["F1"] == pytest.approx(expected)


def test_documented_run_reproduces_stored_outputs_on_real_images(tmp_path, real_data_directory):
    run, data = real_data_directory.parent / "runs/enformer_fast", tmp_path / "real"
    for subdirectory in ("images", "masks"):
        (data / subdirectory).mkdir(parents=True)
        for path in sorted(
            (real_data_directory / "polyp/TestDataset/Kvasir" / subdirectory).iterdir()
        )[:4]:
            shutil.copyfile(path, data / subdirectory / path.name)
    for name, rows in json.loads(
        (FORMAT_1_DIRECTORY / "enformer_fast_outputs.json").read_text()
    ).items():
        if name in ("test", "tta"):
            em.test(run, data=data, out=tmp_path / name, tta=name == "tta", device="cpu")
        else:
            em.predict(run, data / "images", out=tmp_path / name, crop=name == "crop", device="cpu")
        (path,) = (tmp_path / name).glob("p*.csv")
        for actual_row, expected_row in zip(read_csv_rows(path), rows, strict=True):
            assert actual_row["image"] == expected_row.pop("image")
            assert {key: float(actual_row[key]) for key in expected_row} == pytest.approx(
                expected_row, rel=2e-4, abs=2e-5
            )
