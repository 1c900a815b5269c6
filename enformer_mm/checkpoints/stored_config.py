"""The config that a run directory stores, and the config values that a checkpoint overrides."""

import logging
from contextlib import suppress
from pathlib import Path

from mmengine.config import Config

from enformer_mm.checkpoints.checkpoint import Checkpoint
from enformer_mm.checkpoints.runs import (
    RunDirectory,
    is_legacy_config,
    is_unedited_config,
    write_backup,
)
from enformer_mm.configuration.input_size import get_input_size, set_input_size
from enformer_mm.configuration.loading import format_config, load_config, resolve_preprocessor
from enformer_mm.configuration.lookup import get_config_task, get_config_value
from enformer_mm.configuration.runner_settings import find_unsupported_settings, is_uniform_sampler
from enformer_mm.errors import UserError
from enformer_mm.tasks.evaluator_settings import (
    get_configured_operating_point,
    infer_calibrated_flag,
)
from enformer_mm.tasks.model_info import ModelInfo

_INVOCATION_KEYS = ("work_dir", "resume", "launcher", "device", "experiment_name")
_log = logging.getLogger(__name__)


def save_config(run: RunDirectory, cfg: Config) -> None:
    """Write `cfg` to `run.config`, without per-invocation keys, so that the run is relocatable.

    An edited config.py is not rewritten if its settings equal those of `cfg`; otherwise it is
    copied to a backup file first.
    """
    text = _format_run_config(run, cfg)
    if run.config.is_file() and not is_unedited_config(run.config):
        with suppress(UserError):  # An edited config that does not load is backed up too.
            if _format_run_config(run, load_config(run.config)) == text:
                return
        write_backup(run.config)
    run.save_config(text)


def load_run_config(run: RunDirectory) -> Config:
    """Return the config that `run` was trained with."""
    return remove_ignored_settings(load_config(run.config), run.config)


def remove_ignored_settings(cfg: Config, path: Path) -> Config:
    """Return `cfg`, stored at `path`, without the settings that its legacy run ignored.

    A legacy run's config.py has no checksum. Removing the settings preserves the run's original
    behaviour on resume.
    """
    if not is_legacy_config(path):
        return cfg
    keys = [setting.key for setting in find_unsupported_settings(cfg)]
    sampler = get_config_value(cfg, "train_dataloader.sampler") or {}
    if not is_uniform_sampler(sampler):
        keys.append("train_dataloader.sampler.type")
    if not sampler.get("shuffle", True):
        keys.append("train_dataloader.sampler.shuffle")
    if "seed" in sampler:
        keys.append("train_dataloader.sampler.seed")
    if get_config_value(cfg, "default_hooks.checkpoint"):
        keys.append("default_hooks.checkpoint")
    for key in keys:
        parent_key, _, name = key.rpartition(".")
        parent = get_config_value(cfg, parent_key)
        del parent[name]
        if name == "split":
            parent.split = parent_key.partition("_")[0]
        elif name == "data_root":
            parent.data_root = cfg.train_dataloader.dataset.data_root
    if keys:
        _log.warning(f"{path}: ignoring {', '.join(keys)}, as the version that trained it did.")
    return cfg


def build_model_info(cfg: Config, checkpoint: Checkpoint) -> ModelInfo:
    """Return the `ModelInfo` of the model that `cfg` and `checkpoint` define.

    The operating point is read from `checkpoint`, unless `cfg.test_evaluator` overrides it.
    """
    stored_operating_point = checkpoint.meta.get("operating_point", {})
    is_calibrated = checkpoint.meta.get("calibrated")
    if is_calibrated is None:
        is_calibrated = infer_calibrated_flag(stored_operating_point, cfg.get("val_evaluator"))
    task = get_config_task(cfg).from_settings(
        checkpoint.classes, {**stored_operating_point, "calibrated": is_calibrated}
    )
    configured_operating_point = (
        get_configured_operating_point(cfg.get("test_evaluator")) if task.settings else {}
    )
    return ModelInfo(
        cfg.name,
        task.override_settings(configured_operating_point),
        get_input_size(cfg),
        checkpoint.training_index,
    )


def apply_checkpoint_input_size(cfg: Config, checkpoint: Checkpoint) -> Config:
    """Set the input size of `cfg` to the size stored in `checkpoint`, if any, and return `cfg`."""
    resolve_preprocessor(cfg)
    if get_input_size(cfg) and (size := checkpoint.meta.get("input_size")):
        set_input_size(cfg, size)
    return cfg


def _format_run_config(run: RunDirectory, cfg: Config) -> str:
    """Return the Python source of the settings in `cfg` that `run` stores."""
    settings = {key: value for key, value in cfg.to_dict().items() if key not in _INVOCATION_KEYS}
    if run.last.is_file():
        settings.update(load_from=None, finetune=False)
    return format_config(Config({**settings, "runner_type": "EnformerRunner"}))
