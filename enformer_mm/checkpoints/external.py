"""Import of an externally trained model into a run directory."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from enformer_mm.checkpoints.checkpoint import Checkpoint, write_checkpoint
from enformer_mm.checkpoints.model import ExternalModel, TrainedModel
from enformer_mm.checkpoints.runs import RunDirectory
from enformer_mm.checkpoints.stored_config import save_config
from enformer_mm.checkpoints.training_data import OriginalTrainingData
from enformer_mm.checkpoints.weights import StateDict
from enformer_mm.configuration.input_size import get_input_size

_log = logging.getLogger(__name__)


def open_model_with_config(
    path: Path, config_path: Path, data_options: Mapping[str, Any]
) -> tuple[TrainedModel, OriginalTrainingData]:
    """Return the model for checkpoint `path` and config `config_path`, and its training data."""
    model = ExternalModel(path, config_path)
    training_data = OriginalTrainingData(data_options, model.original_config)
    model.get_data_classes = training_data.read_classes
    return model, training_data


def open_model_with_weights(
    path: Path, cfg: Config, weights: StateDict, data_options: Mapping[str, Any]
) -> tuple[TrainedModel, OriginalTrainingData]:
    """Return a model built from `cfg` and `weights`, and its training data.

    `weights` is the state dict that the caller has converted from the checkpoint at `path`.
    """
    model = TrainedModel(path, Path(cfg.filename))
    model.config, model.checkpoint = cfg, Checkpoint(path, {"state_dict": weights})
    return model, OriginalTrainingData(data_options, None)


def write_converted_run(
    run: RunDirectory, model: TrainedModel, training_data: OriginalTrainingData
) -> None:
    """Write the config and checkpoint of `model` to `run`, with an index of `training_data`."""
    cfg, task, source = model.config, model.info.task, model.checkpoint
    training_index = source.training_index | training_data.build_index(task)
    if not training_index:
        _log.warning(
            "The model's training images are unknown, so `test` cannot exclude them. To exclude "
            "them, convert with --data."
        )
    training_data.apply_to_config(cfg, task)
    meta = {
        "dataset_meta": {"classes": task.output_names},
        "input_size": get_input_size(cfg),
        "operating_point": source.meta.get("operating_point", {}),
        "calibrated": source.meta.get("calibrated"),
        "validated": sorted(source.validation_digests),
        **training_index.to_json(),
    }
    save_config(run, cfg)
    write_checkpoint(run.best, {"meta": meta, "state_dict": source.weights})
