"""Conversion of a config for the upstream OpenMMLab tools into one for `EnformerRunner`."""

import logging
from importlib import import_module
from typing import Any

from mmengine.config import Config
from mmengine.registry import DATASETS, MODELS, OPTIMIZERS, TRANSFORMS

from enformer_mm.configuration.dataset_options import UPSTREAM_DATA_ORIGIN
from enformer_mm.configuration.input_size import set_input_size
from enformer_mm.configuration.loading import (
    build_config_from_base,
    load_base_config,
    resolve_preprocessor,
)
from enformer_mm.configuration.lookup import DATALOADER_KEYS, get_config_task, get_config_value
from enformer_mm.configuration.pipelines import derive_train_pipeline, has_square_resize
from enformer_mm.configuration.pretrained import remove_weight_sources
from enformer_mm.configuration.upstream_datasets import (
    EVALUATION_LOADERS,
    find_dataset_config,
    is_table_dataset,
    to_data_options,
)
from enformer_mm.errors import UserError
from enformer_mm.nested import iter_dicts
from enformer_mm.tasks.evaluator_settings import iter_polyp_metrics
from enformer_mm.tasks.task import Task

_OPTIMIZER_KEYS = (
    "optim_wrapper.optimizer",
    "optim_wrapper.constructor",
    "optim_wrapper.paramwise_cfg",
    "optim_wrapper.clip_grad",
)
_UPSTREAM_THRESHOLD = 0.3
"""mmseg's threshold for a single-channel head that specifies none."""
_log = logging.getLogger(__name__)


def uses_enformer_runner(cfg: Config) -> bool:
    """Return whether `cfg.runner_type` selects `EnformerRunner`."""
    return cfg.get("runner_type") == "EnformerRunner"


def resolve_registry_names(cfg: Config) -> Config:
    """Return `cfg` with an explicit `default_scope`, and each type as its registered name.

    A config with lazy imports has no `default_scope` and no registry names.
    """
    if uses_enformer_runner(cfg):
        return cfg
    cfg = Config(cfg.to_dict())
    if not cfg.get("default_scope"):
        cfg.default_scope = "mmseg" if "decode_head" in cfg.model else "mmpretrain"
    import_module(get_config_task(cfg).plugin)
    for node in iter_dicts(cfg):
        if node.get("_scope_") == cfg.default_scope:
            del node["_scope_"]
        if isinstance(node.get("type"), str) and "." in node["type"]:
            node["type"] = _find_registered_name(node["type"], cfg.default_scope)
    return cfg


def get_last_head(cfg: Config) -> dict[str, Any]:
    """Return the config of the module in `cfg.model` that sets the number of classes."""
    head = cfg.model.get("decode_head") or cfg.model.get("head") or cfg.model
    return head[-1] if isinstance(head, list) else head


def convert_config(upstream_cfg: Config, task: Task) -> Config:
    """Return `task`'s base config with the network, pipelines and optimizer of `upstream_cfg`."""
    test_dataset = find_dataset_config(upstream_cfg, *EVALUATION_LOADERS)
    test_pipeline = test_dataset.get("pipeline") or upstream_cfg.get("test_pipeline")
    if not test_pipeline:
        raise UserError(
            f"{upstream_cfg.name}: this config has no test_dataloader to define the preprocessing. "
            "Pass the config that train.py saved in its work_dir (mmseg or mmpretrain 1.x)."
        )
    train_pipeline = find_dataset_config(upstream_cfg, "train_dataloader").get("pipeline")
    resolve_preprocessor(upstream_cfg)
    values = {
        key: value for key in _OPTIMIZER_KEYS if (value := get_config_value(upstream_cfg, key))
    }
    values |= {
        "model": upstream_cfg.model,
        "test_dataloader.dataset.pipeline": test_pipeline,
        "train_dataloader.dataset.pipeline": train_pipeline or derive_train_pipeline(test_pipeline),
        "total_batch_size": get_config_value(upstream_cfg, "train_dataloader.batch_size") or 8,
    }
    cfg = build_config_from_base(task, upstream_cfg.name, values)
    imports = get_config_value(upstream_cfg, "custom_imports.imports") or []
    imports = [task.plugin, *([imports] if isinstance(imports, str) else imports)]
    cfg.custom_imports.imports = list(dict.fromkeys(imports))
    cfg.test_dataloader.dataset.update(to_data_options(test_dataset, task.output_names))
    if not is_table_dataset(test_dataset):
        cfg.origin = UPSTREAM_DATA_ORIGIN
    cfg.test_evaluator.update(_get_operating_point(upstream_cfg, task))
    _drop_training_settings(cfg)
    return cfg


def force_square_resize(cfg: Config, task: Task, size: int) -> None:
    """Replace upstream pipelines, padding and sliding windows by a resize to `size` × `size`."""
    if not has_square_resize(cfg):
        _use_base_pipelines(cfg, task)
    set_input_size(cfg, size)
    _log.warning(
        f"Frames are now resized to {size}×{size}, so results differ from the original config's."
    )


def _use_base_pipelines(cfg: Config, task: Task) -> None:
    """Replace the pipelines of `cfg` with `task`'s base ones, and select whole-frame inference."""
    base = load_base_config(task)
    for key in ("test_pipeline", "tta_pipeline"):
        cfg[key] = base.test_pipeline
    for key in DATALOADER_KEYS:
        cfg[key].dataset.pipeline = base[key].dataset.pipeline
    if "test_cfg" in base.model:
        cfg.model.test_cfg = {**(cfg.model.get("test_cfg") or {}), "mode": "whole"}
        cfg.model.data_preprocessor.update(size=None, size_divisor=1, test_cfg=None)


def _get_operating_point(upstream_cfg: Config, task: Task) -> dict[str, Any]:
    """Return the operating point of `upstream_cfg`'s head and test evaluator, keyed by setting."""
    head = get_last_head(upstream_cfg)
    is_single_channel = (head.get("out_channels") or head.get("num_classes")) == 1
    operating_point = {}
    if is_single_channel and "threshold" in task.settings:
        with MODELS.switch_scope_and_registry(task.scope) as registry:
            module_name = getattr(registry.get(head["type"]), "__module__", "")
        default = 0.5 if module_name.startswith("enformer_mm") else _UPSTREAM_THRESHOLD
        operating_point["threshold"] = head.get("threshold") or default
    for metric in iter_polyp_metrics(upstream_cfg.get("test_evaluator")):
        if "type" in metric:
            operating_point |= {key: metric[key] for key in task.settings if key in metric}
    return operating_point


def _drop_training_settings(cfg: Config) -> None:
    """Remove initial weights, the auxiliary head and class weight files from `cfg.model`.

    These settings do not affect predictions, and depend on the original run's classes or files.
    """
    remove_weight_sources(cfg)
    cfg.model.pop("auxiliary_head", None)
    for node in iter_dicts(cfg.model):
        if isinstance(node.get("class_weight"), str):
            node["class_weight"] = None


def _find_registered_name(dotted_name: str, scope: str) -> str:
    """Return the registered name of the class at `dotted_name`, or `dotted_name` if it has none."""
    for root in (MODELS, TRANSFORMS, DATASETS, OPTIMIZERS):
        with root.switch_scope_and_registry(scope) as registry:
            if component := registry.get(dotted_name):
                for name, candidate in (root.module_dict | registry.module_dict).items():
                    if candidate is component:
                        return name
    return dotted_name
