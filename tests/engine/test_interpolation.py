"""Tests of the weight interpolation in fine-tuning without polyp-free frames."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fast_training import fast_training  # noqa: F401
from helpers import SMALL_CPU_OPTIONS, load_checkpoint, run_cli, write_mask_dataset
from mmengine.config import Config

from enformer_mm.checkpoints.checkpoint import Checkpoint
from enformer_mm.engine.interpolation import (
    WeightInterpolationHook,
    select_interpolation_coefficient,
)

CLASSES = ["background", "polyp"]


@pytest.mark.parametrize(
    ("overrides", "polyp_free_count", "expected"),
    [
        ({}, 0, 0.5),
        ({}, 1, 0.5),
        ({}, 10, 0),
        ({"initial_weight_share": 0}, 0, 0),
        ({"initial_weight_share": 0.25}, 10, 0.25),
        ({"finetune": False}, 0, 0),
        ({"model.decode_head.presence_index": None}, 0, 0),
        ({"train_dataloader.dataset.metainfo.classes": ["background", "a", "b"]}, 0, 0),
    ],
)
def test_interpolation_coefficient_depends_on_config_and_polyp_free_count(
    overrides, polyp_free_count, expected
):
    cfg = Config({"finetune": True, "model": {"decode_head": {"presence_index": 2}}})
    cfg.merge_from_dict({"train_dataloader.dataset.metainfo.classes": CLASSES} | overrides)
    checkpoint = Checkpoint(Path("initial.pth"), {"meta": {"dataset_meta": {"classes": CLASSES}}})
    samples = [SimpleNamespace(polyp_area=0.1 * (i >= polyp_free_count)) for i in range(50)]
    assert select_interpolation_coefficient(cfg, checkpoint, samples) == expected


def test_hook_interpolates_weights_only_during_validation():
    runner = SimpleNamespace(network=torch.nn.Linear(1, 1, bias=False))
    hook, weight = WeightInterpolationHook(0.25), runner.network.weight
    torch.nn.init.constant_(weight, 2)
    hook.before_train(runner)
    torch.nn.init.constant_(weight, 6)
    hook.before_val_epoch(runner)
    assert weight.item() == 5
    hook.after_val_epoch(runner)
    assert weight.item() == 6


def test_resumed_fine_tuning_keeps_initial_weights(tmp_path, seg_run, capsys):
    data, run = write_mask_dataset(tmp_path / "data", range(10)), tmp_path / "run"
    options = ["--work-dir", run, "--steps", 1, *SMALL_CPU_OPTIONS]
    run_cli("train", "--from", seg_run, "--data", data, "--epochs", 1, *options)
    assert capsys.readouterr().out.count("False alarms are not measured") == 2
    run_cli("train", "--resume", "--epochs", 2, *options)
    initial_weights, last_checkpoint = (
        load_checkpoint(seg_run / "best.pth")["state_dict"],
        load_checkpoint(run / "last.pth"),
    )
    key = "decode_head.conv_seg.weight"
    trained_weight = last_checkpoint["interpolation"]["trained"][key]
    assert not trained_weight.equal(initial_weights[key])
    torch.testing.assert_close(
        last_checkpoint["state_dict"][key],
        (initial_weights[key] + trained_weight) / 2,
        atol=1e-7,
        rtol=0,
    )
