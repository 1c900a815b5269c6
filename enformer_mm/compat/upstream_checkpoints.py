"""A patch that lets the upstream runner load the checkpoints that it writes.

They contain a few objects that `weights_only` rejects. Such a file is loaded again, still with
`weights_only`, with those objects allowlisted for that call. The embedded config source is removed,
because upstream code would execute it. Other files load unchanged.
"""

import pickle
from collections import OrderedDict, defaultdict
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.optim.scheduler import OneCycleLR, OneCycleParamScheduler
from mmengine.runner.checkpoint import CheckpointLoader, load_from_local

_ALLOWED_METHODS = {
    HistoryBuffer: ("min", "max", "current", "mean"),
    OneCycleParamScheduler: ("_annealing_cos", "_annealing_linear"),
}


def _get_allowed_attribute(owner: Any, name: str) -> Any:
    """Return the attribute `name` of `owner`, or raise unless `_ALLOWED_METHODS` lists it.

    This function replaces `getattr` during unpickling.
    """
    if isinstance(owner, type) and name in _ALLOWED_METHODS.get(owner, ()):
        return getattr(owner, name)
    raise pickle.UnpicklingError(
        f"The checkpoint accesses the attribute {name!r}, which is not allowlisted."
    )


def _list_safe_globals() -> list[Any]:
    """Return the globals that upstream checkpoints use, in the format of `safe_globals`."""
    reconstructors = (np.empty(0).__reduce__()[0], np.float64().__reduce__()[0])
    scalar_types = (np.bool_, np.uint8, np.int32, np.int64, np.float32, np.float64)
    return [
        *_ALLOWED_METHODS,
        OneCycleLR,
        defaultdict,
        np.ndarray,
        np.dtype,
        *(type(np.dtype(scalar_type)) for scalar_type in scalar_types),
        *(
            (function, f"numpy.{subpackage}.multiarray.{function.__name__}")
            for function in reconstructors
            for subpackage in ("core", "_core")
        ),
        (OrderedDict, "mmengine.config.config.ConfigDict"),
        (_get_allowed_attribute, "builtins.getattr"),
    ]


def load_local_checkpoint(filename: str, map_location: Any) -> Any:
    """Return the checkpoint `filename`, loaded with `weights_only`, without config source."""
    try:
        checkpoint = load_from_local(filename, map_location)
    except pickle.UnpicklingError:
        with torch.serialization.safe_globals(_list_safe_globals()):
            checkpoint = torch.load(filename, map_location, weights_only=True)
        checkpoint.get("meta", {}).pop("cfg", None)
        checkpoint.get("message_hub", {}).get("runtime_info", {}).pop("cfg", None)
    if isinstance(checkpoint, dict) and isinstance(checkpoint.get("meta"), dict):
        # `Runner.resume` would execute this source, only to count GPUs.
        checkpoint["meta"].pop("config", None)
    return checkpoint


CheckpointLoader.register_scheme("", load_local_checkpoint, force=True)
