"""The guarantees of the data layer, tested through the commands."""

import gc
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from exports import EXPORTS, Export
from helpers import (
    get_cli_error,
    make_noise_image,
    read_scores,
    run_cli,
    save_image,
    write_mask_dataset,
)
from matplotlib.figure import Figure

from enformer_mm.files.images import read_image
from enformer_mm.files.shipped import CONFIG_DIRECTORY

SMALL_RUN_OPTIONS = ["--size", 32, "--device", "cpu"]


@pytest.fixture(autouse=True)
def disabled_overheads(monkeypatch):
    """Stub `gc.collect` and `Figure.savefig`, which account for half of a short run's duration."""
    monkeypatch.setattr(gc, "collect", lambda: 0)
    monkeypatch.setattr(Figure, "savefig", lambda _figure, path, **_options: Path(path).touch())


@pytest.fixture
def seg_config(tmp_path_factory):
    """Return the path of a `demo_seg` config with a single encoder, to reduce training time."""
    path = tmp_path_factory.mktemp("config") / "single_encoder.py"
    encoder = dict(type="TimmEncoder", model_name="test_resnet", pretrained=False)
    base = str(CONFIG_DIRECTORY / "demo_seg.py")
    path.write_text(f"_base_ = {base!r}\nmodel = dict(encoders=[{encoder!r}])\n")
    return path


def train_one_epoch(config, data, run_directory, *options):
    paths = ["--data", data, "--work-dir", run_directory]
    run_cli("train", config, *paths, "--epochs", 1, *SMALL_RUN_OPTIONS, *options)


@pytest.mark.parametrize("write_export", EXPORTS)
def test_commands_accept_every_layout_without_conversion(tmp_path, seg_config, write_export):
    write_export(data := Export(tmp_path / "data"))
    options = [f"--{key}={value}" for key, value in data.options.items()]
    is_segmentation = any(truth is not None for truth, _ in data.rows.values())
    run_cli("check", data.root, "--out", tmp_path / "checked", *options)
    train_one_epoch(
        seg_config if is_segmentation else "demo_cls", data.root, tmp_path / "run", *options
    )
    if {expected.get("split") for _, expected in data.rows.values()} == {"train", "val"}:
        assert "validated on every one" in get_cli_error(
            "test", tmp_path / "run", "--data", data.root
        )
        return
    results = []
    for source, source_options in ((data.root, options), (tmp_path / "checked/manifest.csv", [])):
        output_directory = tmp_path / f"tested{len(results)}"
        run_cli(
            "test",
            tmp_path / "run",
            "--data",
            source,
            "--out",
            output_directory,
            "--device",
            "cpu",
            *source_options,
        )
        results.append(read_scores(output_directory)["sets"])
    assert results[0] == results[1] != {}
    if is_segmentation:
        run_cli(
            "score", output_directory / "maps", data.root, "--out", tmp_path / "scored", *options
        )
        for name, scores in read_scores(tmp_path / "scored")["sets"].items():
            assert scores.get("mDice") == results[0][name].get("mDice")


def test_resaved_training_images_are_not_scored(tmp_path, seg_run, synthetic_polyp_dataset):
    for path in synthetic_polyp_dataset.glob("*/*.png"):
        resized = np.rot90(cv2.resize(read_image(path), (120, 120)))
        save_image(
            (tmp_path / "data" / path.relative_to(synthetic_polyp_dataset)).with_suffix(".jpg"),
            resized,
        )
    run_cli(
        "test", seg_run, "--data", tmp_path / "data", "--out", tmp_path / "out", "--device", "cpu"
    )
    assert read_scores(tmp_path / "out")["sets"]["data"]["images"] == 7


def test_test_command_reports_groups_shared_with_training(tmp_path, seg_config, capsys):
    write_mask_dataset(tmp_path / "data/train", [f"p{n}/1" for n in range(6)])
    write_mask_dataset(tmp_path / "data/test", ["p1/2", "p2/2", "new/1"], seed=1)
    options = ["--data", tmp_path / "data", "--work-dir", tmp_path / "refused", *SMALL_RUN_OPTIONS]
    assert "--allow-group-overlap" in get_cli_error("train", seg_config, *options)
    train_one_epoch(seg_config, tmp_path / "data", tmp_path / "run", "--allow-group-overlap")
    capsys.readouterr()
    run_cli("test", tmp_path / "run", "--data", tmp_path / "data", "--out", tmp_path / "out")
    assert read_scores(tmp_path / "out")["protocol"]["shared_groups"] == {"test": 2}
    assert "group" in capsys.readouterr().out


def test_resume_rejects_renamed_class(tmp_path):
    for n in range(12):
        save_image(tmp_path / f"data/{'ab'[n % 2]}/{n}.png", make_noise_image(n))
    train_one_epoch("demo_cls", tmp_path / "data", tmp_path / "run")
    best = (tmp_path / "run/best.pth").read_bytes()
    shutil.move(tmp_path / "data/a", tmp_path / "data/z")
    options = [
        "--data",
        tmp_path / "data",
        "--work-dir",
        tmp_path / "run",
        "--epochs",
        2,
        *SMALL_RUN_OPTIONS,
    ]
    assert "The classes differ" in get_cli_error("train", "demo_cls", *options, "--resume")
    assert (tmp_path / "run/best.pth").read_bytes() == best
