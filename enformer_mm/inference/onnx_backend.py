"""Backends that run an ONNX graph, without torch."""

from collections.abc import Sequence
from copy import copy
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from enformer_mm.checkpoints import checksum
from enformer_mm.checkpoints.model import OnnxModel
from enformer_mm.checkpoints.onnx_session import GPU_PROVIDER, open_session, should_use_gpu
from enformer_mm.errors import BUG_TYPES
from enformer_mm.files.parallel import get_cpu_count
from enformer_mm.inference.backend import Backend
from enformer_mm.postprocessing.maps import ModelOutput

if TYPE_CHECKING:  # `onnx_session` must import it first, to disable its telemetry.
    import onnxruntime

_MAX_WORKER_COUNT = 4


class SessionBackend(Backend):
    """The base class of backends that hold an ONNX Runtime session."""

    def __init__(self, graph: Path | bytes, session: onnxruntime.InferenceSession) -> None:
        self._graph, self.session = graph, session
        self.batch_size = 16 if GPU_PROVIDER in session.get_providers() else 1

    def configure_for_throughput(self) -> Backend:
        """Return a copy that divides the CPU cores between concurrent calls.

        With intra-op parallelism alone, synchronization takes 25% of the thread time.
        """
        if self.batch_size > 1 or get_cpu_count() == 1:
            return self
        backend = copy(self)
        backend.worker_count = min(get_cpu_count(), _MAX_WORKER_COUNT)
        backend.session = open_session(self._graph, "cpu", get_cpu_count() // backend.worker_count)
        return backend


class ExportBackend(SessionBackend):
    """The backend for an ONNX file from `export`, whose graph includes the resizing."""

    name = "onnx"

    def __init__(self, model: OnnxModel, device: str | None) -> None:
        with checksum.wrap_model_file_errors(model.path, bug_types=BUG_TYPES):
            session = (
                open_session(model.path, device) if should_use_gpu(device) else model.cpu_session
            )
        super().__init__(model.path, session)

    def __call__(self, images: Sequence[np.ndarray]) -> list[ModelOutput]:
        batches = (np.stack(list(group)) for _, group in groupby(images, key=np.shape))
        rows = (row for batch in batches for row in self.session.run(None, {"images": batch})[0])
        return list(map(ModelOutput.from_probabilities, rows))
