"""Identification and conversion of the checkpoints published by the original authors."""

import re
from pathlib import Path

from mmengine.config import Config

from enformer_mm.checkpoints.weights import StateDict
from enformer_mm.configuration.loading import load_config
from enformer_mm.errors import UserError
from enformer_mm.seg.published_names import RENAME_RULES


def convert_published_checkpoint(state: StateDict, path: Path) -> tuple[Config, StateDict]:
    """Return the built-in config that matches the published `state`, and the renamed weights."""
    name = identify_architecture(state, path)
    return load_config(name), rename_keys(state, name)


def identify_architecture(state: StateDict, path: Path) -> str:
    """Return the name of the built-in config whose marker key occurs in `state`.

    Markers are tested in order, since a marker may also occur in the state dict of an earlier
    architecture.
    """
    marker_keys = {
        "LE1.0.0.in_layers.0.weight": "enformer",
        "TB.SFA.0.0.skip.weight": "fcbformer",
        "FCB.model.conv1.weight": "enformer_lite_large",
        "TB.model.serial_blocks3.9.norm1.weight": "enformer_lite_medium",
        "TB.model.serial_blocks3.5.norm1.weight": "enformer_lite_small",
        "TB.model.cls_token1": "enformer_lite_mini",
        "ra4_conv1.conv.weight": "pranet",
        "SAM.conv_state.weight": "polyp_pvt",
    }
    for key, name in marker_keys.items():
        if key in state:
            return name
    raise UserError(
        f"{path}: not a published checkpoint of EnFormer, FCBFormer, PraNet or Polyp-PVT. For any "
        "other, give --config."
    )


def rename_keys(state: StateDict, config_name: str) -> StateDict:
    """Return `state` with the renaming rules of `config_name` applied to its keys."""
    renamed_state = {}
    for key, value in state.items():
        for pattern, replacement in RENAME_RULES[config_name]:
            key = re.sub(pattern, replacement, key)
        if key:
            renamed_state[key] = value
    return renamed_state
