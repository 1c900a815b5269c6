"""Loading configs from files, building them from a task's base config, and formatting them."""

import copy
from collections.abc import Mapping
from functools import reduce
from os import PathLike
from typing import Any

from mmengine.config import Config, ConfigDict

from enformer_mm.compat.input_size import InputSize, iter_pipeline_steps
from enformer_mm.configuration.input_size import get_input_size, resolve_input_size
from enformer_mm.errors import UserError, wrap_errors
from enformer_mm.files.shipped import CONFIG_DIRECTORY, find_config
from enformer_mm.tasks.task import Task


def load_config(name: str | PathLike[str], *, import_plugin: bool = True) -> Config:
    """Return the config that `name`, a path or the name of a shipped config, denotes."""
    path = find_config(name)
    with wrap_errors(
        Exception,  # A config is Python code, so it can raise any exception.
        lambda error: f"{path}: this config does not load ({type(error).__name__}: {error}).",
    ):
        cfg = Config.fromfile(path, import_custom_modules=import_plugin)
    if "model" not in cfg:
        raise UserError(f"{path}: this config defines no model.")
    cfg.setdefault("name", path.stem)
    resolve_input_size(cfg)
    return cfg


def load_base_config(task: Task) -> Config:
    """Return the base config that all shipped configs of `task` inherit."""
    return load_config(CONFIG_DIRECTORY / "_base_" / f"{task.type_name}.py")


def build_config_from_base(task: Task, name: str, values: Mapping[str, Any]) -> Config:
    """Return `task`'s base config with a fine-tuning schedule and `values` set by dotted key."""
    cfg = load_base_config(task)
    cfg.name = name
    for key, value in values.items():
        *parent_keys, leaf_key = key.split(".")
        parent = reduce(lambda node, child: node.setdefault(child, ConfigDict()), parent_keys, cfg)
        parent[leaf_key] = value
    cfg.test_pipeline = cfg.tta_pipeline = cfg.test_dataloader.dataset.pipeline
    cfg.val_dataloader.dataset.pipeline = cfg.test_pipeline
    cfg.param_scheduler = [{"type": "OneCycle", "warm_up": 0.1, "by_epoch": False}]
    if size := get_input_size(cfg):
        cfg.input_size = int(size)
    else:  # An upstream pipeline may resize each image to a different size.
        cfg.pop("input_size")
        cfg.val_dataloader.batch_size = cfg.test_dataloader.batch_size = 1
    resolve_input_size(cfg)
    return cfg


def format_config(cfg: Config) -> str:
    """Return `cfg` as Python source that specifies the input size only at the top level."""
    cfg = Config(copy.deepcopy(cfg.to_dict()))
    for step in iter_pipeline_steps(cfg):
        if isinstance(step.get("size"), InputSize):
            step["size"] = None
    # mmengine expands {{...}} even inside a string literal, such as a class name or a path.
    return cfg.pretty_text.replace("{{", r"{\x7b")


def resolve_preprocessor(cfg: Config) -> None:
    """Copy a top-level `data_preprocessor` into `cfg.model`, unless the model has one.

    mmpretrain configs define `data_preprocessor` at the top level, and the runner passes it to the
    model.
    """
    if cfg.get("data_preprocessor"):
        cfg.model.setdefault("data_preprocessor", cfg.data_preprocessor)
