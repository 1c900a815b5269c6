"""Tests that the runner either applies or rejects each data loader and hook setting."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from fast_training import fast_training  # noqa: F401
from helpers import get_cli_error, load_checkpoint, run_cli, write_mask_dataset
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.registry import DATA_SAMPLERS, DATASETS
from mmpretrain.datasets import RepeatAugSampler

from enformer_mm.checkpoints.runs import RunDirectory
from enformer_mm.configuration.loading import format_config, load_config
from enformer_mm.configuration.overrides import ConfigOverrides
from enformer_mm.engine.global_state import preserve_global_state
from enformer_mm.engine.loaders import (
    configure_train_loader,
    configure_val_loader,
    configure_workers,
)
from enformer_mm.engine.optim_wrapper import EnformerOptimWrapper, configure_optim_wrapper
from enformer_mm.engine.process_group import LaunchOptions
from enformer_mm.engine.run_config import resolve_training_config
from enformer_mm.engine.run_setup import describe_unmeasured_false_alarms
from enformer_mm.engine.runner import EnformerRunner
from enformer_mm.errors import UserError

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
TINY_OPTIONS = ["--steps", 1, "--size", 32, "--device", "cpu"]
LEGACY_HEADER = "# Written by enformer: every setting of this run.\n"


def sample_indices(sampler_config, epoch=0, run_seed=0):
    """Return the indices that `sampler_config` yields in `epoch` for 12 samples, batch size 4."""
    dataset = {"type": BaseDataset, "lazy_init": True}
    cfg = Config({"optim_wrapper": {}, "total_batch_size": 4})
    loader = configure_train_loader({"dataset": dataset, "sampler": sampler_config}, cfg)
    seeded_dataset = DATASETS.build(loader["dataset"])
    seeded_dataset.dataset = range(12)
    default_args = {"dataset": seeded_dataset, "seed": run_seed}
    sampler = DATA_SAMPLERS.build(loader["sampler"], default_args=default_args)
    sampler.set_epoch(epoch)
    return [index for index, _ in sampler]


def resolve_demo_config(work_dir, cfg_options):
    overrides = ConfigOverrides(cfg_options=cfg_options)
    return resolve_training_config(
        "demo_seg", None, work_dir, overrides, LaunchOptions(), resume=False
    )


@pytest.mark.parametrize("sampler_type", ["DefaultSampler", "InfiniteSampler"])
def test_upstream_samplers_apply_shuffle_and_seed(sampler_type):
    assert sample_indices({"type": sampler_type, "shuffle": False}) == list(range(12))
    shuffled_indices = sample_indices({"type": sampler_type, "shuffle": True})
    assert shuffled_indices != sorted(shuffled_indices) == list(range(12))
    seeded_config = {"type": sampler_type, "seed": 7}
    assert (
        sample_indices(seeded_config, run_seed=1)
        == sample_indices(seeded_config, run_seed=2)
        != shuffled_indices
    )


def test_train_loader_uses_indices_of_registered_sampler():
    expected = RepeatAugSampler(range(12), num_repeats=2, seed=5)
    expected.set_epoch(3)
    sampler = {"type": "mmpretrain.RepeatAugSampler", "num_repeats": 2}
    assert sample_indices(sampler, epoch=3, run_seed=5) == list(expected)
    assert len(sample_indices(sampler | {"repeats": 3})) == 36
    assert len(sample_indices(sampler | {"max_steps": 2})) == 8


def test_loader_options_override_device_defaults():
    options = {"num_workers": 2, "pin_memory": False, "persistent_workers": False}
    assert configure_workers(options, CUDA) == options
    assert configure_workers({"pin_memory": True}, CPU)["pin_memory"]
    assert not configure_workers({"persistent_workers": True}, CPU)["persistent_workers"]
    assert configure_val_loader({"batch_size": 2}, CUDA)["batch_size"] == 2


def test_optim_wrapper_uses_configured_dtype_and_loss_scale():
    options = {"type": "AmpOptimWrapper", "dtype": "float16", "optimizer": {"type": "SGD"}}
    assert configure_optim_wrapper(options, CPU, mixed=True)["dtype"] == "float16"
    weight = torch.ones(1, requires_grad=True)
    wrapper = EnformerOptimWrapper(
        torch.optim.SGD([weight], lr=0.5), "cpu", "float16", loss_scale=512.0
    )
    wrapper.update_params(weight.sum())
    assert (wrapper.loss_scaler.get_scale(), weight.item()) == (512, 0.5)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("train_dataloader.batch_sampler", {"type": "AspectRatioBatchSampler"}),
        ("train_dataloader.drop_last", False),
        ("train_dataloader.sampler", "DefaultSampler"),
        ("train_dataloader.sampler.shufle", False),
        ("train_dataloader.dataset.split", "test"),
        ("val_dataloader.dataset.data_root", "other_hospital"),
        ("default_hooks.runtime_info", {"type": "IterTimerHook"}),
        ("default_hooks.checkpoint.out_dir", "elsewhere"),
        ("work_dir", "elsewhere"),
    ],
)
def test_config_resolution_rejects_unsupported_setting(tmp_path, key, value):
    with pytest.raises(UserError, match=key):
        resolve_demo_config(tmp_path, {key: value})


def test_legacy_run_drops_unsupported_settings_on_resume(tmp_path):
    cfg = load_config("demo_seg")
    cfg.train_dataloader.update(sampler={"type": "Misspelt", "repeats": 2}, drop_last=False)
    cfg.val_dataloader.dataset.data_root = "other_hospital"
    RunDirectory(tmp_path).config.write_text(LEGACY_HEADER + format_config(cfg))
    resumed_config = resolve_training_config(
        None, None, tmp_path, ConfigOverrides(), LaunchOptions(), resume=True
    ).cfg
    assert resumed_config.train_dataloader.sampler == {"repeats": 2}
    assert "drop_last" not in resumed_config.train_dataloader
    assert resumed_config.val_dataloader.dataset.data_root == "data/polyp"


@pytest.mark.parametrize(
    ("scope", "polyp_areas", "expects_warning"),
    [("mmseg", [0.1, 0.2], True), ("mmseg", [0.1, 0], False), ("mmpretrain", [0.1], False)],
)
def test_segmentor_warns_without_polyp_free_validation_frames(scope, polyp_areas, expects_warning):
    split = {"val": [SimpleNamespace(polyp_area=area) for area in polyp_areas]}
    warning = describe_unmeasured_false_alarms(Config({"default_scope": scope}), split)
    assert ("--negatives" in (warning or "")) is expects_warning


def test_runner_validates_unresolved_config(tmp_path):
    cfg = load_config("demo_seg")
    cfg.update(work_dir=str(tmp_path), device="cpu")
    cfg.train_dataloader.drop_last = False
    with preserve_global_state():
        runner = EnformerRunner.from_cfg(cfg)
        with pytest.raises(UserError, match="drop_last=False is not supported"):
            runner.train()


def test_train_rejects_misspelt_sampler(tmp_path):
    data = write_mask_dataset(tmp_path / "data", range(10))
    command = ["train", "demo_seg", "--data", data, "--work-dir", tmp_path / "run", *TINY_OPTIONS]
    option = "train_dataloader.sampler.type=DefautSampler"
    assert "DefautSampler" in get_cli_error(*command, "--cfg-options", option)


def test_checkpoint_hook_keeps_its_settings_after_resume(tmp_path):
    data = write_mask_dataset(tmp_path / "data", range(10))
    original_run, copied_run = tmp_path / "original", tmp_path / "copy"
    hook_options = ["interval=1", "max_keep_ckpts=2", "save_best=auto", "save_optimizer=False"]
    run_cli(
        *("train", "demo_seg", "--data", data, "--work-dir", original_run, *TINY_OPTIONS),
        *("--epochs", 2, "--cfg-options"),
        *(f"default_hooks.checkpoint.{option}" for option in hook_options),
    )
    original_files = sorted(original_run.glob("*.pth"))
    shutil.copytree(original_run, copied_run)
    run_cli("train", "--resume", "--work-dir", copied_run, "--epochs", 3, "--device", "cpu")
    assert sorted(path.name for path in copied_run.glob("epoch_*")) == [
        "epoch_2.pth",
        "epoch_3.pth",
    ]
    assert len(list(copied_run.glob("best_polyp_score_epoch_*.pth"))) == 1
    assert sorted(original_run.glob("*.pth")) == original_files
    checkpoint = load_checkpoint(copied_run / "epoch_3.pth")
    assert checkpoint["meta"]["epoch"] == 3
    assert "optimizer" not in checkpoint

    config = copied_run / "config.py"
    config.write_text(config.read_text().replace("lr=0.003", "lr=0.001"))
    assert "optim_wrapper.optimizer changed" in get_cli_error(
        "train", "--resume", "--work-dir", copied_run
    )
