"""A patch that propagates a config's top-level `input_size` to transforms with `size=None`.

A config cannot override a variable that its base config has already used, so the size is resolved
after the file is loaded. Configs that lack either setting are unchanged.
"""

from collections.abc import Iterator
from typing import Any

from mmengine.config import Config

from enformer_mm.nested import iter_nodes


class InputSize(int):
    """An integer subclass that marks a transform's `size` as inherited from `input_size`."""


def iter_pipeline_steps(root: Any) -> Iterator[dict[str, Any]]:
    """Yield each transform config below a key of `root` that ends in "pipeline"."""
    for key, node in iter_nodes(root):
        if isinstance(node, dict) and str(key).endswith("pipeline"):
            yield node


def propagate_input_size(cfg: Config) -> None:
    """Set each transform's unset or inherited `size` to `cfg.input_size`, in place."""
    if isinstance(size := cfg.get("input_size"), int):
        for step in iter_pipeline_steps(cfg):
            if isinstance(step.get("size", 0), InputSize | None):
                step["size"] = InputSize(size)


def _init_config(self: Config, *args: Any, **kwargs: Any) -> None:
    _upstream_init(self, *args, **kwargs)
    if self.filename:
        propagate_input_size(self)


# `fromfile` cannot be patched: it is already running when `custom_imports` imports this module.
_upstream_init, Config.__init__ = Config.__init__, _init_config
