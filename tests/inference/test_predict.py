import shutil

import numpy as np
import pytest
from helpers import FORMAT_1_DIRECTORY, get_cli_error, read_csv_rows, run_cli, save_image
from PIL import Image

from enformer_mm import Predictor
from enformer_mm.data.synthetic import draw_polyp_set
from enformer_mm.errors import UserError
from enformer_mm.files.images import read_image
from enformer_mm.files.maps import read_map


@pytest.mark.parametrize("options", [[], ["--tta"]])
def test_predicted_masks_equal_thresholded_evaluation_maps(tmp_path, seg_run, options):
    draw_polyp_set(tmp_path / "new", 6, seed=7)
    run_cli("test", seg_run, "--data", tmp_path / "new", "--out", tmp_path / "tested", *options)
    run_cli("predict", seg_run, tmp_path / "new/images", "--out", tmp_path / "out", *options)
    rows = read_csv_rows(tmp_path / "out/predictions.csv")
    for name in ("000", "001", "002", "003", "004", "005"):
        expected = read_map(tmp_path / f"tested/maps/new/{name}.png") / 65535 >= 0.5
        assert np.array_equal(read_map(tmp_path / f"out/masks/{name}.png"), expected * 255)
        assert sum(int(row["area"] or 0) for row in rows if row["image"] == name) == expected.sum()


def test_classifier_predictions_match_evaluation(tmp_path, cls_run, synthetic_class_dataset):
    run_cli("predict", cls_run, synthetic_class_dataset, "--out", tmp_path)
    rows_by_image = {row["image"]: row for row in read_csv_rows(tmp_path / "predictions.csv")}
    for row in read_csv_rows(cls_run / "test/per_image.csv"):
        assert rows_by_image[row["image"]]["label"] == row["predicted"]
        assert float(rows_by_image[row["image"]]["confidence"]) == pytest.approx(
            float(row["confidence"]), abs=1e-5
        )


def test_predict_handles_corrupt_file_and_duplicate_stems(
    tmp_path, seg_run, synthetic_polyp_dataset
):
    for directory, name in (("a", "000"), ("b", "001")):
        save_image(
            tmp_path / directory / "x.png",
            read_image(synthetic_polyp_dataset / f"images/{name}.png"),
        )
    (tmp_path / "b/bad.jpg").write_text("no")
    assert "bad.jpg" in get_cli_error(
        "predict", seg_run, tmp_path / "a", tmp_path / "b", "--out", tmp_path / "out"
    )
    for directory in "ab":
        assert (
            read_map(tmp_path / f"out/masks/{directory}/x.png").shape
            == read_image(tmp_path / directory / "x.png").shape[:2]
        )
    assert {row["image"] for row in read_csv_rows(tmp_path / "out/predictions.csv")} == {
        "a/x",
        "b/x",
    }


def test_predict_keeps_dataset_masks(tmp_path, seg_run, synthetic_polyp_dataset):
    data = shutil.copytree(synthetic_polyp_dataset, tmp_path / "data")
    assert "masks" in get_cli_error("predict", seg_run, data / "images", "--out", data)
    assert (data / "masks/000.png").read_bytes() == (
        synthetic_polyp_dataset / "masks/000.png"
    ).read_bytes()


def test_repeated_predict_keeps_earlier_rows(tmp_path, seg_run, synthetic_polyp_dataset):
    for name in ("000", "001", "000"):
        run_cli(
            "predict", seg_run, synthetic_polyp_dataset / f"images/{name}.png", "--out", tmp_path
        )
    assert [row["image"] for row in read_csv_rows(tmp_path / "predictions.csv")] == ["001", "000"]


def test_predictor_validates_inputs_and_averages_models(seg_run, cls_run, synthetic_polyp_dataset):
    path, predictor = synthetic_polyp_dataset / "images/000.png", Predictor(seg_run, "cpu")
    image = read_image(path)
    result = predictor(path)
    assert np.array_equal(result.probabilities, predictor(image).probabilities)
    assert result.polyps[0].confidence == pytest.approx(result.probabilities.max(), abs=1e-4)
    assert len(predictor(np.stack([image] * 5))) == 5
    with pytest.raises(UserError, match="uint8 RGB"):
        predictor(image / 255)
    with pytest.raises(UserError, match="path or a NumPy array"):
        predictor(Image.fromarray(image))
    with pytest.raises(UserError, match="between 0 and 1"):
        Predictor(seg_run, threshold=50)
    with pytest.raises(UserError, match="classes differ"):
        Predictor([seg_run, cls_run])
    other_run = FORMAT_1_DIRECTORY / "seg"
    mean = (result.probabilities + Predictor(other_run, "cpu")(image).probabilities) / 2
    assert np.allclose(Predictor([seg_run, other_run], "cpu")(image).probabilities, mean)


def test_cropped_prediction_covers_whole_frame(seg_run, synthetic_polyp_dataset):
    image, ground_truth = (
        read_image(synthetic_polyp_dataset / "images/000.png"),
        read_map(synthetic_polyp_dataset / "masks/000.png") > 0,
    )
    padding = ((10, 20), (130, 5))
    mask = Predictor(seg_run, crop=True)(np.pad(image, (*padding, (0, 0)))).mask
    assert (mask & np.pad(ground_truth, padding)).sum() / (
        mask | np.pad(ground_truth, padding)
    ).sum() > 0.7
