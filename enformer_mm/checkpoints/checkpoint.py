"""The checkpoint format: only tensors and built-in types, so any loader can read it safely."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch

from enformer_mm.checkpoints import portable
from enformer_mm.checkpoints.runs import FORMAT, require_known_format
from enformer_mm.checkpoints.torch_files import read_torch_file
from enformer_mm.checkpoints.weights import StateDict, extract_state_dict
from enformer_mm.data.samples import Sample
from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.files.atomic import replace_atomically
from enformer_mm.nested import map_nodes
from enformer_mm.version import __version__


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint from any source, with defaults for the metadata that it lacks."""

    path: Path
    contents: dict[str, Any]

    @classmethod
    def from_file(cls, path: str | Path) -> Checkpoint:
        """Return the validated checkpoint in the `.pth` or `.safetensors` file at `path`."""
        path = Path(path).expanduser()
        read_contents = (
            portable.read_as_checkpoint if portable.is_portable_model(path) else read_torch_file
        )
        contents = read_contents(path)
        extract_state_dict(contents, path)
        checkpoint = cls(path, contents)
        require_known_format(checkpoint.meta.get("format", FORMAT), path)
        return checkpoint

    @property
    def weights(self) -> StateDict:
        """The model's state dict."""
        return extract_state_dict(self.contents, self.path)

    @property
    def meta(self) -> dict[str, Any]:
        """The metadata, or an empty dict."""
        meta = self.contents.get("meta")
        return meta if isinstance(meta, dict) else {}

    @property
    def classes(self) -> list[str]:
        """The class names in the metadata, or an empty list."""
        dataset = self.meta.get("dataset_meta")
        names = dataset.get("classes") if isinstance(dataset, dict) else self.meta.get("CLASSES")
        is_valid = isinstance(names, list | tuple) and all(
            isinstance(name, str | int) for name in names
        )
        return [str(name) for name in names or ()] if is_valid else []

    @property
    def training_index(self) -> TrainingImageIndex:
        """The index of the images that these weights were trained or validated on."""
        return TrainingImageIndex.from_json(self.meta)

    @property
    def validation_digests(self) -> set[str]:
        """The digests of the images that were used only for validation."""
        return set(self.meta.get("validated", []))

    def find_trained_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return the `samples` that match a training image, excluding validation-only images."""
        validation_digests = self.validation_digests
        return [
            sample
            for sample in self.training_index.find_matches(samples)
            if sample.digest not in validation_digests
        ]


def write_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    """Write `contents` to `path` atomically, with the format and package versions."""
    meta = {**contents["meta"], "format": FORMAT, "enformer_mm_version": __version__}
    buffer = io.BytesIO()  # On a full disk, torch would raise an obscure RuntimeError.
    torch.save(map_nodes(_convert_to_builtin, {**contents, "meta": meta}), buffer)
    with replace_atomically(path, durable=True) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def _convert_to_builtin(node: Any) -> Any:
    """Return `node` with a tensor moved to the CPU and a number converted to `int` or `float`.

    Callable values are removed from dicts, because scheduler constructors recreate them.
    """
    if isinstance(node, torch.Tensor):
        return node.detach().cpu()
    if isinstance(node, dict):
        return {key: value for key, value in node.items() if not callable(value)}
    if isinstance(node, Real) and not isinstance(node, bool):
        return int(node) if isinstance(node, Integral) else float(node)
    return node
