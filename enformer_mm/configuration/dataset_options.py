"""Overriding the dataset options of a config with those of a job."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from enformer_mm.data.source import OPTION_NAMES

UPSTREAM_DATA_ORIGIN = "stock datasets"
"""The stored `origin` of a config whose data options were derived from upstream datasets."""
_CLASS_OPTION_ALIASES = {"classes", "polyp_values"}
_log = logging.getLogger(__name__)


def override_dataset_options(
    datasets: list[dict[str, Any]], options: Mapping[str, Any], *, is_run_config: bool
) -> None:
    """Apply `options` to each config in `datasets`, in place. A None value removes the option.

    Args:
        datasets: The dataset configs.
        options: The new values, keyed by option name.
        is_run_config: Whether `datasets` belong to a trained run's config. If True and `options`
            changes `data_root`, the existing dataset options are removed, because they are specific
            to the original data.
    """
    dropped_names: set[str] = set()
    for dataset in datasets:
        data_root = Path(dataset.get("data_root", ""))
        if (
            is_run_config
            and Path(options.get("data_root", data_root)).resolve() != data_root.resolve()
        ):
            names = set(OPTION_NAMES) - {"data_root"}
            dropped_names |= {name for name in names if dataset.pop(name, None) is not None}
        for name in _CLASS_OPTION_ALIASES if _CLASS_OPTION_ALIASES & options.keys() else ():
            dataset.pop(name, None)
        for name, value in options.items():
            if value is None:
                dataset.pop(name, None)
            else:
                dataset[name] = value
    if unreplaced_names := sorted(dropped_names - options.keys()):
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in unreplaced_names)
        _log.warning(
            f"This is not the run's data directory, so its {flags} will not apply unless passed "
            "again."
        )
