"""Selection of the backend for a model and a device.

Each backend is imported only once it is selected, so that ONNX models need no torch.
"""

import shutil

from enformer_mm.checkpoints.model import Model, OnnxModel, ShippedModel
from enformer_mm.inference.backend import Backend


def open_backend(
    model: Model, device: str | None, *, amp: bool, compiled: bool, cuda_graphs: bool
) -> Backend:
    """Return the fastest backend that can run `model` on `device`."""
    if isinstance(model, OnnxModel):
        from enformer_mm.inference.onnx_backend import ExportBackend

        return ExportBackend(model, device)
    if isinstance(model, ShippedModel) and not compiled and _is_cpu_device(device):
        from enformer_mm.inference.cached_backend import CachedBackend

        return CachedBackend(model)
    from enformer_mm.configuration.pipelines import has_square_resize
    from enformer_mm.inference.pipeline_backend import PipelineBackend
    from enformer_mm.inference.torch_backend import TorchBackend

    trained_model = model.require_trained_model("PyTorch")
    if has_square_resize(trained_model.config):
        return TorchBackend(
            trained_model, device, amp=amp, compiled=compiled, cuda_graphs=cuda_graphs
        )
    return PipelineBackend(trained_model, device, amp=amp, compiled=compiled)


def _is_cpu_device(device: str | None) -> bool:
    """Return whether `device` resolves to the CPU.

    torch is imported only if a GPU driver is installed, because the import takes seconds.
    """
    if device or not (shutil.which("nvidia-smi") or shutil.which("rocm-smi")):
        return device in (None, "cpu")
    import torch

    return not torch.cuda.is_available()
