"""Tests that user errors produce a message, and not a traceback or a wrong score."""

import shutil
import zipfile

import numpy as np
import pytest
from fast_training import fast_training  # noqa: F401
from helpers import (
    FORMAT_1_DIRECTORY,
    REPOSITORY_ROOT,
    get_cli_error,
    read_csv_rows,
    read_scores,
    run_cli,
    save_image,
    write_mask_dataset,
)
from PIL import Image

import enformer_mm as em
from enformer_mm import Predictor
from enformer_mm.data.synthetic import draw_polyp_set, generate_class_dataset
from enformer_mm.errors import UserError
from enformer_mm.files.images import read_image

FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format2")
ONE_STEP_OPTIONS = ["--epochs", 1, "--steps", 1, "--size", 32, "--device", "cpu"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--seed 99999999999", "seed"),
        ("--cfg-options total_batch_size=0", "total_batch_size"),
        ("--cfg-options total_batch_size=many", "total_batch_size"),
        ("--cfg-options optim_wrapper.optimizer.lr=-1", "learning rate"),
        ("--cfg-options train_cfg.max_epoch=3", "max_epoch"),
        ("--cfg-options train_dataloader.sampler.repeat=3", "sampler.repeat"),
        ("--cfg-options param_scheduler.0.warmup=3", "warmup"),
        ("--processes 0", "processes"),
    ],
)
def test_train_rejects_invalid_settings(tmp_path, options, expected_message):
    data = write_mask_dataset(tmp_path / "data", range(10))
    train_command = ["train", "demo_seg", "--data", data, "--work-dir", tmp_path / "run"]
    assert expected_message in get_cli_error(*train_command, *options.split())


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [("total_batchsize = 4", "Did you mean total_batch_size"), ("epochs = 77", "reads epochs")],
)
def test_train_rejects_unused_key_in_config_file(
    tmp_path, synthetic_polyp_dataset, line, expected_message
):
    config = tmp_path / "mine.py"
    base_text = f"_base_ = {str(REPOSITORY_ROOT / 'configs/demo_seg.py')!r}\nwidth = 8\n"
    config.write_text(f"{base_text}model = dict(decode_head=dict(channels=width))\n{line}\n")
    message = get_cli_error(
        "train",
        config,
        "--data",
        synthetic_polyp_dataset,
        "--work-dir",
        tmp_path / "run",
        *ONE_STEP_OPTIONS,
    )
    assert expected_message in message
    assert "width" not in message


@pytest.mark.parametrize("name", ["best.pth", "a.safetensors", "a.onnx"])
def test_predictor_rejects_corrupted_model_file(tmp_path, name):
    run = shutil.copytree(FORMAT_1_DIRECTORY / "seg", tmp_path / "run")
    if name == "best.pth":
        with zipfile.ZipFile(run / name) as archive:
            largest_member = max(
                (member_name for member_name in archive.namelist() if "/data/" in member_name),
                key=lambda member_name: archive.getinfo(member_name).file_size,
            )
            offset = (run / name).read_bytes().index(archive.read(largest_member))
    else:
        shutil.copyfile((FORMAT_2_DIRECTORY / name).with_stem("seg"), run / name)
        offset = (run / name).stat().st_size * 9 // 10
    contents = bytearray((run / name).read_bytes())
    contents[offset : offset + 8] = bytes(8)
    (run / name).write_bytes(contents)
    with pytest.raises(UserError, match="damaged"):
        Predictor(run if name == "best.pth" else run / name)


def test_predictor_rejects_invalid_arguments():
    model = FORMAT_1_DIRECTORY / "seg.onnx"
    for arguments, options in ((([],), {}), ((None,), {}), ((model,), dict(batch_size=-1))):
        with pytest.raises(UserError):
            Predictor(*arguments, **options)
    assert Predictor(model, threshold=None).task.point.threshold == 0.5


def test_stream_allows_source_to_reuse_its_buffer():
    frames = [read_image(path) for path in sorted((FORMAT_1_DIRECTORY / "polyps/images").iterdir())]
    predictor, buffer = Predictor(FORMAT_1_DIRECTORY / "seg", "cpu"), np.empty_like(frames[0])

    def iter_camera_frames():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    for result, frame in zip(list(predictor.stream(iter_camera_frames())), frames, strict=True):
        assert np.allclose(result.probabilities, predictor(frame).probabilities, atol=1e-4)
        assert np.array_equal(result.image, frame)


def test_evaluation_excludes_reencoded_training_images(tmp_path, seg_run, synthetic_polyp_dataset):
    data = tmp_path / "copies"
    for path in synthetic_polyp_dataset.glob("*/*.png"):
        with Image.open(path) as image:
            rotated = image.transpose(Image.Transpose.ROTATE_90)
        if path.parent.name == "images":
            save_image(data / "images" / f"{path.stem}.jpg", rotated.resize((200, 200)), quality=90)
        else:
            save_image(
                data / "masks" / path.name, rotated.resize((200, 200), Image.Resampling.NEAREST)
            )
    run_cli("export", seg_run, tmp_path / "a.safetensors")
    for model in (seg_run, tmp_path / "a.safetensors"):
        run_cli(
            "test",
            model,
            "--data",
            data,
            "--out",
            output_directory := tmp_path / f"{model.name}_out",
        )
        assert read_scores(output_directory)["sets"]["copies"]["images"] == 7


def test_evaluation_reports_groups_shared_with_training(tmp_path, capsys):
    write_mask_dataset(
        tmp_path / "old", [f"{patient}/{n}" for patient in "abcdef" for n in range(3)]
    )
    run_cli(
        "train",
        "demo_seg",
        "--data",
        tmp_path / "old",
        "--work-dir",
        tmp_path / "run",
        *ONE_STEP_OPTIONS,
    )
    write_mask_dataset(tmp_path / "new", [f"{patient}/9" for patient in "abcdefxyz"], seed=1)
    command = ["test", tmp_path / "run", "--data", tmp_path / "new", "--out", tmp_path / "out"]
    assert "--allow-group-overlap" in get_cli_error(*command)
    run_cli(*command, "--allow-group-overlap")
    # One of the six shared patients was in the test split.
    assert read_scores(tmp_path / "out")["protocol"]["shared_groups"] == {"new": 5}
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text()):
        assert "new: 5 of its groups" in text
    exported_bytes = em.export(tmp_path / "run", tmp_path / "shared.safetensors").path.read_bytes()
    hashes = Predictor(tmp_path / "run").info.training_index.groups
    assert [group_hash.encode() in exported_bytes for group_hash in hashes] == [False] * 5


def test_compare_rejects_results_with_different_labels(tmp_path, cls_run):
    generate_class_dataset(tmp_path / "new", 1, seed=9)
    paths = sorted((tmp_path / "new").glob("*/*.png"))
    for name, label_paths in (("a", paths), ("b", paths[::-1])):
        rows = [
            f"{path},{label_path.parent.name},s"
            for path, label_path in zip(paths, label_paths, strict=True)
        ]
        (tmp_path / "all.csv").write_text("\n".join(["image,label,set", *rows]))
        em.test([cls_run, cls_run], data=tmp_path / "all.csv", out=tmp_path / name)
    assert "cannot be paired" in get_cli_error("compare", tmp_path / "a", tmp_path / "b")


def test_ensemble_result_gets_separate_default_directory(
    tmp_path, seg_run, synthetic_polyp_dataset
):
    run = shutil.copytree(seg_run, tmp_path / "run")
    assert em.test([run, seg_run], data=synthetic_polyp_dataset).directory == run / "test-2"


def test_summary_ignores_class_without_test_images(tmp_path):
    data = shutil.copytree(FORMAT_1_DIRECTORY / "findings", tmp_path / "data")
    for row in read_csv_rows(FORMAT_1_DIRECTORY / "cls/test/per_image.csv"):
        if row["label"] == "dyed" or row["predicted"] != row["label"]:
            (data / f"{row['image']}.png").unlink()
    run_cli("test", FORMAT_1_DIRECTORY / "cls", "--data", data, "--out", tmp_path / "out")
    summary = read_scores(tmp_path / "out")["sets"]["data"]
    assert (summary["accuracy"], summary["F1"]) == (1, 1)


@pytest.mark.parametrize("change", ["renamed class", "changed mask", "added image"])
def test_resume_rejects_changed_data(
    tmp_path, seg_run, cls_run, synthetic_polyp_dataset, synthetic_class_dataset, change
):
    is_classifier = change == "renamed class"
    run = shutil.copytree(cls_run if is_classifier else seg_run, tmp_path / "run")
    data = shutil.copytree(
        synthetic_class_dataset if is_classifier else synthetic_polyp_dataset, tmp_path / "data"
    )
    if is_classifier:
        (data / "bleeding").rename(data / "zz")
    elif change == "changed mask":
        for path in data.glob("masks/00*.png"):
            save_image(path, read_image(path)[::-1, :, 0])
    else:
        draw_polyp_set(tmp_path / "more", 2, seed=8)
        for path in (tmp_path / "more").glob("*/*.png"):
            path.rename(data / path.parent.name / f"new{path.name}")
    original_checkpoint = (run / "best.pth").read_bytes()
    message = get_cli_error("train", "--resume", "--work-dir", run, "--data", data, "--epochs", 9)
    assert {"renamed class": "classes", "changed mask": "changed"}.get(change, "added") in message
    assert (run / "best.pth").read_bytes() == original_checkpoint


def test_sweep_detects_changed_config_and_data(tmp_path):
    draw_polyp_set(data := tmp_path / "data/train", 12)
    draw_polyp_set(tmp_path / "data/test", 3, seed=1)
    text = f"_base_ = {str(REPOSITORY_ROOT / 'configs/demo_seg.py')!r}\n"
    (config := tmp_path / "mine.py").write_text(text)
    sweep_command = ["sweep", config, "--data", data.parent, "--out", tmp_path / "out"]
    sweep_command += ["--train=--epochs 1 --steps 1 --size 32", "--seeds", 0]
    run_cli(*sweep_command)
    config.write_text(text + "optim_wrapper = dict(optimizer=dict(lr=0.5))\n")
    for seeds in ([], [1]):
        assert "optim_wrapper differ" in get_cli_error(*sweep_command, *seeds)
    config.write_text(text + "model = dict(pretrained='other.pth')\n")
    assert "pretrained weights differ" in get_cli_error(*sweep_command, 1)
    config.write_text(text)
    draw_polyp_set(tmp_path / "data/test", 5, seed=2)
    run_cli(*sweep_command)
    assert read_scores(tmp_path / "out/mine/seed0/test")["sets"]["test"]["images"] == 5
    draw_polyp_set(data, 14)
    assert "added" in get_cli_error(*sweep_command)
