"""Detection of the config values that `EnformerRunner` does not support."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config

from enformer_mm.configuration.lookup import get_config_value, get_type_name
from enformer_mm.configuration.upstream_datasets import is_table_dataset
from enformer_mm.data.source import OPTION_NAMES

_UNIFORM_SAMPLERS = ("DefaultSampler", "InfiniteSampler", "StepSampler")
_UNIFORM_SAMPLER_KEYS = {"type", "shuffle", "round_up", "seed", "_scope_", "repeats", "max_steps"}


@dataclass(frozen=True)
class UnsupportedSetting:
    """A dotted config key whose value the runner does not support, and the reason."""

    key: str
    reason: str


def is_uniform_sampler(sampler: dict[str, Any]) -> bool:
    """Return whether `sampler` yields each index once per epoch, which `StepSampler` implements."""
    return get_type_name(sampler, "DefaultSampler") in _UNIFORM_SAMPLERS


def has_ema_hook(cfg: Config) -> bool:
    """Return whether `cfg.custom_hooks` has a hook whose type name contains "EMA"."""
    return any("EMA" in get_type_name(hook, "") for hook in cfg.get("custom_hooks") or ())


def find_unsupported_settings(cfg: Config) -> Iterator[UnsupportedSetting]:
    """Yield each unsupported data loader, hook, interpolation or dataset setting in `cfg`."""
    loader = cfg.get("train_dataloader") or {}
    sampler = loader.get("sampler") or {}
    if is_uniform_sampler(sampler):
        for name in sorted(sampler.keys() - _UNIFORM_SAMPLER_KEYS):
            yield UnsupportedSetting(
                f"train_dataloader.sampler.{name}", "this sampler has no such option. Remove it."
            )
    if loader.get("batch_sampler"):
        yield UnsupportedSetting(
            "train_dataloader.batch_sampler",
            "every step has total_batch_size images. Use train_dataloader.sampler instead.",
        )
    if not loader.get("drop_last", True):
        yield UnsupportedSetting(
            "train_dataloader.drop_last",
            "every step has total_batch_size images, and the remainder is dropped. Remove it.",
        )
    if cfg.get("initial_weight_share") and (
        has_ema_hook(cfg) or not is_table_dataset(loader["dataset"])
    ):
        yield UnsupportedSetting(
            "initial_weight_share",
            "it needs a PolypDataset or KvasirDataset, and no EMAHook. Remove it.",
        )
    yield from _find_unsupported_hooks(cfg.get("default_hooks") or {})
    if is_table_dataset(loader.get("dataset") or {}):
        yield from _find_unsupported_datasets(cfg)


def _find_unsupported_hooks(hooks: dict[str, Any]) -> Iterator[UnsupportedSetting]:
    """Yield each unsupported setting in `hooks`, the `default_hooks` config."""
    runtime_info = hooks.get("runtime_info", {})
    if runtime_info is None or get_type_name(runtime_info, "RuntimeInfoHook") != "RuntimeInfoHook":
        yield UnsupportedSetting(
            "default_hooks.runtime_info",
            "the runner installs its RuntimeInfoHook there. Add other hooks to custom_hooks.",
        )
    checkpoint = hooks.get("checkpoint") or {}
    for name in ("out_dir", "backend_args", "file_client_args"):
        if checkpoint.get(name):
            yield UnsupportedSetting(
                f"default_hooks.checkpoint.{name}",
                "checkpoints are written to the run directory. Choose that with --work-dir.",
            )
    if checkpoint.get("filename_tmpl") in ("best.pth", "last.pth"):
        yield UnsupportedSetting(
            "default_hooks.checkpoint.filename_tmpl",
            "the runner writes that file itself. Use a name such as 'epoch_{}.pth'.",
        )


def _find_unsupported_datasets(cfg: Config) -> Iterator[UnsupportedSetting]:
    """Yield each dataset setting in `cfg` that conflicts with the runner's data split."""
    for split in ("train", "val"):
        key = f"{split}_dataloader.dataset.split"
        if get_config_value(cfg, key) not in (None, split):
            yield UnsupportedSetting(
                key,
                f"that loader always reads the {split} split. Set it to {split!r}, and assign "
                "images to splits in a manifest.",
            )
    for name in OPTION_NAMES:
        key = f"val_dataloader.dataset.{name}"
        training_value = cfg.train_dataloader.dataset.get(name)
        if get_config_value(cfg, key) not in (None, training_value):
            yield UnsupportedSetting(
                key,
                f"validation images come from train_dataloader.dataset, whose {name} is "
                f"{training_value!r}. Set the same value on both, as --data does; a manifest can "
                "list validation images from another directory.",
            )
