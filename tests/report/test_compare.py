import numpy as np
import pytest
from helpers import (
    get_cli_error,
    make_rectangle_mask,
    read_csv_rows,
    run_cli,
    save_image,
    write_mask_dataset,
)

NAMES = ["=1+1", "<b>x", *"abcdefghij"]


@pytest.fixture
def score_shifted_masks(tmp_path):
    """Return a function that scores masks offset by `shift` pixels and returns the result path.

    The masks are 16 pixels wide, so Dice = 1 − shift/16.
    """

    def score_model(model_name, shift, *options, names=NAMES):
        data = write_mask_dataset(tmp_path / f"data{len(names)}/set", names)
        for name in names:
            save_image(
                tmp_path / "maps" / model_name / f"{name}.png",
                np.roll(make_rectangle_mask(), shift, axis=1),
            )
        run_cli(
            "score", tmp_path / "maps" / model_name, data, "--out", tmp_path / model_name, *options
        )
        return tmp_path / model_name

    return score_model


def test_compare_averages_seeds_and_tests_differences(tmp_path, score_shifted_masks):
    base, first, second = (
        score_shifted_masks("base", 0),
        score_shifted_masks("s1", 2),
        score_shifted_masks("s2", 4),
    )
    run_cli(
        "compare",
        base,
        f"new={first}",
        f"new={second}",
        "--metrics",
        "Dice",
        "--out",
        tmp_path / "out",
    )
    new_row = read_csv_rows(tmp_path / "out/scores.csv")[1]
    assert (new_row["model"], new_row["source"], float(new_row["Dice"])) == (
        "new",
        "2 seeds",
        13 / 16,
    )
    assert float(new_row["Dice_sd"]) == pytest.approx(np.std([14 / 16, 12 / 16], ddof=1))
    (difference,) = read_csv_rows(tmp_path / "out/differences.csv")
    assert float(difference["difference"]) == pytest.approx(-3 / 16)
    assert float(difference["p_holm"]) == pytest.approx(2 / 2**12, abs=1e-3)
    assert r"0.812 $\pm$ 0.088" in (tmp_path / "out/scores.tex").read_text()


def test_compare_escapes_names_in_every_format(tmp_path, score_shifted_masks):
    run_cli(
        "compare",
        score_shifted_masks("=1+1", 0),
        score_shifted_masks("<b>x_&%\\y", 1),
        "--out",
        tmp_path / "out",
    )
    assert read_csv_rows(tmp_path / "out/scores.csv")[0]["model"] == "'=1+1"
    assert "'=1+1" in [row["image"] for row in read_csv_rows(tmp_path / "=1+1/per_image.csv")]
    assert (
        r"\textless{}b\textgreater{}x\_\&\%\textbackslash{}y"
        in (tmp_path / "out/scores.tex").read_text()
    )
    assert r"\<b\>x" in (tmp_path / "out/scores.md").read_text()


def test_compare_rejects_incomparable_results(tmp_path, score_shifted_masks):
    base = score_shifted_masks("base", 0)
    assert "different images" in get_cli_error(
        "compare", base, score_shifted_masks("fewer", 0, names=NAMES[:5])
    )
    assert "threshold" in get_cli_error(
        "compare", base, score_shifted_masks("strict", 0, "--threshold", 0.9)
    )
    assert "not a result" in get_cli_error("compare", base, tmp_path)
    csv_path = base / "per_image.csv"
    csv_path.write_text(csv_path.read_text().replace(",1.0,", ",n/a,", 1))
    assert "no longer agrees" in get_cli_error("compare", base)


def test_compare_pairs_classifiers_by_accuracy(tmp_path, cls_run):
    run_cli("compare", f"a={cls_run / 'test'}", f"b={cls_run / 'test'}", "--out", tmp_path)
    (row,) = read_csv_rows(tmp_path / "differences.csv")
    assert (row["score"], float(row["difference"]), float(row["p_holm"])) == ("accuracy", 0, 1)


def test_compare_labels_published_rows(tmp_path, real_data_directory):
    run_cli(
        "score",
        real_data_directory / "pranet-maps/CVC-300",
        real_data_directory / "polyp/TestDataset/CVC-300",
        "--out",
        tmp_path / "measured",
    )
    run_cli("compare", tmp_path / "measured", "--published", "--out", tmp_path / "out")
    rows = {row["model"]: row for row in read_csv_rows(tmp_path / "out/scores.csv")}
    assert len(rows) == 18
    assert (rows["EnFormer"]["source"], rows["EnFormer"]["mDice"]) == ("EnFormer paper", "0.8925")
