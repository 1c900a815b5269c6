"""The edits that command options make to a config."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from enformer_mm.configuration.dataset_options import override_dataset_options
from enformer_mm.configuration.input_size import resolve_input_size, set_input_size
from enformer_mm.configuration.lookup import get_dataset_configs, has_model_flag
from enformer_mm.configuration.options import (
    ConfigOptions,
    PathName,
    expand_paths,
    parse_config_options,
    parse_dataset_options,
)
from enformer_mm.configuration.pretrained import disable_pretraining, set_pretrained_files
from enformer_mm.configuration.validation import require_known_key
from enformer_mm.data.source import OPTION_NAMES
from enformer_mm.errors import wrap_errors
from enformer_mm.nested import iter_dicts
from enformer_mm.validation import drop_none_values


@dataclass(frozen=True)
class ConfigOverrides:
    """The options of `train` that edit a config."""

    epochs: int | None = None
    steps: int | None = None
    seed: int | None = None
    accumulate: int | None = None
    size: int | None = None
    pretrained: Any = None
    no_pretrained: bool = False
    freeze_encoders: bool = False
    end_to_end: bool = False
    drop_test_copies: bool = False
    amp: bool = False
    cfg_options: ConfigOptions | None = None
    dataset: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_options(cls, data: PathName | None, options: Mapping[str, Any]) -> ConfigOverrides:
        """Return overrides for `data` and `options`, whose non-field keys are dataset options."""
        field_names = {entry.name for entry in fields(cls)} - {"dataset"}
        field_values = {name: options[name] for name in field_names & options.keys()}
        data_options = {name: value for name, value in options.items() if name not in field_names}
        return cls(**field_values, dataset=parse_dataset_options(data, data_options))

    def replace_data_root(self, manifest: Path) -> ConfigOverrides:
        """Return a copy of these overrides with `manifest` as the `data_root`.

        Only the split options are kept, because the manifest specifies how to read each sample.
        """
        split_names = {"split_seed", "allow_group_overlap"}
        split_options = {name: self.dataset[name] for name in self.dataset.keys() & split_names}
        cleared_options = dict.fromkeys(set(OPTION_NAMES) - split_names)
        data_root = str(manifest.absolute())
        return replace(self, dataset=cleared_options | split_options | {"data_root": data_root})

    def override_config(self, cfg: Config) -> Config:
        """Return a copy of `cfg` with these overrides applied."""
        cfg = copy.deepcopy(cfg)
        values = {
            "train_cfg.max_epochs": self.epochs,
            "train_dataloader.sampler.max_steps": self.steps,
            "randomness.seed": self.seed,
            "optim_wrapper.accumulative_counts": self.accumulate,
            "precision": "mixed" if self.amp else None,
            "freeze_encoders": self.freeze_encoders or None,
            "drop_test_copies": self.drop_test_copies or None,
        }
        if self.no_pretrained:
            disable_pretraining(cfg)
        elif self.pretrained:
            set_pretrained_files(cfg, expand_paths(self.pretrained))
        if self.end_to_end:
            disable_staged_training(cfg)
        override_dataset_options(get_dataset_configs(cfg), self.dataset, is_run_config=False)
        apply_overrides(
            cfg, self.size, drop_none_values(**values) | parse_config_options(self.cfg_options)
        )
        return cfg


def apply_overrides(cfg: Config, size: int | None, options: Mapping[str, Any]) -> None:
    """Set the input `size`, unless None, and the dotted-key `options` in `cfg`, in place."""
    if size is not None:
        set_input_size(cfg, size)
    for key, value in options.items():
        _apply_option(cfg, key, value)
    resolve_input_size(cfg)


def disable_staged_training(cfg: Config) -> None:
    """Set `cfg` to train end to end, if its backbone supports staged training."""
    if has_model_flag(cfg, "model.backbone", "supports_staged_training"):
        cfg.staged = cfg.model.backbone.frozen = False


def uses_activation_checkpointing(cfg: Config) -> bool:
    """Return whether any module in `cfg.model` sets `with_cp`."""
    return any(node.get("with_cp") for node in iter_dicts(cfg.model))


def _apply_option(cfg: Config, key: str, value: Any) -> None:
    """Set the dotted `key` to `value`, or raise a `UserError` if `cfg` cannot accept it."""
    require_known_key(cfg, key)
    if key == "input_size":
        set_input_size(cfg, value)
    with wrap_errors(
        (AssertionError, KeyError, TypeError, ValueError),
        lambda error: f"--cfg-options {key}={value}: does not fit this config ({error}).",
    ):
        cfg.merge_from_dict({key: value})
