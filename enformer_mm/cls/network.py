"""An mmpretrain classifier as a `Network`."""

from pathlib import Path
from typing import Any

from mmengine.config import Config
from torch import Tensor, nn

from enformer_mm.checkpoints.weights import StateDict
from enformer_mm.cls.models.branches import SequentialCNN
from enformer_mm.cls.models.gastrofuse import BRANCHES, GastroFuseNet, resolve_branch_checkpoint
from enformer_mm.cls.stages import train_in_stages
from enformer_mm.components.network import Layers, Network, pad_to_multiple
from enformer_mm.configuration.conversion import get_last_head
from enformer_mm.errors import UserError
from enformer_mm.postprocessing.maps import ModelOutput
from enformer_mm.tasks.task import Task


class ClassifierNetwork(Network):
    """A `Network` whose logits are (B, num_classes)."""

    @classmethod
    def configure_classes(cls, cfg: Config, task: Task) -> None:
        """Set the classes of `task` on the datasets, head and data preprocessor in `cfg`."""
        super().configure_classes(cfg, task)
        get_last_head(cfg)["num_classes"] = len(task.classes)
        if "num_classes" in (cfg.model.get("data_preprocessor") or ()):
            cfg.model.data_preprocessor.num_classes = len(task.classes)

    @classmethod
    def list_initial_checkpoints(cls, cfg: Config) -> list[Path]:
        """Return the checkpoint paths for the backbone's `branch_runs` in `cfg`."""
        runs = cfg.model.get("backbone", {}).get("branch_runs") or {}
        return [resolve_branch_checkpoint(run) for run in runs.values()]

    @classmethod
    def train_in_stages(cls, cfg: Config) -> list[dict[str, float]]:
        """Train the branches of `cfg`, then the fusion stage; return the fusion history."""
        return train_in_stages(cfg).history

    @property
    def expects_rgb_input(self) -> bool:
        """Whether the data preprocessor converts BGR to RGB."""
        return self.model.data_preprocessor.to_rgb

    def compute_test_logits(self, pixels: Tensor, size: Any) -> Tensor:
        """Return (B, num_classes) logits for padded `pixels`. `size` is unused."""
        return self.model(self.pad_inputs(self.normalise_pixels(pixels)), mode="tensor")

    def pad_inputs(self, x: Tensor) -> Tensor:
        """Return `x` padded at the bottom and right to a multiple of `pad_size_divisor`."""
        preprocessor = self.model.data_preprocessor
        return pad_to_multiple(x, preprocessor.pad_size_divisor, preprocessor.pad_value)

    def extract_output(self, sample: Any) -> ModelOutput:
        """Return a `ModelOutput` with the class probabilities of mmpretrain's data `sample`."""
        return ModelOutput(sample.pred_score.float().cpu().numpy(), are_logits=False)

    def compute_probabilities(self, logits: Tensor, size: Any) -> Tensor:
        """Return the (B, num_classes) softmax of `logits`. `size` is unused."""
        return logits.softmax(dim=1)

    def transfer_class_weights(
        self, weights: StateDict, source_task: Task, target_task: Task
    ) -> StateDict:
        """Return `weights` with the last linear layer reinitialized for `target_task`."""
        *_, last_linear = (layer for layer in self.model.modules() if isinstance(layer, nn.Linear))
        return weights | self._get_prefixed_weights(last_linear)

    def get_visualization_layers(self) -> tuple[Layers, Layers]:
        """Return an empty feature layer dict, and each branch's Grad-CAM layer keyed by title."""
        if (backbone := getattr(self.model, "backbone", None)) is None:
            raise UserError(f"explain needs a backbone, and {type(self.model).__name__} has none.")
        branches = {"backbone": backbone}
        if isinstance(backbone, GastroFuseNet):
            branches = {name: backbone.get_submodule(name) for name in BRANCHES}
        return {}, {
            f"Grad-CAM: {name}": branch.blocks if isinstance(branch, SequentialCNN) else branch
            for name, branch in branches.items()
        }

    def compute_cam_target(self, logits: Tensor) -> Tensor:
        """Return the maximum of one image's class `logits`, as a scalar."""
        return logits.max()
