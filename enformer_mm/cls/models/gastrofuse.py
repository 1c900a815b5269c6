"""GastroFuse-Net.

From "GastroFuse-Net: an ensemble deep learning framework designed for gastrointestinal abnormality
detection in endoscopic images".
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import Tensor

from enformer_mm.checkpoints.checkpoint import Checkpoint
from enformer_mm.checkpoints.model import open_model
from enformer_mm.checkpoints.weights import load_weights
from enformer_mm.cls.models.classifier import infer_pooled_channels, pool_features
from enformer_mm.components.channels import Encoder
from enformer_mm.errors import UserError

BRANCHES = ("shallow", "deep")


@MODELS.register_module()
class GastroFuseNet(Encoder):
    """A backbone that concatenates the pooled features of two backbones.

    Args:
        shallow: The config of any mmpretrain backbone or `TimmEncoder`. None uses `ShallowCNN`.
        deep: The config of the second backbone. None uses `DeepCNN`.
        branch_runs: Maps 'shallow' or 'deep' to the run directory or checkpoint of a classifier
            with that backbone.
        frozen: Whether both branches are frozen and kept in eval mode. If True, each branch
            requires trained weights.
        init_cfg: Accepted for compatibility with mmengine. Each branch is initialized by its own
            `init_cfg`.
    """

    supports_staged_training = True
    """Configs with this backbone may set `staged=True`. Subclasses must set this again."""

    def __init__(
        self,
        shallow: dict[str, Any] | None = None,
        deep: dict[str, Any] | None = None,
        branch_runs: Mapping[str, str] | None = None,
        frozen: bool = False,
        init_cfg: Any = None,
    ) -> None:
        super().__init__(init_cfg)
        self.shallow = MODELS.build(shallow or {"type": "ShallowCNN"})
        self.deep = MODELS.build(deep or {"type": "DeepCNN"})
        self.branch_runs, self.frozen = dict(branch_runs or {}), frozen
        if frozen:
            self.requires_grad_(False).train()

    @property
    def out_channels(self) -> list[int]:  # type: ignore[override]
        """The total channel count of both branches, as a one-element list."""
        return [infer_pooled_channels(self.shallow) + infer_pooled_channels(self.deep)]

    def init_weights(self) -> None:
        """Load each branch's weights from `branch_runs`, or else call its `init_weights`."""
        for name in BRANCHES:
            branch = getattr(self, name)
            if name in self.branch_runs:
                self._load_branch(branch, Path(self.branch_runs[name]))
            elif self.frozen and not _is_pretrained(branch):
                raise UserError(
                    f"The {name} branch is frozen but has no trained weights. Train the stages "
                    f"with `enformer train`, set model.backbone.branch_runs.{name}, or pass "
                    "--end-to-end."
                )
            else:
                branch.init_weights()
        self._is_init = True

    def train(self, mode: bool = True) -> GastroFuseNet:
        """Set the training mode to `mode`, or to False if `frozen` is set, and return `self`."""
        return super().train(mode and not self.frozen)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        """Concatenate the pooled features of both branches.

        Args:
            images: Normalised images, (B, 3, H, W).

        Returns:
            A 1-tuple of (B, C, 1, 1), with the shallow branch's channels first.
        """
        features = [pool_features(getattr(self, name)(images)) for name in BRANCHES]
        return (torch.cat(features, dim=1)[..., None, None],)

    def _load_branch(self, branch: BaseModule, path: Path) -> None:
        """Load the backbone weights of the classifier at `path` into `branch`."""
        checkpoint = Checkpoint.from_file(resolve_branch_checkpoint(path))
        backbone_weights = {
            key.removeprefix("backbone."): value
            for key, value in checkpoint.weights.items()
            if key.startswith("backbone.")
        }
        load_weights(branch, backbone_weights, checkpoint.path)


def resolve_branch_checkpoint(run: str | Path) -> Path:
    """Return the checkpoint path for `run`, which is a checkpoint file or a run directory."""
    return Path(run) if Path(run).is_file() else open_model(run).path


def _is_pretrained(branch: BaseModule) -> bool:
    from_file = isinstance(branch.init_cfg, dict) and branch.init_cfg.get("type") == "Pretrained"
    return from_file or bool(getattr(branch, "pretrained", False))
