"""The task-independent interface to a plugin's model, and functions that build and load one."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from torch import Tensor, nn

from enformer_mm.checkpoints.model import TrainedModel
from enformer_mm.checkpoints.weights import StateDict, load_weights
from enformer_mm.components.allocation_limit import AllocationLimit
from enformer_mm.components.building import wrap_config_errors
from enformer_mm.components.weight_init import SkipWeightInit
from enformer_mm.configuration.lookup import get_config_task, get_dataset_configs
from enformer_mm.configuration.pretrained import remove_weight_sources
from enformer_mm.errors import UserError
from enformer_mm.postprocessing.maps import ModelOutput
from enformer_mm.tasks.task import Task

type Layers = Mapping[str, nn.Module]


class Network(nn.Module):
    """A wrapper that maps (B, 3, S, S) RGB pixels in [0, 255] to each image's logits.

    Subclasses also implement the task-specific steps of export, Grad-CAM and fine-tuning.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalise the images and run the model.

        Args:
            pixels: RGB images in [0, 255], (B, 3, S, S).

        Returns:
            The logits of a `ModelOutput` for each image; (B, num_classes) for a classifier.
        """
        return self.model(self.normalise_pixels(pixels), mode="tensor")

    def normalise_pixels(self, pixels: Tensor) -> Tensor:
        """Return `pixels` in the preprocessor's channel order, normalised by its mean and std."""
        preprocessor = self.model.data_preprocessor
        x = pixels if self.expects_rgb_input else pixels.flip(1)
        if hasattr(preprocessor, "mean"):  # Absent if the preprocessor does not normalise.
            x = (x - preprocessor.mean) / preprocessor.std
        return x

    def compute_test_logits(self, pixels: Tensor, size: Any) -> Tensor:
        """Return the upstream `test_step`'s logits for `pixels`, using traceable operations.

        `size` is the (height, width) of the original frames.
        """
        raise NotImplementedError

    def pad_inputs(self, x: Tensor) -> Tensor:
        """Return `x` padded at the bottom and right as by the data preprocessor at test time."""
        raise NotImplementedError

    def extract_output(self, sample: Any) -> ModelOutput:
        """Convert the data `sample` from the upstream `test_step` to a `ModelOutput`."""
        raise NotImplementedError

    @classmethod
    def configure_classes(cls, cfg: Config, task: Task) -> None:
        """Set the classes of `task` in `cfg`, in place."""
        for dataset in get_dataset_configs(cfg):
            dataset["metainfo"] = {**dataset.get("metainfo", {}), "classes": task.output_names}

    @classmethod
    def list_initial_checkpoints(cls, cfg: Config) -> list[Path]:
        """Return the paths of the checkpoints from which `cfg` initializes submodules."""
        return []

    @classmethod
    def train_in_stages(cls, cfg: Config) -> list[dict[str, float]]:
        """Train `cfg`, which sets `staged=True`, and return the last stage's history."""
        raise UserError("staged=True is only supported for GastroFuse-Net. Remove it.")

    @property
    def output_axes(self) -> tuple[str | None, ...]:
        """The names of the probabilities' leading axes; None for a fixed-length axis."""
        return ("batch",)

    @property
    def expects_rgb_input(self) -> bool:
        """Whether the model expects RGB channel order, as opposed to BGR."""
        raise NotImplementedError

    @property
    def encoders(self) -> nn.Module:
        """The modules that `--freeze-encoders` freezes."""
        return self.model.backbone

    def compute_probabilities(self, logits: Tensor, size: Any) -> Tensor:
        """Convert `logits` to the probabilities of an exported graph, at `size` (height, width)."""
        raise NotImplementedError

    def transfer_class_weights(
        self, weights: StateDict, source_task: Task, target_task: Task
    ) -> StateDict:
        """Return `weights` with per-class layers converted from `source_task` to `target_task`."""
        raise NotImplementedError

    def get_visualization_layers(self) -> tuple[Layers, Layers]:
        """Return the feature map layers and the Grad-CAM layers, as two dicts keyed by title."""
        raise NotImplementedError

    def compute_cam_target(self, logits: Tensor) -> Tensor:
        """Return the scalar that Grad-CAM differentiates, from one image's `logits`."""
        raise NotImplementedError

    def _get_prefixed_weights(self, layer: nn.Module) -> StateDict:
        """Return the state dict of `layer`, with keys prefixed by its module path in the model."""
        name = next(name for name, module in self.model.named_modules() if module is layer)
        return {f"{name}.{key}": value for key, value in layer.state_dict().items()}


def pad_to_multiple(x: Tensor, divisor: int, value: float) -> Tensor:
    """Return the (B, C, H, W) `x` padded with `value` to multiples of `divisor`.

    The padding is at the bottom and right.
    """
    if divisor <= 1:
        return x
    bottom, right = ((side + divisor - 1) // divisor * divisor - side for side in x.shape[2:])
    return F.pad(x, (0, right, 0, bottom), value=value)


def get_network_type(cfg: Config) -> type[Network]:
    """Import the plugin for the task of `cfg` and return the plugin's `Network` subclass."""
    return import_module(get_config_task(cfg).plugin).Network


def build_model(cfg: Config) -> Any:
    """Build and return `cfg.model` with random weights, preserving the caller's RNG state."""
    import_module(get_config_task(cfg).plugin)
    with (
        DefaultScope.overwrite_default_scope(cfg.default_scope),
        torch.random.fork_rng(devices=[]),
        wrap_config_errors(),
    ):
        return revert_sync_batchnorm(MODELS.build(cfg.model))


def load_network(model: TrainedModel) -> Network:
    """Return a new, unoptimized `Network` in eval mode with the weights of `model`."""
    cfg = Config(model.config.to_dict())
    network_type = get_network_type(cfg)
    if model.checkpoint.classes:
        network_type.configure_classes(cfg, model.info.task)
    remove_weight_sources(cfg)
    cfg.model.pop("train_cfg", None)  # mmpretrain would log its batch augmentations.
    with AllocationLimit(model.checkpoint.weights, model.path), SkipWeightInit():
        module = build_model(cfg)
    load_weights(module, model.checkpoint.weights, model.path)
    return network_type(module).eval()
