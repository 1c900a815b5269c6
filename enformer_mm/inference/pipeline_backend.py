"""The backend that uses a config's test pipeline, as OpenMMLab's inferencers do."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from mmengine.dataset import pseudo_collate

from enformer_mm.checkpoints.model import TrainedModel
from enformer_mm.components.inference_pipeline import InferencePipeline
from enformer_mm.components.network import load_network
from enformer_mm.engine.distributed import choose_device
from enformer_mm.engine.precision import disable_tf32, get_autocast_dtype, uses_mixed_precision
from enformer_mm.inference.backend import Backend
from enformer_mm.postprocessing.maps import ModelOutput


class PipelineBackend(Backend):
    """The PyTorch backend for a model with an upstream test pipeline.

    The network is not optimized, because the inference optimizations have not been tested on every
    upstream layer.
    """

    name = "pipeline"

    def __init__(
        self,
        model: TrainedModel,
        device: str | None = None,
        *,
        amp: bool = False,
        compiled: bool = False,
    ) -> None:
        self.device = choose_device(device)
        self.use_amp = amp and uses_mixed_precision("mixed", self.device)
        self.batch_size = 4 if self.device.type == "cuda" else 1
        self.network, self.pipeline = load_network(model), InferencePipeline(model.config)
        self.model = self.network.model.to(self.device)  # Also sets the preprocessor's device.
        if compiled:
            self.model.extract_feat = torch.compile(self.model.extract_feat)

    def __call__(self, images: Sequence[np.ndarray]) -> list[ModelOutput]:
        batches = (list(group) for _, group in groupby(images, key=np.shape))
        return [output for batch in batches for output in self._run_batch(batch)]

    def _run_batch(self, images: list[np.ndarray]) -> list[ModelOutput]:
        with (
            self.pipeline.wrap_errors(images[0]),
            torch.inference_mode(),
            disable_tf32(),
            torch.autocast(self.device.type, get_autocast_dtype(self.device), self.use_amp),
        ):
            samples = self.model.test_step(pseudo_collate(list(map(self.pipeline, images))))
            return [self.network.extract_output(sample) for sample in samples]
