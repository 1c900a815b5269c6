"""Tests of every job on synthetic lesions of two classes."""

import shutil

import numpy as np
import onnxruntime
import pytest
from fast_training import fast_training, skip_slow_output  # noqa: F401
from helpers import read_csv_rows, read_scores, save_image
from PIL import Image
from recordings import write_video

import enformer_mm as em
from enformer_mm.data.synthetic import generate_frame
from enformer_mm.files.images import read_image

CLASS_NAMES = ("polyp", "<i>dyed")
CLASS_RULES = "polyp=1,<i>dyed=2,ignore=3"


def write_two_class_dataset(directory, count, seed):
    """Write a dataset of `count` frames to `directory`, and return `directory`.

    Every fourth frame has the minority class, and every third has rows with the ignore label.
    """
    rng = np.random.default_rng(seed)
    for index in range(count):
        class_index = (1, 2, 1, 1, 1, 2, 1, 0)[index % 8]
        image, mask = generate_frame(rng, ("normal", "polyp", "dyed")[class_index])
        labels = np.uint8(class_index) * (mask > 0)
        if index % 3 == 0:
            labels[:8] = 3
        save_image(directory / f"images/{index:02}.png", image)
        save_image(directory / f"masks/{index:02}.png", labels)
    return directory


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Return a directory with two datasets, a trained run and its test result."""
    directory = tmp_path_factory.mktemp("study")
    options = dict(classes=CLASS_RULES, device="cpu")
    data, new = (
        write_two_class_dataset(directory / "data", 80, 0),
        write_two_class_dataset(directory / "new", 16, 1),
    )
    with skip_slow_output():
        run = em.train(
            "demo_seg", data=data, work_dir=directory / "run", epochs=8, size=64, **options
        )
    em.test(run, data=new, out=directory / "test", **options)
    return directory


def test_run_learns_both_classes(study):
    summary = read_scores(study / "test")["sets"]["new"]
    assert summary["lesion_confusion"] == [[10, 0], [0, 4]]
    assert all(summary["classes"][name]["Dice"] > 0.75 for name in CLASS_NAMES)
    assert "Dice(polyp)" in read_csv_rows(study / "test/per_image.csv")[0]


def test_score_reproduces_test_scores_from_saved_maps(study):
    rescored = em.score(
        study / "test/maps", study / "new", classes=CLASS_RULES, out=study / "rescored"
    )
    assert read_scores(rescored.directory)["sets"] == read_scores(study / "test")["sets"]


def test_binary_masks_score_union_of_classes(study, tmp_path):
    for path in (study / "new/masks").iterdir():
        save_image(tmp_path / "d/masks" / path.name, np.isin(Image.open(path), (1, 2)))
        save_image(tmp_path / "d/images" / path.name, read_image(study / "new/images" / path.name))
    tuned = em.train(
        start_from=study / "run",
        data=study / "data",
        classes="a=1,b=2",
        work_dir=tmp_path / "run",
        epochs=1,
        steps=1,
        device="cpu",
    )
    summary = em.test(tuned, data=tmp_path / "d", device="cpu").sets["d"]
    assert "classes" not in summary
    assert summary["Dice"] > 0.7


def test_image_predictions_include_class(study, tmp_path):
    em.predict(study / "run", study / "new/images", out=tmp_path, tta=True, device="cpu")
    rows = {row["image"]: row for row in read_csv_rows(tmp_path / "predictions.csv")[::-1]}
    assert [rows[name]["class"] for name in ("00", "01")] == list(CLASS_NAMES)
    with Image.open(tmp_path / "masks/01.png") as mask:
        assert mask.mode == "P"
        assert np.count_nonzero(np.asarray(mask) == 2) == int(rows["01"]["area"])
    (figure,) = em.explain(study / "run", study / "new/images/01.png", out=tmp_path).figures
    assert read_image(figure).std() > 0


def test_video_detections_include_class(study, tmp_path):
    write_video(tmp_path / "in/v.mkv", [read_image(study / "new/images/01.png")] * 12)
    em.predict(study / "run", tmp_path / "in/v.mkv", out=tmp_path / "out", device="cpu")
    for name in ("frames", "detections"):
        assert read_csv_rows(tmp_path / f"out/videos/v.{name}.csv")[0]["class"] == CLASS_NAMES[1]
    assert CLASS_NAMES[1] in read_csv_rows(tmp_path / "out/videos/v.events.csv")[0].values()


def test_multiclass_run_resumes_with_history(study, tmp_path):
    shutil.copytree(study / "run", tmp_path / "run")
    run = em.train("demo_seg", work_dir=tmp_path / "run", resume=True, epochs=9, device="cpu")
    assert [entry["epoch"] for entry in run.history] == list(range(1, 10))
    assert run.history[-1]["polyp/score"] > 0.7


def test_exports_match_torch_predictions(study, tmp_path):
    image, run = read_image(study / "new/images/01.png"), study / "run"
    expected_result = em.Predictor(run, "cpu")(image)
    exports = [em.export(run, tmp_path / name) for name in ("m.safetensors", "m.onnx")]
    calibration_data = write_two_class_dataset(tmp_path / "calibration", 8, 2)
    int8 = em.export(
        run, tmp_path / "q.onnx", int8=True, data=calibration_data, classes=CLASS_RULES
    )
    for model in (*exports, int8, [run, exports[1]]):
        result = em.Predictor(model, "cpu")(image)
        assert result.polyps[0].label == CLASS_NAMES[1]
        assert np.mean(result.labels != expected_result.labels) < (0.01 if model is int8 else 1e-4)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert session.get_outputs()[0].shape[2:] == ["height", "width"]
    (probabilities,) = session.run(None, {"images": image[None]})[0]
    expected = [1 - expected_result.probabilities, *expected_result.class_probabilities.values()]
    assert np.abs(probabilities - expected).max() < 1e-3


def test_report_page_shows_each_class(study, browser_page):
    browser_page.goto((study / "test/report.html").as_uri())
    assert browser_page.locator(".confusion td").all_inner_texts() == ["10", "", "", "4"]
    assert browser_page.locator("i").count() == 0
    assert "called <i>dyed" in browser_page.locator(".key").last.inner_text()
