"""The allowlist for configs from untrusted model files.

Such a config is a risk in three ways:

- A registry imports any name that is unregistered, and components pass it more than their `type`:
  a `norm_layer`, a `padding_mode`, a `resize_type`.
- Components read the files and fetch the URLs in their arguments.
- A fine-tuned run writes its config as Python source, with unquoted keys.

So every type must be registered by a trusted module, and every other string must match
`_SAFE_STRING_PATTERN` and name no module and no untrusted component.
"""

import keyword
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import timm
from mmengine.registry import MODELS, OPTIMIZERS, TASK_UTILS, TRANSFORMS

from enformer_mm.nested import iter_preorder
from enformer_mm.tasks.model_info import TASKS, get_task_type

TUPLE_TAG = "()"
"""The only key of a dict that represents a tuple in JSON."""
_SCOPES = tuple(task.scope for task in TASKS)
_TRUSTED_MODULES = re.compile(
    r"enformer_mm\.|torch\.(nn|optim)\.|mmcv\.(cnn\.bricks|transforms\.(processing|loading|format))"
    r"|mmengine\.utils\.dl_utils\.parrots_wrapper"  # SyncBN
    r"|mmseg\.(datasets\.transforms|structures|models\.(?!text_encoder|backbones\.vpd))"
    r"|mmpretrain\.(datasets\.transforms\.(processing|formatting|auto_augment)|engine\.optimizers"
    r"|models\.(backbones|necks|heads|losses|utils\.(?!huggingface)|classifiers\.(image|timm)))"
)
"""Excludes wrappers of other libraries, which resolve or evaluate names, or download from a hub."""
_UNTRUSTED_TYPES = {"Albu", "Albumentations"}
_EXTRA_TRUSTED_TYPES = {
    *("Kaiming", "Xavier", "Normal", "TruncNormal", "Constant", "Uniform"),
    *("Mixup", "CutMix", "ResizeMix", "norm", "value"),
}
"""The types of `init_cfg` (except 'Pretrained'), of batch augmentations and of `clip_grad`."""
_SAFE_STRING_PATTERN = re.compile(r"[A-Za-z0-9_ -]*")
_KEY_PATTERN = re.compile(r"(?!_.*_$)[A-Za-z_][A-Za-z0-9_]*")
"""Excludes mmengine's reserved keys, such as `_base_`."""
_ARCHITECTURE_PATTERN = re.compile(r"[0-9]+/[0-9]+|regnetx_[0-9.]+gf")
_DOTTED_NAME_PATTERN = re.compile(r"[A-Za-z0-9_.]+")
_LOCATION_KEY_PATTERN = re.compile(
    r"pretrained(?!_window)|checkpoint|weights?_only|(backend|client)_args"
    r"|(^|(?<!drop)_)(path|file|url|dir|root|hub|imports?|runs)(_|$)"
)
_PATH_IF_STRING_KEYS = {"class_weight", "margins"}
_UPSCALING_KEY_PATTERN = re.compile(r"upsampl(?!.*channels)|up_scale|scale_factor|scales$")
_MAX_DEPTH, _MAX_LENGTH = 20, 4096
_MAX_COUNT, _MAX_MODEL_SCALE, _MAX_IMAGE_SIDE, _MAX_IMAGE_SCALE = 2**20, 32, 8192, 4


@dataclass(frozen=True)
class _Node:
    """A JSON value and its section, key, registry scope and nesting depth in the config."""

    value: Any
    section: str
    key: str
    scope: str
    depth: int = 1

    def make_child(self, value: Any, **changes: Any) -> _Node:
        """Return a child node with `value`, an incremented depth, and the fields in `changes`."""
        return replace(self, value=value, depth=self.depth + 1, **changes)


def find_violations(key: str, value: Any, scope: str) -> list[str]:
    """Return a description of each allowlist violation in `value`, the JSON at the dotted `key`."""
    root: _Node | str = _Node(value, key.partition(".")[0], key.rpartition(".")[2], scope)
    entries = iter_preorder(root, _check_node)
    return list(dict.fromkeys(entry for entry in entries if isinstance(entry, str)))


def _check_node(node: _Node | str) -> Iterator[_Node | str]:
    """Yield the violations of `node` as strings, and the children that remain to be checked."""
    if isinstance(node, str):
        return
    value = node.value
    if node.depth > _MAX_DEPTH or (isinstance(value, list | dict) and len(value) > _MAX_LENGTH):
        yield "too many nested values"
    elif isinstance(value, list):
        yield from map(node.make_child, value)
    elif isinstance(value, dict):
        if value.keys() == {TUPLE_TAG} and isinstance(value[TUPLE_TAG], list):
            yield node.make_child(value[TUPLE_TAG])
        else:
            yield from _check_dict(node)
    elif not (_is_allowed_string(node) if isinstance(value, str) else _is_allowed_number(node)):
        yield f"{node.key}={value!r}"


def _check_dict(node: _Node) -> Iterator[_Node | str]:
    """Yield the violations in the dict `node.value` as strings, and the child nodes to check."""
    entries = dict(node.value)
    if "model_name" in entries and entries.get("pretrained") is not False:
        yield "an encoder that would fetch weights"
    scope = entries.pop("_scope_") if entries.get("_scope_") in _SCOPES else node.scope
    has_layer_keys = (node.section, node.key) == ("optim_wrapper", "custom_keys")
    key_pattern = _DOTTED_NAME_PATTERN if has_layer_keys else _KEY_PATTERN
    for key, value in entries.items():
        if not key_pattern.fullmatch(key) or keyword.iskeyword(key):
            yield f"the key {key!r}"
        elif not has_layer_keys and _LOCATION_KEY_PATTERN.search(key) and value:
            yield f"{key}={value!r}"
        else:
            section = key if key in ("data_preprocessor", "test_cfg") else node.section
            yield node.make_child(value, section=section, key=key, scope=scope)


def _is_allowed_number(node: _Node) -> bool:
    """Return whether `node.value` is None or a non-NaN number within the limit for `node.key`.

    Channel counts are bounded separately by `AllocationLimit`, based on the size of the weights.
    """
    if node.section in ("model", "optim_wrapper") or "num_" in node.key:
        limit = _MAX_MODEL_SCALE if _UPSCALING_KEY_PATTERN.search(node.key) else _MAX_COUNT
    else:
        limit = _MAX_IMAGE_SCALE if node.key == "scale_factor" else _MAX_IMAGE_SIDE
    return node.value is None or abs(node.value) <= limit


def _is_allowed_string(node: _Node) -> bool:
    """Return whether `node.value` is a string that names no file, module or untrusted component."""
    text, key = node.value, node.key
    if key == "model_name":
        return bool(_DOTTED_NAME_PATTERN.fullmatch(text)) and timm.is_model(text)
    if key == "arch" and _ARCHITECTURE_PATTERN.fullmatch(text):
        return True
    if key == "frozen":
        return bool(_DOTTED_NAME_PATTERN.fullmatch(text))
    scope, dot, name = text.rpartition(".")
    if dot and not (key == "type" and scope in _SCOPES):
        return False
    trusted_names, untrusted_names = _classify_registered_names(scope or node.scope)
    if key == "type" and name not in trusted_names:
        return False
    is_safe_string = _SAFE_STRING_PATTERN.fullmatch(name) and key not in _PATH_IF_STRING_KEYS
    return bool(is_safe_string) and name not in untrusted_names and not _is_unimported_module(name)


def _is_unimported_module(name: str) -> bool:
    """Return whether `name` is an importable module that is not yet in `sys.modules`.

    `find_spec` executes no code for a top-level name.
    """
    spec = find_spec(name) if name and name not in sys.modules else None
    return bool(spec and spec.origin)


@cache
def _classify_registered_names(scope: str) -> tuple[set[str], set[str]]:
    """Return the sets of trusted and of untrusted component names registered in `scope`."""
    import_module(get_task_type(scope).plugin)
    trusted_names, untrusted_names = set(_EXTRA_TRUSTED_TYPES), set(_UNTRUSTED_TYPES)
    for root in (MODELS, TRANSFORMS, OPTIMIZERS, TASK_UTILS):
        registry = root.children.get(scope, root)
        registry.import_from_location()
        for name, component in (*root.module_dict.items(), *registry.module_dict.items()):
            is_trusted = _TRUSTED_MODULES.match(getattr(component, "__module__", ""))
            (trusted_names if is_trusted else untrusted_names).add(name)
    return trusted_names - untrusted_names, untrusted_names
