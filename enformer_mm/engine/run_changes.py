"""Comparison of a job's config with that of the saved run that it resumes or reuses."""

import copy
from enum import Enum, auto

from mmengine.config import Config

from enformer_mm.checkpoints.checkpoint import Checkpoint
from enformer_mm.checkpoints.runs import RunDirectory
from enformer_mm.checkpoints.stored_config import load_run_config
from enformer_mm.components.network import get_network_type
from enformer_mm.configuration.comparison import (
    ALL_SETTINGS,
    RECIPE_SETTINGS,
    find_changed_settings,
    find_recipe_changes,
    serialize_recipe,
)
from enformer_mm.configuration.dataset_options import override_dataset_options
from enformer_mm.configuration.lookup import get_config_task, get_config_value, get_dataset_configs
from enformer_mm.configuration.pretrained import list_pretrained_sources
from enformer_mm.errors import UserError


class ComparisonMode(Enum):
    """A mode that selects which settings must match between a config and a saved run."""

    RESUME = auto()
    """For resuming a run. `RECIPE_SETTINGS` must match; the epoch count may differ."""
    CONFIG_FILE = auto()
    """For a CONFIG passed with --resume. Every setting must match."""
    POOLED_RUN = auto()
    """`crossval` or `sweep` reuses the run. Every setting and the pretrained weights must match.

    The data paths may differ, because resuming verifies the data's contents.
    """


def require_unchanged_run(
    run: RunDirectory,
    cfg: Config,
    check: ComparisonMode,
    *,
    saved: Config | None = None,
    checkpoint: Checkpoint | None = None,
) -> None:
    """Raise a `UserError` if `cfg` differs from `run`'s config in a setting that `check` compares.

    Args:
        run: The run directory. The comparison is skipped if it has no checkpoints.
        cfg: The config that the job would train with.
        check: The comparison mode, which selects the settings to compare.
        saved: The run's config, if the caller has loaded it. By default it is read from `run`.
        checkpoint: The run's last checkpoint. In `RESUME` mode, its recorded recipe is compared
            with `cfg` to detect edits to config.py.
    """
    if not run.has_checkpoints:
        return
    saved = saved or load_run_config(run)
    match check:
        case ComparisonMode.RESUME:
            if changes := find_changed_settings(cfg, saved, RECIPE_SETTINGS):
                raise UserError(
                    f"{run.path} was started with a different {' and '.join(changes)}. Resume it "
                    "with its original settings, or start a new run from it with --from."
                )
            recorded = (checkpoint.meta.get("recipe") if checkpoint else None) or {}
            if keys := find_recipe_changes(serialize_recipe(cfg), recorded):
                raise UserError(
                    f"{run.config}: {', '.join(keys)} changed after the run started, which a "
                    f"resumed run cannot follow. Restore {keys[0]} to {recorded[keys[0]]}, or "
                    "start a new run with --from."
                )
        case ComparisonMode.CONFIG_FILE:
            if find_changed_settings(_apply_saved_classes(cfg, saved), saved, ALL_SETTINGS):
                raise UserError(
                    f"{cfg.filename} has changed since {run.path} was started. Omit CONFIG to "
                    "resume with the saved settings, or start a new run from it with --from."
                )
        case ComparisonMode.POOLED_RUN:
            dataset = cfg.train_dataloader.dataset
            paths = {key: dataset[key] for key in ("data_root", "negatives") if key in dataset}
            override_dataset_options(get_dataset_configs(saved), paths, is_run_config=False)
            changes = find_changed_settings(_apply_saved_classes(cfg, saved), saved, ALL_SETTINGS)
            if list_pretrained_sources(cfg) != list_pretrained_sources(saved):
                changes.append("pretrained weights")
            if changes:
                raise UserError(
                    f"{run.path} was trained with another config, or with other data or options: "
                    f"{', '.join(changes)} differ. Restore those, or choose another --out."
                )


def _apply_saved_classes(cfg: Config, saved: Config) -> Config:
    """Return a copy of `cfg` with the dataset classes that are stored in `saved`."""
    cfg = copy.deepcopy(cfg)
    if output_names := get_config_value(saved, "train_dataloader.dataset.metainfo.classes"):
        task = get_config_task(cfg).from_settings(output_names, {})
        get_network_type(cfg).configure_classes(cfg, task)
    return cfg
