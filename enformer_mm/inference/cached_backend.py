"""The fastest CPU backend for a shipped model: an int8 graph, built once and cached on disk."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import cv2
import numpy as np
from platformdirs import user_cache_path

from enformer_mm.checkpoints import checksum
from enformer_mm.checkpoints.model import ShippedModel
from enformer_mm.checkpoints.onnx_session import open_session
from enformer_mm.errors import UserError
from enformer_mm.files.outputs import hash_file, hash_value
from enformer_mm.inference.onnx_backend import SessionBackend
from enformer_mm.postprocessing.maps import ModelOutput
from enformer_mm.version import __version__

_CPU_INFO_PATH = Path("/proc/cpuinfo")
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_BUILDER_SOURCES = (
    "acceleration/*.py",
    "augmentation/*.py",
    "checkpoints/*.py",
    "compat/*.py",
    "components/*.py",
    "configuration/*.py",
    "data/synthetic.py",
    "deployment/*.py",
    "postprocessing/resize.py",
    "seg/**/*.py",
)
"""Glob patterns of the source files that build, calibrate and quantize the graph."""
_log = logging.getLogger(__name__)


class CachedBackend(SessionBackend):
    """The backend that runs a shipped model's cached int8 graph."""

    name = "cached-int8"

    def __init__(self, model: ShippedModel) -> None:
        graph = _load_or_build_graph(model)
        super().__init__(graph, open_session(graph, "cpu"))
        self.size = model.info.input_size or 0

    def __call__(self, images: Sequence[np.ndarray]) -> list[ModelOutput]:
        # Resizing in uint8 adds less error than the quantization of the first layers.
        batch = np.stack([cv2.resize(image, (self.size, self.size)) for image in images])
        logits = self.session.run(None, {"images": batch.astype(np.float32)})[0]
        return list(map(ModelOutput, logits))


def _compute_builder_digest() -> str:
    """Return a hash of the files in `_BUILDER_SOURCES` and of the package versions.

    A change to a source file or package version invalidates the cached graph.
    """
    import onnxruntime  # Only after `onnx_session`, which disables its telemetry.

    paths = [
        path for pattern in _BUILDER_SOURCES for path in sorted(_PACKAGE_DIRECTORY.glob(pattern))
    ]
    versions = __version__, onnxruntime.__version__, version("torch"), version("timm")
    return hash_value([versions, [hash_file(path) for path in paths]])


def _has_vnni() -> bool:
    return _CPU_INFO_PATH.is_file() and "vnni" in _CPU_INFO_PATH.read_text()


def _get_cache_path(model: ShippedModel) -> Path:
    key = hash_value([model.header.checksum, _compute_builder_digest(), _has_vnni()])
    return user_cache_path("enformer_mm") / f"{model.label}-{key}.onnx"


def _load_or_build_graph(model: ShippedModel) -> bytes:
    """Return the serialized int8 graph of `model`, rebuilding a missing or corrupt cache file."""
    path = _get_cache_path(model)
    with suppress(OSError, UserError):
        checksum.verify_checksum(path, required=True)
        return path.read_bytes()
    _log.info(f"Preparing {model.label} for this machine. This is needed only once.")
    from enformer_mm.deployment.export import write_int8_network

    with tempfile.TemporaryDirectory() as directory:
        write_int8_network(model, built_path := Path(directory, path.name), has_vnni=_has_vnni())
        graph = built_path.read_bytes()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Write to a unique path and rename, since several processes may be building at once.
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            (temporary_path := Path(directory, path.name)).write_bytes(graph)
            temporary_path.replace(path)
    except OSError as error:
        _log.warning(
            f"Cannot cache the graph in {path.parent} ({error.strerror}), so each start will be "
            "slow. Set XDG_CACHE_HOME to a writable directory."
        )
    return graph
