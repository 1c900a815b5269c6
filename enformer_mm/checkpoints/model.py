"""Resolution of the MODEL argument. Libraries such as torch are imported only when needed."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from enformer_mm.checkpoints import checksum, portable
from enformer_mm.checkpoints.runs import FINAL_STAGE, RunDirectory
from enformer_mm.checkpoints.study import StudyDirectory
from enformer_mm.errors import BUG_TYPES, UserError
from enformer_mm.files.shipped import find_config, list_shipped_models
from enformer_mm.tasks.model_info import ModelInfo

if TYPE_CHECKING:
    from mmengine.config import Config
    from onnxruntime import InferenceSession

    from enformer_mm.checkpoints.checkpoint import Checkpoint

type ModelName = str | PathLike[str]


class Model(ABC):
    """A model on disk, in any supported format."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __fspath__(self) -> str:
        return str(self.path)

    @cached_property
    @abstractmethod
    def info(self) -> ModelInfo:
        """The task, input size and training image index."""

    @property
    def members(self) -> Sequence[Model]:
        """The individual models whose outputs are averaged."""
        return [self]

    @property
    def label(self) -> str:
        """The name used for derived files and reports."""
        return self.path.stem

    @property
    def default_output_directory(self) -> Path:
        """The default output directory of `test`."""
        return self.path.with_name(f"{self.path.stem}_test")

    @abstractmethod
    def require_trained_model(self, operation: str) -> TrainedModel:
        """Return this model if it has one config and one state dict, or raise a `UserError`.

        `operation` names the calling command or option in the error message.
        """


class TrainedModel(Model):
    """A model that consists of one config file and one checkpoint file."""

    def __init__(self, checkpoint: Path, config: Path) -> None:
        super().__init__(checkpoint)
        self.config_path = config

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint, read on first access."""
        from enformer_mm.checkpoints.checkpoint import Checkpoint

        return Checkpoint.from_file(self.path)

    @cached_property
    def config(self) -> Config:
        """The config, with the checkpoint's input size."""
        from enformer_mm.checkpoints.stored_config import apply_checkpoint_input_size
        from enformer_mm.configuration.loading import load_config

        return apply_checkpoint_input_size(load_config(self.config_path), self.checkpoint)

    @cached_property
    def original_config(self) -> Config:
        """The config before any conversion."""
        return self.config

    @cached_property
    def info(self) -> ModelInfo:
        """The model info, derived from the config and the checkpoint."""
        from enformer_mm.checkpoints.stored_config import build_model_info

        return build_model_info(self.config, self.checkpoint)

    @property
    def label(self) -> str:
        """The name of the run directory."""
        run = self.path.resolve().parent
        return run.parent.name if run.name == FINAL_STAGE else run.name

    @property
    def default_output_directory(self) -> Path:
        """The `test` subdirectory of the run."""
        return self.path.parent / "test"

    def require_trained_model(self, operation: str) -> TrainedModel:
        """Return `self`, because a `TrainedModel` supports every `operation`."""
        return self

    def to_torch_model(self) -> TrainedModel:
        """Return a base-class `TrainedModel` copy, whose default inference backend is PyTorch."""
        return self.override_config(None, {})

    def override_config(self, size: int | None, options: Mapping[str, Any]) -> TrainedModel:
        """Return a model with the same weights, and `size` and `options` applied to its config."""
        from enformer_mm.checkpoints.stored_config import build_model_info
        from enformer_mm.configuration.overrides import apply_overrides

        model = TrainedModel(self.path, self.config_path)
        model.checkpoint, model.config = self.checkpoint, copy.deepcopy(self.config)
        apply_overrides(model.config, size, options)
        model.info = build_model_info(model.config, self.checkpoint)
        return model


class ExternalModel(TrainedModel):
    """A model from an external config and checkpoint, such as upstream train.py's output."""

    get_data_classes: Callable[[], Sequence[str]] = tuple
    """Called only if neither the config nor the checkpoint has class names."""

    @cached_property
    def original_config(self) -> Config:
        """The config before conversion, with its types as registry names."""
        from enformer_mm.configuration.conversion import resolve_registry_names
        from enformer_mm.configuration.loading import load_config

        return resolve_registry_names(load_config(self.config_path))

    @cached_property
    def _converted(self) -> tuple[Config, Checkpoint]:
        from enformer_mm.checkpoints.checkpoint import Checkpoint
        from enformer_mm.checkpoints.conversion import convert_checkpoint

        return convert_checkpoint(
            self.original_config, Checkpoint.from_file(self.path), self.get_data_classes
        )

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint, converted to this package's format."""
        return self._converted[1]

    @cached_property
    def config(self) -> Config:
        """The config, converted for `EnformerRunner`."""
        from enformer_mm.checkpoints.stored_config import apply_checkpoint_input_size

        return apply_checkpoint_input_size(*self._converted)


class PortableModel(TrainedModel):
    """A model stored in a `.safetensors` file that `export` wrote."""

    label, default_output_directory = Model.label, Model.default_output_directory

    def __init__(self, path: Path) -> None:
        super().__init__(path, path)
        self.header = portable.Header.from_file(path)

    @cached_property
    def config(self) -> Config:
        """The config, validated and rebuilt from the file's header."""
        from enformer_mm.checkpoints.stored_config import apply_checkpoint_input_size
        from enformer_mm.configuration.serialization import deserialize_config

        cfg = deserialize_config(self.header.config, self.info, self.path)
        return apply_checkpoint_input_size(cfg, self.checkpoint)

    @cached_property
    def info(self) -> ModelInfo:
        """The model info in the file's header."""
        return self.header.info


class ShippedModel(PortableModel):
    """A model bundled with the package, whose int8 graph has been verified on real frames."""

    @property
    def default_output_directory(self) -> Path:
        """The relative path LABEL_test, which is outside the installed package."""
        return Path(f"{self.label}_test")


class OnnxModel(Model):
    """A model stored in an `.onnx` file that `export` wrote."""

    @cached_property
    def cpu_session(self) -> InferenceSession:
        """An ONNX Runtime session on the CPU, opened after checksum verification."""
        from enformer_mm.checkpoints.onnx_session import open_session

        checksum.verify_checksum(self.path)
        with checksum.wrap_model_file_errors(self.path, bug_types=BUG_TYPES):
            return open_session(self.path, "cpu")

    @cached_property
    def info(self) -> ModelInfo:
        """The model info in the graph's metadata."""
        session = self.cpu_session
        with checksum.wrap_model_file_errors(self.path):
            return ModelInfo.from_metadata(session.get_modelmeta().custom_metadata_map)

    def require_trained_model(self, operation: str) -> TrainedModel:
        """Raise a `UserError`, since an ONNX graph has no config or state dict."""
        raise UserError(
            f"{self.path}: an .onnx file cannot serve {operation}. Name its run directory, or a "
            ".safetensors export."
        )


class ModelEnsemble(Model):
    """An ensemble that averages the outputs of its members, such as cross-validation folds."""

    def __init__(self, path: Path, models: Sequence[Model]) -> None:
        super().__init__(path)
        self._members = [member for model in models for member in model.members]

    @property
    def members(self) -> Sequence[Model]:
        """The individual models, with nested ensembles flattened."""
        return self._members

    @cached_property
    def info(self) -> ModelInfo:
        """The merged `ModelInfo` of all `members`."""
        return ModelInfo.from_ensemble([member.info for member in self.members])

    @property
    def default_output_directory(self) -> Path:
        """The study's `test` subdirectory, or the first member's default output directory."""
        return (
            self.path / "test" if self.path.is_dir() else self.members[0].default_output_directory
        )

    def require_trained_model(self, operation: str) -> TrainedModel:
        """Raise a `UserError`, since an ensemble has several configs and state dicts."""
        raise UserError(
            f"{self.path}: an ensemble of several models cannot serve {operation}. Name one of "
            f"them, such as {self.members[0].path.parent}."
        )


def open_model(name: ModelName | Sequence[ModelName], checkpoint: ModelName | None = None) -> Model:
    """Return the model that `name` denotes, or an ensemble if it is a list of several.

    If `checkpoint` is given, `name` is the path or name of that checkpoint's config.
    """
    if isinstance(name, Model):
        return name
    if not isinstance(name, str | PathLike):
        if not (isinstance(name, Sequence) and name):
            raise UserError(f"A model is a name, a path, or a list of those, not {name!r}.")
        models = [open_model(member) for member in name]
        return ModelEnsemble(models[0].path, models) if len(models) > 1 else models[0]
    path = Path(name).expanduser()
    if checkpoint:
        return ExternalModel(Path(checkpoint).expanduser(), find_config(path))
    if isinstance(name, str) and (shipped_path := list_shipped_models().get(name)):
        return ShippedModel(shipped_path)
    if path.is_file():
        return _open_model_file(path)
    for run in (RunDirectory(path), RunDirectory(path / FINAL_STAGE)):
        if run.best.is_file() and run.config.is_file():
            return TrainedModel(run.best, run.config)
    if (study := StudyDirectory(path)).folds.is_file():
        is_complete = study.runs and all(run.has_checkpoints for run in study.runs)
        if not (study.pooled.is_dir() and is_complete):
            raise UserError(f"{path}: not all of its folds are trained. Run `crossval` again.")
        return ModelEnsemble(path, [open_model(run.path) for run in study.runs])
    if path.is_dir():
        raise UserError(f"{path}: not a trained run: a directory with config.py and best.pth.")
    raise UserError(
        f"{path}: no such file or directory. MODEL is a run directory, an exported file, or "
        f"{' or '.join(list_shipped_models())}."
    )


def _open_model_file(path: Path) -> Model:
    suffix, run = path.suffix.lower(), RunDirectory(path.parent)
    if suffix == ".onnx":
        return OnnxModel(path)
    if suffix == ".safetensors":
        return PortableModel(path)
    if path in (run.best, run.last) and run.config.is_file():
        return TrainedModel(path, run.config)
    raise UserError(
        f"{path}: MODEL is a run directory, its best.pth or last.pth, or an exported file. "
        "`enformer convert` makes a run directory from any other checkpoint."
    )
