"""A check that a model can run inference, so that `convert` fails before it writes any file."""

import numpy as np

from enformer_mm.checkpoints.model import TrainedModel
from enformer_mm.components.network import load_network
from enformer_mm.configuration.pipelines import has_square_resize
from enformer_mm.inference.pipeline_backend import PipelineBackend


def verify_model_inference(model: TrainedModel) -> None:
    """Load the weights of `model`, and run any custom test pipeline on a blank frame."""
    if has_square_resize(model.config):
        load_network(model)
    else:
        PipelineBackend(model, "cpu")([np.zeros((256, 256, 3), np.uint8)])
