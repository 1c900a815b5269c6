"""Resolution of the test data and the training data that a model records."""

from collections.abc import Mapping
from typing import Any, TypeGuard

from enformer_mm.checkpoints.model import ExternalModel, Model, PortableModel, TrainedModel
from enformer_mm.checkpoints.runs import is_generated_config
from enformer_mm.checkpoints.study import StudyDirectory
from enformer_mm.configuration.dataset_options import UPSTREAM_DATA_ORIGIN, override_dataset_options
from enformer_mm.data.source import DataSource
from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.errors import UserError


def resolve_test_data(
    model: Model, overridden_model: Model, options: Mapping[str, Any]
) -> DataSource:
    """Return the data source that `model` records, overridden by the user's `options`.

    `overridden_model` is `model` with --size and --cfg-options applied.
    """
    dataset_options, is_from_run = {"data_root": overridden_model.info.task.default_data_root}, True
    if _has_config(model) and _has_config(overridden_model):
        from enformer_mm.configuration.upstream_datasets import (
            EVALUATION_LOADERS,
            find_dataset_config,
            is_table_dataset,
            to_data_options,
        )

        dataset_options |= overridden_model.config.test_dataloader.dataset
        is_from_run = (
            is_generated_config(model.config_path)
            or overridden_model.config.get("origin") == UPSTREAM_DATA_ORIGIN
        )
        upstream_dataset = find_dataset_config(model.original_config, *EVALUATION_LOADERS)
        if not (
            is_table_dataset(upstream_dataset)
            or options.get("data_root")
            or _is_data_root_overridden(model, overridden_model)
        ):
            if not (
                directory_options := to_data_options(
                    upstream_dataset, overridden_model.info.task.output_names
                )
            ):
                raise UserError(
                    f"{model.config_path}: its test images are not simply those of a directory. "
                    "Name them with --data, as a directory or a manifest."
                )
            dataset_options |= directory_options
    elif (study := StudyDirectory(model.path)).data.is_file():
        dataset_options |= study.read_data_options()
    override_dataset_options([dataset_options], options, is_run_config=is_from_run)
    return DataSource.from_options(dataset_options)


def index_unrecorded_training_images(model: Model) -> TrainingImageIndex:
    """Return an index of the training images in the config of `model`.

    The index is empty if `model` has no config file, or if it uses a `TableDataset` and is not an
    `ExternalModel` without a training index.
    """
    if not _has_config(model):
        return TrainingImageIndex()
    from enformer_mm.checkpoints.training_data import OriginalTrainingData
    from enformer_mm.configuration.upstream_datasets import find_dataset_config, is_table_dataset

    config = model.original_config
    has_training_index = model.info.training_index or not isinstance(model, ExternalModel)
    if has_training_index and is_table_dataset(find_dataset_config(config, "train_dataloader")):
        return TrainingImageIndex()
    return OriginalTrainingData({}, config).build_index(model.info.task)


def _has_config(model: Model) -> TypeGuard[TrainedModel]:
    return isinstance(model, TrainedModel) and not isinstance(model, PortableModel)


def _is_data_root_overridden(model: TrainedModel, overridden_model: TrainedModel) -> bool:
    original_root, overridden_root = (
        item.config.test_dataloader.dataset.get("data_root") for item in (model, overridden_model)
    )
    return bool(original_root != overridden_root)
