"""GastroFuse-Net, its staged training, and classifier runs."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import (
    REPOSITORY_ROOT,
    SMALL_CPU_OPTIONS,
    get_cli_error,
    have_equal_weights,
    load_checkpoint,
    make_subprocess_environment,
    read_csv_rows,
    read_scores,
    run_cli,
    save_image,
    to_strings,
)
from mmengine.registry import DefaultScope

from enformer_mm.cls.models import DeepCNN, GastroFuseNet, ShallowCNN
from enformer_mm.data.synthetic import generate_frame
from enformer_mm.errors import UserError

KVASIR_CLASSES = [
    *("dyed-lifted-polyps", "dyed-resection-margins", "esophagitis", "normal-cecum"),
    *("normal-pylorus", "normal-z-line", "polyps", "ulcerative-colitis"),
]


def has_branch_weights_in_fused_stage(run_directory):
    fused_weights = load_checkpoint(run_directory / "fused/best.pth")["state_dict"]
    return all(
        torch.equal(value, fused_weights[key.replace("backbone", f"backbone.{branch}")])
        for branch in ("shallow", "deep")
        for key, value in load_checkpoint(run_directory / branch / "best.pth")["state_dict"].items()
        if key.startswith("backbone")
    )


def test_staged_training_runs_in_two_processes_and_resumes(tmp_path, capsys):
    data_root, run_directory, rng = tmp_path / "kvasir", tmp_path / "run", np.random.default_rng(0)
    for name in KVASIR_CLASSES:
        for index in range(10):
            save_image(data_root / name / f"{index}.jpg", generate_frame(rng)[0][::2, ::2])
    config = tmp_path / "narrow.py"
    config.write_text(
        f"_base_ = {str(REPOSITORY_ROOT / 'configs/gastrofuse.py')!r}\n"
        "model = dict(backbone=dict(shallow=dict(widths=[8]), deep=dict(widths=[8, 16])))"
    )
    options = [
        "--data",
        data_root,
        "--work-dir",
        run_directory,
        "--epochs",
        1,
        "--steps",
        2,
        "--size",
        32,
        "--device",
        "cpu",
    ]
    command = to_strings(
        REPOSITORY_ROOT / "tools/dist_train.sh",
        config,
        2,
        *options,
    )
    subprocess.run(command, env=make_subprocess_environment(PYTHON=sys.executable), check=True)
    assert has_branch_weights_in_fused_stage(run_directory)

    moved_directory = shutil.move(run_directory, tmp_path / "moved")
    shutil.rmtree(moved_directory / "fused")
    modified_time = (moved_directory / "deep/last.pth").stat().st_mtime_ns
    run_cli("train", "--resume", "--work-dir", moved_directory, "--device", "cpu")
    assert (moved_directory / "deep/last.pth").stat().st_mtime_ns == modified_time

    run_cli("test", config, moved_directory / "fused/best.pth", "--data", data_root)
    assert "ulcerative-colitis" in capsys.readouterr().out
    per_class = read_scores(moved_directory / "fused/test")["sets"]["kvasir"]["per_class"]
    assert {name: entry["images"] for name, entry in per_class.items()} == dict.fromkeys(
        KVASIR_CLASSES, 2
    )

    extension_options = "--epochs", 2, "--cfg-options", "best_after=1"
    run_cli(
        "train", "--resume", "--work-dir", moved_directory, "--device", "cpu", *extension_options
    )
    assert load_checkpoint(moved_directory / "deep/best.pth")["meta"]["epoch"] == 2
    assert has_branch_weights_in_fused_stage(moved_directory)
    assert (moved_directory / "earlier_fused/test/scores.json").exists()


def test_branches_have_the_published_channels():
    def list_conv_channels(network):
        return [
            layer.out_channels for layer in network.modules() if isinstance(layer, torch.nn.Conv2d)
        ]

    assert list_conv_channels(ShallowCNN()) == [32, 32, 64, 64, 86, 86]
    assert list_conv_channels(DeepCNN()) == [32] * 3 + [64] * 3 + [128] * 3 + [256] * 3
    assert DeepCNN().dense.weight.shape == (256, 256)


def test_gastrofuse_accepts_any_backbone_but_requires_weights_if_frozen():
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        vit = dict(type="TimmEncoder", model_name="test_vit", pretrained=False)
        network = GastroFuseNet(vit, dict(type="ResNet", depth=18), frozen=True)
    assert network(torch.zeros(2, 3, 64, 64))[0].shape == (2, 64 + 512, 1, 1)
    assert not any(layer.training for layer in network.train().modules())
    with pytest.raises(UserError, match="shallow branch is frozen but has no trained weights"):
        network.init_weights()


def test_classifier_run_writes_consistent_results(cls_run):
    rows = read_csv_rows(cls_run / "test/per_image.csv")
    assert len(rows) == 12
    accuracy = np.mean([row["predicted"] == row["image"].split("/")[0] for row in rows])
    assert read_scores(cls_run / "test")["sets"]["findings"]["accuracy"] == pytest.approx(accuracy)
    assert (cls_run / "test/confusion_matrix.png").is_file()
    assert {"loss", "accuracy", "gastro/loss", "gastro/accuracy"} < load_checkpoint(
        cls_run / "last.pth"
    )["meta"]["history"][0].keys()


def test_fine_tuning_adapts_to_different_classes(tmp_path, cls_run, synthetic_class_dataset):
    data_root, tuned_directory = (
        shutil.copytree(synthetic_class_dataset, tmp_path / "data"),
        tmp_path / "tuned",
    )
    shutil.rmtree(data_root / "dyed")
    (data_root / "normal").rename(data_root / "clean")
    assert "The classes differ" in get_cli_error(
        "test", cls_run, "--data", data_root, "--out", tmp_path / "out"
    )
    run_cli(
        "train",
        "--from",
        cls_run,
        "--data",
        data_root,
        "--work-dir",
        tuned_directory,
        "--freeze-encoders",
        "--epochs",
        1,
        *SMALL_CPU_OPTIONS,
    )
    assert have_equal_weights(cls_run / "best.pth", tuned_directory / "last.pth", "backbone")
    checkpoint = load_checkpoint(tuned_directory / "best.pth")
    assert checkpoint["meta"]["dataset_meta"]["classes"] == ["bleeding", "clean", "polyp"]
    assert checkpoint["state_dict"]["head.layers.1.fc.bias"].shape == (3,)
