"""Conversion of a checkpoint from mmseg's or mmpretrain's train.py to this package's format."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from mmengine.config import Config

from enformer_mm.checkpoints.checkpoint import Checkpoint
from enformer_mm.configuration.conversion import convert_config, get_last_head, uses_enformer_runner
from enformer_mm.configuration.lookup import get_config_task
from enformer_mm.configuration.upstream_datasets import (
    EVALUATION_LOADERS,
    find_dataset_config,
    get_declared_classes,
)
from enformer_mm.errors import UserError, format_truncated_list

_UNUSED_KEY_PREFIXES = ("auxiliary_head.", "data_preprocessor.")
_BACKGROUND_PATTERN = re.compile(r"_*(back_?ground|bg)_*", re.IGNORECASE)
_log = logging.getLogger(__name__)


def convert_checkpoint(
    upstream_config: Config, checkpoint: Checkpoint, get_data_classes: Callable[[], Sequence[str]]
) -> tuple[Config, Checkpoint]:
    """Return `upstream_config` and `checkpoint` in the format that `EnformerRunner` writes.

    Args:
        get_data_classes: A callback that returns the dataset's class names. It is called only if
            neither `upstream_config` nor `checkpoint` declares class names.
    """
    # `EnformerRunner` has already adapted such a config to its classes.
    if uses_enformer_runner(upstream_config) and checkpoint.classes:
        return upstream_config, checkpoint
    task = get_config_task(upstream_config).from_settings(
        _infer_output_names(upstream_config, checkpoint, get_data_classes), {}
    )
    meta = {**checkpoint.meta, "dataset_meta": {"classes": task.output_names}}
    # With an EMAHook, `state_dict` already contains the averaged weights.
    cfg, weights = upstream_config, checkpoint.weights
    if not uses_enformer_runner(upstream_config):
        cfg = convert_config(upstream_config, task)
        weights = {key: weights[key] for key in weights if not key.startswith(_UNUSED_KEY_PREFIXES)}
    return cfg, replace(checkpoint, contents={"meta": meta, "state_dict": weights})


def _infer_output_names(
    upstream_config: Config, checkpoint: Checkpoint, get_data_classes: Callable[[], Sequence[str]]
) -> list[str]:
    """Return the class name of each output of the network in `upstream_config`.

    The sources, in order of precedence, are `checkpoint`, `upstream_config` and `get_data_classes`.
    """
    task_type, output_count = (
        get_config_task(upstream_config),
        get_last_head(upstream_config).get("num_classes"),
    )
    has_background = bool(task_type(()).output_names)
    names = checkpoint.classes or get_declared_classes(
        find_dataset_config(upstream_config, "train_dataloader", *EVALUATION_LOADERS),
        upstream_config.default_scope,
    )
    if has_background and output_count in (1, 2):
        output_count, names = 2, ["background", *names] if len(names) == 1 else names
    if not names:
        default_classes = task_type.from_settings([], {}).classes if output_count == 2 else ()
        data_classes = get_data_classes() or default_classes
        names = list(task_type(tuple(data_classes)).output_names)
        if not data_classes or output_count not in (None, len(names)):
            raise UserError(
                f"{checkpoint.path}: neither it nor its config names its {output_count} classes"
                f"{f', and --data has {len(names)}' if data_classes else ''}. Give "
                "`enformer convert` the --data that it was trained on, or add "
                "metainfo=dict(classes=[…]) to the config's datasets."
            )
        _log.warning(
            "The model has no class names, so they are assumed to be "
            f"{format_truncated_list(names, 10)}."
        )
    _validate_class_names(names, output_count or len(names), checkpoint)
    if has_background:
        _require_background_first(names, checkpoint)
    if placeholder_names := [f"output {index}" for index in range(len(names), output_count or 0)]:
        _log.warning(
            f"The model has {output_count} outputs for {len(names)} classes. The rest are named by "
            "index."
        )
    return names + placeholder_names


def _validate_class_names(names: list[str], output_count: int, checkpoint: Checkpoint) -> None:
    """Raise a `UserError` if `names` is longer than `output_count` or contains template syntax."""
    if len(names) > output_count:
        raise UserError(
            f"{checkpoint.path}: has {len(names)} classes ({format_truncated_list(names)}), but "
            f"its config has num_classes={output_count}. Give the config that it was trained with."
        )
    if template := next((name for name in names if "{{" in name), None):
        raise UserError(f"{checkpoint.path}: a config would expand the class name {template!r}.")


def _require_background_first(names: list[str], checkpoint: Checkpoint) -> None:
    if _BACKGROUND_PATTERN.fullmatch(names[0]):
        return
    if any(_BACKGROUND_PATTERN.fullmatch(name) for name in names):
        raise UserError(
            f"{checkpoint.path}: its classes are {format_truncated_list(names)}, and the "
            "background must come first. Train it with the background as label 0."
        )
    _log.warning(f"The model's first class, {names[0]}, is treated as the background.")
