"""ONNX tracing and quantization."""

# This disables ONNX Runtime's telemetry, which must precede the first import of onnxruntime.
import enformer_mm.checkpoints.onnx_session  # noqa: F401
