"""Conversion between a config and the JSON data in a single-file model, which is untrusted.

The file stores only the network and its training recipe, and `allowlist` restricts those to
registered types and alphanumeric strings. The task's base config supplies the rest, so the file
contains no path from the exporting machine.
"""

import json
import logging
import re
from pathlib import Path
from typing import Any

from mmengine.config import Config

from enformer_mm.configuration.allowlist import TUPLE_TAG, find_violations
from enformer_mm.configuration.loading import build_config_from_base
from enformer_mm.configuration.lookup import get_config_value
from enformer_mm.configuration.pipelines import derive_train_pipeline
from enformer_mm.configuration.pretrained import remove_weight_sources
from enformer_mm.errors import UserError, format_truncated_list, wrap_errors
from enformer_mm.nested import map_nodes
from enformer_mm.tasks.model_info import ModelInfo

_TEST_PIPELINE_KEY = "test_dataloader.dataset.pipeline"
_TRAIN_PIPELINE_KEY = "train_dataloader.dataset.pipeline"
_SERIALIZED_KEYS = (
    "model",
    _TEST_PIPELINE_KEY,
    _TRAIN_PIPELINE_KEY,
    "train_dataloader.dataset.polyp_free_repeats",
    "train_dataloader.sampler.repeats",
    "val_evaluator.calibrate",
    "val_evaluator.threshold",
    "val_evaluator.min_area",
    "val_evaluator.min_confidence",
    "optim_wrapper.optimizer",
    "optim_wrapper.paramwise_cfg",
    "optim_wrapper.clip_grad",
    "total_batch_size",
    "precision",
)
_log = logging.getLogger(__name__)


def serialize_config(cfg: Config, info: ModelInfo, path: Path) -> dict[str, Any]:
    """Return `cfg` as a JSON-compatible dict keyed by dotted key, for the model file at `path`."""
    cfg = Config(cfg.to_dict())
    remove_weight_sources(cfg)
    values = {
        key: map_nodes(_encode_tuple, value)
        for key in _SERIALIZED_KEYS
        if (value := get_config_value(cfg, key)) is not None
    }
    with wrap_errors(
        TypeError, lambda error: f"{path}: its config cannot be serialized as JSON ({error})."
    ):
        data = json.loads(json.dumps(values))
    train_pipeline = data.get(_TRAIN_PIPELINE_KEY)
    if violations := find_violations(_TRAIN_PIPELINE_KEY, train_pipeline, info.task.scope):
        data[_TRAIN_PIPELINE_KEY] = derive_train_pipeline(data[_TEST_PIPELINE_KEY])
        _log.warning(
            f"The training pipeline has {format_truncated_list(violations)}, which a single-file "
            "model may not contain. Fine-tuning that file will use no augmentation."
        )
    _validate_serialized_config(data, info, path)
    return data


def deserialize_config(data: Any, info: ModelInfo, path: Path) -> Config:
    """Validate the JSON `data` from the model file at `path`, and return the complete config."""
    _validate_serialized_config(data, info, path)
    values = map_nodes(_decode_tuple, data)
    with wrap_errors(
        Exception,
        lambda error: (
            f"{path}: not a model from `enformer export` ({type(error).__name__}: {error})."
        ),
    ):
        return build_config_from_base(info.task, re.sub(r"[^\w.-]", "_", info.name), values)


def _validate_serialized_config(data: Any, info: ModelInfo, path: Path) -> None:
    """Raise a `UserError` if `data` defines no model or violates the allowlist."""
    if not (isinstance(data, dict) and _is_component_config(data.get("model"))):
        raise UserError(f"{path}: its config defines no model.")
    violations = [f"the key {key!r}" for key in data if key not in _SERIALIZED_KEYS]
    for key in data.keys() & {_TEST_PIPELINE_KEY, _TRAIN_PIPELINE_KEY}:
        if not (isinstance(data[key], list) and all(map(_is_component_config, data[key]))):
            violations.append(f"a {key} that is no list of steps")
        elif sum("scale_factor" in step for step in data[key]) > 1:
            violations.append("more than one scale_factor in a pipeline")
    # mmengine expands {{…}} in a config's source, even inside a string, before it executes it.
    violations += [
        f"the class name {name!r}"
        for name in info.task.output_names
        if not isinstance(name, str) or "{{" in name
    ]
    for key, value in data.items():
        violations += find_violations(key, value, info.task.scope)
    if violations:
        raise UserError(
            f"{path}: refused, because a single-file model may name only registered components of "
            "limited size, and no file, URL or import. Its config has "
            f"{format_truncated_list(violations, 10)}."
        )


def _is_component_config(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(node.get("type"), str)


def _encode_tuple(node: Any) -> Any:
    """Return `node` as a dict keyed by `TUPLE_TAG` if it is a tuple, and unchanged otherwise.

    JSON has no tuples, and many upstream components require them.
    """
    return {TUPLE_TAG: list(node)} if isinstance(node, tuple) else node


def _decode_tuple(node: Any) -> Any:
    """Return `node` as a tuple if it is a dict keyed by `TUPLE_TAG`, and unchanged otherwise."""
    return tuple(node[TUPLE_TAG]) if isinstance(node, dict) and TUPLE_TAG in node else node
