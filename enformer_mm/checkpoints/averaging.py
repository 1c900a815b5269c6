"""Weight averaging: merging several models into one, with the inference cost of one."""

from collections.abc import Sequence

import torch

from enformer_mm.checkpoints.checkpoint import Checkpoint
from enformer_mm.checkpoints.model import TrainedModel
from enformer_mm.checkpoints.weights import StateDict
from enformer_mm.errors import UserError
from enformer_mm.tasks.model_info import ModelInfo

_MIN_COSINE_SIMILARITY = 0.2
_MIN_COMPARED_ELEMENTS = 1024
"""From this size, independently initialized layers are far below `_MIN_COSINE_SIMILARITY`."""


def average_weights(base_model: TrainedModel, other_models: Sequence[TrainedModel]) -> TrainedModel:
    """Return a model with the mean weights of `base_model` and `other_models`.

    The result has the config and operating point of `base_model`, and the union of the models'
    training image indexes.
    """
    training_index = ModelInfo.from_ensemble(
        [model.info for model in (base_model, *other_models)]
    ).training_index
    states = [model.checkpoint.weights for model in (base_model, *other_models)]
    for other_model, state in zip(other_models, states[1:], strict=True):
        if not _have_correlated_weights(states[0], state):
            raise UserError(
                f"{base_model.path} and {other_model.path}: their weights cannot be averaged. "
                "They must be of one architecture, and fine-tuned from one run. "
                "`predict --also` accepts any models."
            )
    weights = {
        key: torch.stack([state[key].float() for state in states]).mean(dim=0)
        for key, weight in states[0].items()
        if weight.is_floating_point()
    }
    validation_digests = set.intersection(
        *(model.checkpoint.validation_digests for model in (base_model, *other_models))
    )
    meta = {
        **base_model.checkpoint.meta,
        **training_index.to_json(),
        "validated": sorted(validation_digests),
    }
    averaged_model = TrainedModel(base_model.path, base_model.config_path)
    averaged_model.config = base_model.config
    averaged_model.checkpoint = Checkpoint(
        base_model.path, {"meta": meta, "state_dict": states[0] | weights}
    )
    return averaged_model


def _have_correlated_weights(first: StateDict, second: StateDict) -> bool:
    """Return whether state dicts `first` and `second` have equal shapes and correlated weights.

    Averaging uncorrelated weights gives the accuracy of an untrained network.
    """
    if {key: weight.shape for key, weight in first.items()} != {
        key: weight.shape for key, weight in second.items()
    }:
        return False
    return all(
        torch.cosine_similarity(weight.flatten().float(), second[key].flatten().float(), dim=0)
        > _MIN_COSINE_SIMILARITY
        for key, weight in first.items()
        if weight.ndim > 1 and weight.numel() >= _MIN_COMPARED_ELEMENTS and weight.any()
    )
