"""Extraction of a state dict from a checkpoint, and strict loading into a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from enformer_mm.errors import UserError

type StateDict = dict[str, Tensor]
_STATE_DICT_KEYS = ("state_dict", "model", "model_state_dict")


def extract_state_dict(contents: Any, path: Path) -> StateDict:
    """Return the state dict in `contents`, with DDP's "module." prefix removed from its keys.

    Raise a `UserError` that names `path` if `contents` has no state dict.
    """
    if isinstance(contents, Mapping):
        state = next((contents[key] for key in _STATE_DICT_KEYS if key in contents), contents)
        if (
            isinstance(state, Mapping)
            and state
            and all(isinstance(value, Tensor) for value in state.values())
        ):
            return {str(key).removeprefix("module."): value for key, value in state.items()}
    raise UserError(f"{path}: holds no model weights.")


def load_weights(model: nn.Module, state: StateDict, path: Path) -> None:
    """Load `state` into `model`, or raise a `UserError` that lists the mismatches."""
    expected = model.state_dict()
    mismatches = {
        "missing": [key for key in expected if key not in state],
        "unexpected": [key for key in state if key not in expected],
        "of another shape": [
            key for key in expected if key in state and expected[key].shape != state[key].shape
        ],
        "not finite": [key for key, value in state.items() if not value.isfinite().all()],
    }
    if any(mismatches.values()):
        summary = "; ".join(
            f"{len(keys)} {reason}, such as {keys[0]}"
            for reason, keys in mismatches.items()
            if keys
        )
        raise UserError(
            f"{path}: the weights do not fit the model ({summary}). Use the config that they were "
            "trained with, or `enformer convert` for a published checkpoint."
        )
    # Some upstream layers discard the keys of index tables that they recompute.
    model.load_state_dict(state, strict=False)
