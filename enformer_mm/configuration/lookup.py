"""Read-only queries of a config and of the registered classes that it names."""

from collections.abc import Mapping
from functools import reduce
from importlib import import_module
from typing import Any

from mmengine.config import Config
from mmengine.registry import MODELS, Registry

from enformer_mm.tasks.model_info import get_task_type
from enformer_mm.tasks.task import Task

DATALOADER_KEYS = ("train_dataloader", "val_dataloader", "test_dataloader")


def get_config_task(cfg: Config) -> type[Task]:
    """Return the task class that `cfg.default_scope` denotes."""
    return get_task_type(cfg.get("default_scope"))


def get_dataset_configs(cfg: Config) -> list[dict[str, Any]]:
    """Return the dataset config of each data loader in `cfg`, without copying it."""
    return [cfg[key].dataset for key in DATALOADER_KEYS if cfg.get(key)]


def get_config_value(cfg: Config, key: str) -> Any:
    """Return the value at the dotted `key` in `cfg`, or None if the key is missing."""
    return reduce(
        lambda node, name: node.get(name) if hasattr(node, "get") else None, key.split("."), cfg
    )


def get_type_name(component: Mapping[str, Any], default: str) -> str:
    """Return the `type` of `component` without its scope or module, or `default` if it has none."""
    component_type = component.get("type", default)
    return str(getattr(component_type, "__name__", component_type)).rpartition(".")[2]


def find_registered_classes(root: Registry, name: str) -> list[Any]:
    """Return the classes that are registered as `name` in `root` or in a child registry."""
    registries = (root, *root.children.values())
    return [registry.module_dict[name] for registry in registries if name in registry.module_dict]


def has_model_flag(cfg: Config, key: str, flag: str) -> bool:
    """Return whether the module class at the dotted `key` of `cfg` sets the attribute `flag`.

    An inherited attribute is ignored, because a subclass may override the behaviour that `flag`
    declares.
    """
    import_module(get_config_task(cfg).plugin)
    classes = find_registered_classes(MODELS, str(get_config_value(cfg, f"{key}.type")))
    return any(vars(module_class).get(flag) for module_class in classes)
