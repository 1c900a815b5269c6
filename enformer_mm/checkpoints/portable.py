"""The `.safetensors` export format: weights, and a header with the config and metadata as JSON."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from enformer_mm.checkpoints import checksum
from enformer_mm.checkpoints.runs import FORMAT, require_known_format
from enformer_mm.errors import BUG_TYPES, UserError
from enformer_mm.tasks.evaluator_settings import infer_calibrated_flag
from enformer_mm.tasks.model_info import ModelInfo

if TYPE_CHECKING:
    from enformer_mm.checkpoints.weights import StateDict

_SCALES_SUFFIX = ":scales"
_MIN_QUANTIZED_ELEMENTS = 2**12
"""Smaller tensors save little space, and are often the sensitive first and last layers."""


@dataclass(frozen=True)
class Header:
    """The metadata of a `.safetensors` export."""

    info: ModelInfo
    config: dict[str, Any]
    """Untrusted until `deserialize_config` has validated it."""
    validated: list[str]
    checksum: str

    @classmethod
    def from_file(cls, path: Path) -> Header:
        """Return the header of `path`, after verifying the file's format version and checksum."""
        metadata = _read_metadata(path)
        if "config" not in metadata:
            raise UserError(
                f"{path}: contains weights, but not a model from `enformer export`. Use "
                "`enformer convert` with their config."
            )
        with checksum.wrap_model_file_errors(path):
            require_known_format(int(metadata["format"]), path)
            checksum.verify_checksum(path)
            config, validated = (json.loads(metadata[key]) for key in ("config", "validated"))
            calibrate = isinstance(config, dict) and config.get("val_evaluator.calibrate")
            calibrated = infer_calibrated_flag(metadata, {"calibrate": calibrate})
            info = ModelInfo.from_metadata({**metadata, "calibrated": json.dumps(calibrated)})
            return cls(info, config, validated, metadata["checksum"])


def is_portable_model(path: Path) -> bool:
    """Return whether `path` is a `.safetensors` file with an embedded config."""
    is_safetensors = path.suffix.lower() == ".safetensors" and path.is_file()
    return is_safetensors and "config" in _read_metadata(path)


def _read_metadata(path: Path) -> dict[str, str]:
    with (
        checksum.wrap_model_file_errors(path, bug_types=BUG_TYPES),
        safe_open(path, "numpy") as file,
    ):
        return file.metadata() or {}


def encode_model(
    weights: StateDict,
    info: ModelInfo,
    config: dict[str, Any],
    validation_digests: Collection[str],
    *,
    int8: bool = False,
) -> bytes:
    """Return `weights`, `info` and `config` serialized as `.safetensors` bytes with a checksum.

    If `int8` is True, large tensors are quantized with one scale per output channel.
    """
    from safetensors.torch import save

    tensors = {}
    for key, weight in weights.items():
        tensors[key] = weight.detach().contiguous().clone()
        is_large = weight.ndim > 1 and len(weight) > 1 and weight.numel() >= _MIN_QUANTIZED_ELEMENTS
        if int8 and is_large and weight.is_floating_point():
            scales = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True) / 127
            tensors[key] = (weight / scales.clamp(min=1e-30)).round().char().contiguous()
            tensors[key + _SCALES_SUFFIX] = scales.contiguous()
    header_fields = {"format": FORMAT, "config": config, "validated": sorted(validation_digests)}
    metadata = {
        key: json.dumps(value, separators=(",", ":")) for key, value in header_fields.items()
    }
    return checksum.embed_checksum(
        save(tensors, {**info.to_metadata(), **metadata, **checksum.METADATA})
    )


def read_as_checkpoint(path: Path) -> dict[str, Any]:
    """Return the export at `path` as a checkpoint dict, with dequantized weights."""
    from safetensors.torch import load_file

    header = Header.from_file(path)
    with checksum.wrap_model_file_errors(path):
        weights = load_file(path)
        for key in [key for key in weights if key.endswith(_SCALES_SUFFIX)]:
            name = key.removesuffix(_SCALES_SUFFIX)
            # In place, so that broadcasting cannot enlarge the tensor.
            weights[name] = weights[name].float().mul_(weights.pop(key))
    info = header.info
    meta = {
        "dataset_meta": {"classes": info.task.output_names},
        "input_size": info.input_size,
        "operating_point": info.task.settings,
        "calibrated": info.task.provenance.get("calibrated", False),
        "validated": header.validated,
        **info.training_index.to_json(),
    }
    return {"meta": meta, "state_dict": weights}
