"""Comparison of the settings of two training configs."""

import json
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from enformer_mm.configuration.lookup import get_config_value
from enformer_mm.configuration.validation import TOP_LEVEL_KEYS
from enformer_mm.nested import map_nodes

RECIPE_SETTINGS = {
    "model": "model",
    "optimizer": "optim_wrapper.optimizer",
    "per-layer learning rate": "optim_wrapper.paramwise_cfg",
    "gradient clipping": "optim_wrapper.clip_grad",
    "schedule": "param_scheduler",
    "total batch size": "total_batch_size",
    "seed": "randomness.seed",
    "sampler": "train_dataloader.sampler",
    "input size or augmentation": "train_dataloader.dataset.pipeline",
    "frozen encoders": "freeze_encoders",
    "initial_weight_share": "initial_weight_share",
    "best_metric": "best_metric",
    "validation score": "val_evaluator",
}
"""The config keys that must not change during a run, by their names in error messages."""
_UNCOMPARED_KEYS = {
    *("device", "experiment_name", "finetune", "launcher", "load_from", "resume", "work_dir"),
    *("origin", "runner_type"),
}
ALL_SETTINGS = {key: key for key in sorted(TOP_LEVEL_KEYS - _UNCOMPARED_KEYS)}
"""The top-level keys that define an experiment, as opposed to one invocation of it."""
_NON_RECIPE_KEYS = {"pretrained", "with_cp", "branch_runs", "num_workers", "allow_group_overlap"}
_DERIVED_KEYS = {"in_channels", "num_classes", "metainfo"}
"""One config may specify these, while an equivalent one derives them from the encoders and data."""
_RESULT_INDEPENDENT_KEYS = {"val_dataloader": "batch_size", "default_hooks": "checkpoint"}
_STORED_TYPE_NAMES = {"GastroClassifier": "ImageClassifier"}
"""The names under which older configs and recorded recipes store an equivalent type.

`GastroClassifier` only adds the derivation of the head's `in_channels`.
"""


def find_changed_settings(cfg: Config, saved_cfg: Config, settings: Mapping[str, str]) -> list[str]:
    """Return the names in `settings` whose config keys differ between `cfg` and `saved_cfg`."""
    return [
        name
        for name, key in settings.items()
        if _get_setting(cfg, key) != _get_setting(saved_cfg, key)
    ]


def serialize_recipe(cfg: Config) -> dict[str, str]:
    """Return the `RECIPE_SETTINGS` values of `cfg` as JSON strings, keyed by dotted config key."""
    return {
        key: json.dumps(_get_setting(cfg, key), default=lambda value: type(value).__name__)
        for key in RECIPE_SETTINGS.values()
    }


def find_recipe_changes(recipe: Mapping[str, str], recorded_recipe: Mapping[str, str]) -> list[str]:
    """Return the config keys whose JSON differs between `recipe` and `recorded_recipe`."""
    shared_keys = sorted(recipe.keys() & recorded_recipe.keys())
    return [
        key for key in shared_keys if json.loads(recipe[key]) != json.loads(recorded_recipe[key])
    ]


def _get_setting(cfg: Config, key: str) -> Any:
    """Return the value at the dotted `key` in `cfg`, normalized for comparison."""
    value = map_nodes(_normalize_node, get_config_value(cfg, key) or None)
    if value and key in _RESULT_INDEPENDENT_KEYS:
        value.pop(_RESULT_INDEPENDENT_KEYS[key], None)
    return value or None


def _normalize_node(node: Any) -> Any:
    """Return `node` without uncompared keys, with a type alias resolved, or a tuple as a list.

    Tuples are normalized because config serialization may convert between tuples and lists.
    """
    if isinstance(node, dict):
        ignored_keys = _NON_RECIPE_KEYS | _DERIVED_KEYS
        return {key: value for key, value in node.items() if key not in ignored_keys}
    if isinstance(node, str):
        return _STORED_TYPE_NAMES.get(node, node)
    return list(node) if isinstance(node, tuple) else node
