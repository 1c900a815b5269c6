"""The data that an external checkpoint was originally trained on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config

from enformer_mm.configuration.dataset_options import override_dataset_options
from enformer_mm.configuration.lookup import get_config_task
from enformer_mm.configuration.upstream_datasets import (
    EVALUATION_LOADERS,
    find_dataset_config,
    is_table_dataset,
    to_data_options,
)
from enformer_mm.data.source import DataSource
from enformer_mm.data.splits import split_table
from enformer_mm.data.table import read_table
from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.errors import UserError
from enformer_mm.tasks.task import Task

type Options = dict[str, Any]
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OriginalTrainingData:
    """An external model's training data, from its config and the user's options."""

    user_options: Mapping[str, Any]
    """The user's DATA and its options."""
    config: Config | None
    """The model's config before conversion, if it has one."""

    def read_classes(self) -> Sequence[str]:
        """Return the class names of the training data, or an empty tuple if it is unavailable."""
        if not (self.config and (sources := self._resolve_sources([]))):
            return ()
        return read_table(
            DataSource.from_options(sources[0]), get_config_task(self.config).type_name
        ).classes

    def build_index(self, task: Task) -> TrainingImageIndex:
        """Return the index of the training and validation images, read with the classes of `task`.

        Test samples are excluded: the `split_table` test split for a `TableDataset`, and only the
        samples whose `split` is "test" for an upstream dataset.
        """
        index = TrainingImageIndex()
        try:
            for options in self._resolve_sources(task.output_names):
                table = task.read_data(DataSource.from_options(options))
                held_out_samples = (
                    split_table(table, require_validation=False)["test"]
                    if is_table_dataset(self._find_dataset("train_dataloader"))
                    else [sample for sample in table.samples if sample.split == "test"]
                )
                held_out_images = {sample.image for sample in held_out_samples}
                index |= TrainingImageIndex.from_samples(
                    [sample for sample in table.samples if sample.image not in held_out_images]
                )
        except UserError as error:
            if "data_root" in self.user_options:
                raise
            _log.warning(f"The config's training data cannot be read as DATA: {error}")
        return index

    def apply_to_config(self, cfg: Config, task: Task) -> None:
        """Set the dataset options in `cfg` to the training data's options, in place.

        The test dataset is unchanged if the original config's test images exist on this machine.
        """
        has_test_set = _has_local_images(
            to_data_options(self._find_dataset(*EVALUATION_LOADERS), task.output_names)
        )
        loaders = ["train_dataloader", "val_dataloader"]
        if not has_test_set:
            loaders.append("test_dataloader")
        for options in self._resolve_sources(task.output_names)[:1]:
            for dataset in (cfg[loader].dataset for loader in loaders if cfg.get(loader)):
                for key in ("images", "masks", "classes"):
                    dataset.pop(key, None)
                dataset.update(options)

    def _find_dataset(self, *loaders: str) -> Options:
        return find_dataset_config(self.config, *loaders) if self.config else {}

    def _resolve_sources(self, output_names: Sequence[str]) -> list[Options]:
        """Return the data options of the training set, and of a distinct validation set.

        The config's directories are used if the training images exist locally and the `data_root`
        in `user_options` is unset or contains the training directory.
        """
        train, val, test = (
            to_data_options(self._find_dataset(*loaders), output_names)
            for loaders in (["train_dataloader"], ["val_dataloader"], EVALUATION_LOADERS)
        )
        root = self.user_options.get("data_root")
        if _has_local_images(train) and (not root or Path(train["data_root"]).is_relative_to(root)):
            sources = (
                [train, val] if _has_local_images(val) and val not in (train, test) else [train]
            )
            other_options = {
                key: value for key, value in self.user_options.items() if key != "data_root"
            }
            override_dataset_options(sources, other_options, is_run_config=False)
            return sources
        if not root:
            return []
        if not is_table_dataset(self._find_dataset("train_dataloader")):
            train = {key: train[key] for key in train.keys() & {"classes"}}
        override_dataset_options([train], self.user_options, is_run_config=False)
        return [train]


def _has_local_images(options: Options) -> bool:
    return bool(options) and Path(options["data_root"], options.get("images") or "").exists()
