import shutil

import cv2
import numpy as np
from helpers import get_cli_error, read_csv_rows, run_cli, save_image, write_mask_dataset

from enformer_mm.data.duplicates import find_near_duplicates
from enformer_mm.files.images import read_image


def test_check_finds_inserted_copies(tmp_path, real_data_directory):
    kvasir = real_data_directory / "polyp/TestDataset/Kvasir"
    names = sorted(path.name for path in (kvasir / "images").iterdir())[:40]
    for kind in ("images", "masks"):
        for split, split_names in (("train", names[:30]), ("test", names[30:])):
            (tmp_path / "data" / split / kind).mkdir(parents=True)
            for name in split_names:
                shutil.copyfile(kvasir / kind / name, tmp_path / "data" / split / kind / name)
        exact, lossy, large = (read_image(kvasir / kind / name) for name in names[:3])
        save_image(tmp_path / "data/test" / kind / "exact.png", exact)
        save_image(tmp_path / "data/test" / kind / "lossy.jpg", lossy, quality=40)
        save_image(tmp_path / "data/test" / kind / "small.jpg", cv2.resize(large, (200, 200)))
    assert "exact.png" in get_cli_error("check", tmp_path / "data", "--out", tmp_path / "out")
    rows = read_csv_rows(tmp_path / "out/duplicates.csv")
    duplicates = {(r["first"].split("/")[-1], r["second"].split("/")[-1], r["kind"]) for r in rows}
    assert duplicates == {
        (names[0], "exact.png", "exact"),
        (names[1], "lossy.jpg", "copy"),
        (names[2], "small.jpg", "copy"),
    }
    assert read_image(tmp_path / "out/contact_sheet.jpg").std() > 20
    assert "--drop-test-copies" in get_cli_error(
        "train", "demo_seg", "--data", tmp_path / "data", "--work-dir", tmp_path / "run"
    )


def test_check_lists_clinicdb_near_duplicates_across_splits(tmp_path, real_data_directory):
    run_cli("check", real_data_directory / "polyp", "--out", tmp_path)
    rows = read_csv_rows(tmp_path / "duplicates.csv")
    cross_split = [
        r for r in rows if r["second_in"] == "CVC-ClinicDB" and r["first_in"].startswith("Train")
    ]
    assert len(cross_split) >= 5
    for row in cross_split:  # Frames are numbered in the order of their videos.
        first, second = (
            int(row[key].split("/")[-1].removesuffix(".png")) for key in ("first", "second")
        )
        assert abs(first - second) < 26


def test_near_duplicate_search_scales_to_fifty_thousand_images():
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((50_000, 144), np.float32)
    vectors[-100:] = vectors[:100] + 0.2 * rng.standard_normal((100, 144), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    pairs = find_near_duplicates(vectors, ["a"] * len(vectors))
    assert {(i, j) for i, j, _ in pairs} == {(i, 49_900 + i) for i in range(100)}


def test_check_reports_a_patient_in_two_splits(tmp_path, capsys):
    write_mask_dataset(tmp_path / "train", ["ann/1", "bob/1", "cy/1"])
    write_mask_dataset(tmp_path / "test", ["bob/2"], seed=1)
    assert "inflates scores: bob" in get_cli_error("check", tmp_path)
    run_cli("check", tmp_path, "--allow-group-overlap")
    assert "same patients: bob" in capsys.readouterr().out


def test_check_recognises_class_directories(synthetic_class_dataset, capsys):
    run_cli("check", synthetic_class_dataset)
    assert "bleeding 15 (25%)" in capsys.readouterr().out
