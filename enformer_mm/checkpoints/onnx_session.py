"""Creation of ONNX Runtime sessions."""

import os
from pathlib import Path

# Otherwise the import stores a device id, and starts sending telemetry to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

from enformer_mm.errors import UserError
from enformer_mm.files.parallel import get_cpu_count

GPU_PROVIDER = "CUDAExecutionProvider"
onnxruntime.disable_telemetry_events()  # In case the caller imported it earlier.


def should_use_gpu(device: str | None) -> bool:
    """Return whether `device` selects the CUDA provider. None selects it if it is available."""
    has_gpu = GPU_PROVIDER in onnxruntime.get_available_providers()
    if device not in (None, "cpu") and not has_gpu:
        raise UserError(
            f"--device {device}: ONNX Runtime has only the CPU here. Install onnxruntime-gpu."
        )
    return has_gpu and device != "cpu"


def open_session(
    graph: Path | bytes, device: str | None, threads: int = 0
) -> onnxruntime.InferenceSession:
    """Return an inference session on `device` for `graph`, an ONNX path or serialized graph.

    `threads` is the intra-op thread count; 0 selects all available cores.
    """
    gpu_providers = [
        (GPU_PROVIDER, {"device_id": (device or "").partition(":")[2] or 0, "use_tf32": 0})
    ]
    options = onnxruntime.SessionOptions()
    # The default thread count ignores a container's CPU limit.
    options.intra_op_num_threads = threads or get_cpu_count()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # This optimization targets another int8 graph layout, and dequantizes each tensor once per use.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.log_severity_level = 3
    providers = [*(gpu_providers if should_use_gpu(device) else []), "CPUExecutionProvider"]
    return onnxruntime.InferenceSession(graph, options, providers)
