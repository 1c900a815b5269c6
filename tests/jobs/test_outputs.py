"""A job replaces only unmodified files that an earlier job wrote for the same input."""

import resource
import shutil
import subprocess

import pytest
from helpers import (
    CLI_COMMAND,
    FORMAT_1_DIRECTORY,
    get_cli_error,
    make_noise_image,
    make_rectangle_mask,
    read_csv_rows,
    run_cli,
    save_image,
    to_strings,
)

RUN_DIRECTORY, DATA_DIRECTORY = FORMAT_1_DIRECTORY / "seg", FORMAT_1_DIRECTORY / "polyps"
DATA_OPTIONS = ["--data", DATA_DIRECTORY, "--polyp-values", 2]


def test_predict_keeps_corrected_mask_and_processes_other_images(tmp_path):
    run_cli("predict", RUN_DIRECTORY, DATA_DIRECTORY / "images/00.png", "--out", tmp_path)
    corrected_mask = save_image(tmp_path / "masks/00.png", make_rectangle_mask(32, 40)).read_bytes()
    images = [DATA_DIRECTORY / "images/00.png", DATA_DIRECTORY / "images/01.png"]
    assert "masks/00.png would be replaced" in get_cli_error(
        "predict", RUN_DIRECTORY, *images, "--out", tmp_path
    )
    assert (tmp_path / "masks/00.png").read_bytes() == corrected_mask
    assert {row["image"] for row in read_csv_rows(tmp_path / "predictions.csv")} == {"00", "01"}


@pytest.mark.parametrize("command", ["predict", "explain"])
def test_output_rejects_different_input_with_same_name(tmp_path, command):
    frame, output_directory = tmp_path / "card/frame001.png", tmp_path / "out"
    for _ in range(2):
        run_cli(
            command,
            RUN_DIRECTORY,
            save_image(frame, make_noise_image(0)),
            "--out",
            output_directory,
        )
    original_contents = {path: path.read_bytes() for path in output_directory.glob("[!.]*/*")}
    assert "another input" in get_cli_error(
        command, RUN_DIRECTORY, save_image(frame, make_noise_image(1)), "--out", output_directory
    )
    assert original_contents == {
        path: path.read_bytes() for path in output_directory.glob("[!.]*/*")
    }


def test_predict_keeps_edited_table(tmp_path):
    run_cli("predict", RUN_DIRECTORY, DATA_DIRECTORY / "images/00.png", "--out", tmp_path)
    table_path = tmp_path / "predictions.csv"
    table_path.write_text(edited_text := table_path.read_text() + "my note\n")
    assert "edited" in get_cli_error(
        "predict", RUN_DIRECTORY, DATA_DIRECTORY / "images/01.png", "--out", tmp_path
    )
    assert table_path.read_text() == edited_text


@pytest.mark.parametrize("name", ["scores.json", "maps/polyps/00.png"])
def test_evaluation_keeps_user_files(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert name in get_cli_error("test", RUN_DIRECTORY, *DATA_OPTIONS, "--out", tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_evaluation_rejects_output_inside_recorded_data(tmp_path, monkeypatch):
    shutil.copytree(DATA_DIRECTORY, tmp_path / "polyps")
    monkeypatch.chdir(tmp_path)
    assert "inside the input" in get_cli_error("test", RUN_DIRECTORY, "--out", "polyps/masks")


def test_score_and_compare_keep_user_files(tmp_path):
    for name in ("scores.json", "scores.csv"):
        (tmp_path / name).write_text("mine")
    score_arguments = [RUN_DIRECTORY / "test/maps", DATA_DIRECTORY, "--polyp-values", 2]
    assert "scores.json" in get_cli_error("score", *score_arguments, "--out", tmp_path)
    assert "scores.csv" in get_cli_error("compare", RUN_DIRECTORY / "test", "--out", tmp_path)
    assert {path.read_text() for path in tmp_path.glob("[!.]*")} == {"mine"}


@pytest.mark.parametrize("name", ["a.onnx", "a.safetensors"])
def test_export_replaces_only_unmodified_export_of_same_model(tmp_path, name):
    for _ in range(2):
        run_cli("export", RUN_DIRECTORY, tmp_path / name)
    assert "would be replaced" in get_cli_error(
        "export", FORMAT_1_DIRECTORY / "cls", tmp_path / name
    )
    (tmp_path / name).write_text("mine")
    assert "would be replaced" in get_cli_error("export", RUN_DIRECTORY, tmp_path / name)
    assert (tmp_path / name).read_text() == "mine"


def test_concurrent_predict_jobs_keep_all_rows(tmp_path):
    for index in range(120):
        save_image(tmp_path / f"in{index % 2}/{index}.png", make_noise_image(index))
    processes = [
        subprocess.Popen(
            to_strings(
                *CLI_COMMAND,
                "predict",
                FORMAT_1_DIRECTORY / "cls.onnx",
                directory,
                "--out",
                tmp_path / "out",
            )
        )
        for directory in (tmp_path / "in0", tmp_path / "in1")
    ]
    assert [process.wait(300) for process in processes] == [0, 0]
    assert sorted(
        int(row["image"]) for row in read_csv_rows(tmp_path / "out/predictions.csv")
    ) == list(range(120))


def test_export_reports_full_disk_without_traceback(tmp_path):
    process = subprocess.run(
        to_strings(*CLI_COMMAND, "export", RUN_DIRECTORY, tmp_path / "a.onnx"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert "Cannot write" in process.stderr
    assert "Traceback" not in process.stderr
    assert not (tmp_path / "a.onnx").exists()


@pytest.mark.parametrize("name", ["splits.json", "curves.png"])
def test_train_keeps_user_files(tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert name in get_cli_error("train", "demo_seg", *DATA_OPTIONS, "--work-dir", tmp_path)
    assert (tmp_path / name).read_text() == "mine"
