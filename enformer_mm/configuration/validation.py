"""Validation of the config errors that mmengine would ignore, or report as a traceback."""

import re
from difflib import get_close_matches

from mmengine.config import Config

from enformer_mm.configuration.lookup import get_config_value
from enformer_mm.configuration.runner_settings import find_unsupported_settings
from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.nested import iter_nodes
from enformer_mm.validation import require_fraction, require_integer

_UPSTREAM_KEYS = """
    activation_checkpointing auto_scale_lr compile custom_hooks custom_imports data_preprocessor
    default_hooks default_scope env_cfg experiment_name find_unused_parameters launcher load_from
    log_level log_processor model model_wrapper_cfg optim_wrapper param_scheduler randomness resume
    runner_type sync_bn test_cfg test_dataloader test_evaluator test_pipeline train_cfg
    train_dataloader tta_model tta_pipeline val_cfg val_dataloader val_evaluator visualizer work_dir
"""
_PLUGIN_KEYS = """
    best_after best_metric cuda_graphs device drop_test_copies finetune freeze_encoders input_size
    initial_weight_share name origin precision staged total_batch_size
"""
TOP_LEVEL_KEYS = frozenset((_UPSTREAM_KEYS + _PLUGIN_KEYS).split())
_COMMAND_OPTIONS = {"work_dir": "--work-dir", "resume": "--resume", "launcher": "--launcher"}
_MIN_VALUES = {
    "total_batch_size": 1,
    "randomness.seed": 0,
    "train_cfg.max_epochs": 1,
    "train_cfg.val_interval": 1,
    "optim_wrapper.accumulative_counts": 1,
    "train_dataloader.batch_size": 1,
    "train_dataloader.num_workers": 0,
    "train_dataloader.sampler.seed": 0,
    "train_dataloader.sampler.repeats": 1,
    "train_dataloader.sampler.max_steps": 1,
    "train_dataloader.dataset.polyp_free_repeats": 1,
    "val_dataloader.batch_size": 1,
    "default_hooks.logger.interval": 1,
}


def require_known_key(cfg: Config, key: str) -> None:
    """Raise a `UserError` unless `--cfg-options` may set the dotted `key` in `cfg`."""
    if key in _COMMAND_OPTIONS:
        raise UserError(f"--cfg-options {key}: use {_COMMAND_OPTIONS[key]} instead.")
    if (top_level_key := key.partition(".")[0]) not in TOP_LEVEL_KEYS:
        hint = (
            " It is only a variable of the config file."
            if top_level_key in cfg
            else _suggest_key(top_level_key)
        )
        raise UserError(f"--cfg-options {key}: nothing reads {top_level_key}.{hint}")


def require_no_unused_keys(cfg: Config) -> None:
    """Raise a `UserError` that lists the unused top-level keys of `cfg`, if there are any.

    Variables that the config file references are allowed. An unreferenced key is probably misspelt.
    """
    code = re.sub(r"#.*", "", cfg.text)
    referenced_names = set(re.findall(r"\b(\w+)\b(?!\s*=[^=])", code))
    values = [node for key in TOP_LEVEL_KEYS & cfg.keys() for _, node in iter_nodes(cfg[key])]
    errors = ErrorCollector()
    for key in sorted(cfg.keys() - TOP_LEVEL_KEYS - referenced_names):
        # A flattened config keeps its variables, with their values inlined where they were used.
        is_unreferenced = isinstance(cfg[key], int | float | str) and cfg[key] not in values
        if _suggest_key(key) or is_unreferenced:
            errors.add_message(
                f"{cfg.filename}: nothing reads {key}.{_suggest_key(key) or ' Remove it.'}"
            )
    errors.raise_if_any()


def validate_training_config(cfg: Config) -> None:
    """Raise a `UserError` if a training setting in `cfg` is missing, invalid or unsupported."""
    for key in ("train_dataloader", "optim_wrapper.optimizer", "train_cfg.max_epochs"):
        if get_config_value(cfg, key) is None:
            raise UserError(f"The config has no {key}, which training by epochs needs.")
    for key, minimum in _MIN_VALUES.items():
        if (value := get_config_value(cfg, key)) is not None:
            require_integer(key, value, minimum)
    require_fraction("best_after", cfg.get("best_after", 0))
    require_fraction("initial_weight_share", cfg.get("initial_weight_share") or 0)
    for key in (
        "train_dataloader.sampler",
        "default_hooks.checkpoint",
        "default_hooks.runtime_info",
    ):
        if not isinstance(value := get_config_value(cfg, key), dict | None):
            raise UserError(f"{key}={value!r} must be a dict. Set {key}.type to name a class.")
    errors = ErrorCollector()
    for setting in find_unsupported_settings(cfg):
        value = get_config_value(cfg, setting.key)
        errors.add_message(f"{setting.key}={value!r} is not supported, because {setting.reason}")
    errors.raise_if_any()


def _suggest_key(key: str) -> str:
    """Return a "Did you mean" hint if `key` is close to a known key, or else an empty string.

    The similarity cutoff excludes common variable names such as `train_pipeline` and `val_loader`.
    """
    matches = get_close_matches(key.lower(), TOP_LEVEL_KEYS, n=1, cutoff=0.87)
    return f" Did you mean {matches[0]}?" if matches else ""
