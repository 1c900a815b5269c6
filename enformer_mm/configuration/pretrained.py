"""The config values that name pretrained weights."""

from pathlib import Path
from typing import Any

from mmengine.config import Config

from enformer_mm.errors import UserError
from enformer_mm.nested import iter_dicts


def list_pretrained_encoders(cfg: Config) -> list[dict[str, Any]]:
    """Return the encoder configs in `cfg.model` that have a `model_name` key."""
    return [node for node in iter_dicts(cfg.model) if "model_name" in node]


def list_pretrained_sources(cfg: Config) -> list[str]:
    """Return a sorted "MODEL_NAME SOURCE" string for each pretrained module in `cfg.model`.

    A weights file is identified by its base name, because its directory may change.
    """
    return sorted(
        f"{node.get('model_name')} {Path(str(node['pretrained'])).name}"
        for node in iter_dicts(cfg.model)
        if node.get("pretrained")
    )


def remove_weight_sources(cfg: Config) -> None:
    """Remove every reference to initial weights from `cfg.model`."""
    for node in iter_dicts(cfg.model):
        if "model_name" in node:
            node["pretrained"] = False
        elif node.get("pretrained"):
            node["pretrained"] = None
        if any(init.get("type") == "Pretrained" for init in iter_dicts(node.get("init_cfg"))):
            node["init_cfg"] = None
        for key in ("checkpoint_path", "branch_runs"):
            node.pop(key, None)


def disable_pretraining(cfg: Config) -> None:
    """Set `cfg` to train every layer from random initialization, for `--no-pretrained`."""
    for encoder in list_pretrained_encoders(cfg):
        encoder.pop("frozen", None)  # Frozen layers would keep their random weights.
    remove_weight_sources(cfg)


def set_pretrained_files(cfg: Config, files: list[Path]) -> None:
    """Set `pretrained` of each encoder in `cfg` to the corresponding path in `files`."""
    encoders = list_pretrained_encoders(cfg)
    if len(files) != len(encoders):
        names = ", ".join(encoder["model_name"] for encoder in encoders) or "none"
        raise UserError(
            f"--pretrained takes one file per pretrained encoder, in this order: {names}."
        )
    for encoder, file in zip(encoders, files, strict=True):
        encoder["pretrained"] = str(file.absolute())
