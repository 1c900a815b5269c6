"""GastroFuse-Net's staged training: each branch, then the fusion head on the frozen branches."""

import copy
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import DefaultScope
from mmpretrain.registry import MODELS

from enformer_mm.checkpoints.runs import FINAL_STAGE, RunDirectory
from enformer_mm.checkpoints.stored_config import save_config
from enformer_mm.cls.models.gastrofuse import BRANCHES
from enformer_mm.components.channels import probe_outputs
from enformer_mm.configuration.loading import load_config
from enformer_mm.engine.distributed import run_on_main_process
from enformer_mm.engine.runner import EnformerRunner
from enformer_mm.files.outputs import iter_numbered_paths


class SaveParentConfigHook(Hook):
    """A hook that saves `cfg` to `parent_run` once a resumed stage has validated its options."""

    def __init__(self, parent_run: RunDirectory, cfg: Config) -> None:
        self.parent, self.cfg = parent_run, cfg

    def before_train(self, runner: Any) -> None:
        """Save `cfg` as config.py in the parent run directory, on the main process only."""
        run_on_main_process(lambda: save_config(self.parent, self.cfg))


def train_in_stages(cfg: Config) -> EnformerRunner:
    """Train the three stages of the resolved `cfg`, and return the runner of the last one.

    Each stage is a separate training run in a subdirectory, so a completed stage resumes without
    training.
    """
    parent_run = RunDirectory(Path(cfg.work_dir).absolute())
    pending_hooks: list[Hook] = []
    if run_on_main_process(lambda: parent_run.has_checkpoints):
        pending_hooks.append(SaveParentConfigHook(parent_run, cfg))
    else:
        run_on_main_process(
            lambda: parent_run.require_no_conflicting_files(resume=bool(cfg.get("resume")))
        )
        run_on_main_process(lambda: save_config(parent_run, cfg))
    fusion_cfg = _derive_stage_config(cfg, parent_run, FINAL_STAGE)
    fusion_cfg.model.type = "GastroClassifier"
    fusion_cfg.model.head.pop("in_channels", None)
    branch_runs = dict(fusion_cfg.model.backbone.get("branch_runs") or {})
    should_train_branches = branch_runs.keys() < set(BRANCHES)
    for name in BRANCHES:
        branch_cfg = _derive_stage_config(cfg, parent_run, name)
        classifier = _build_branch_classifier(cfg.model.backbone[name], cfg)
        branch_cfg.model = {**branch_cfg.model, **classifier}
        if name not in branch_runs:
            _train_stage(branch_cfg, pending_hooks)
            branch_runs[name] = branch_cfg.work_dir
    if should_train_branches:
        fusion_run = RunDirectory(Path(fusion_cfg.work_dir))
        run_on_main_process(lambda: _archive_outdated_run(fusion_run, cfg.train_cfg.max_epochs))
    fusion_cfg.model.backbone.branch_runs = branch_runs
    return _train_stage(fusion_cfg, pending_hooks)


def _train_stage(stage_cfg: Config, pending_hooks: list[Hook]) -> EnformerRunner:
    """Move `pending_hooks` to a new runner for `stage_cfg`, train, and return the runner."""
    runner = EnformerRunner.from_resolved_config(stage_cfg)
    while pending_hooks:
        runner.register_hook(pending_hooks.pop())
    runner.train()
    return runner


def _archive_outdated_run(fusion_run: RunDirectory, max_epochs: int) -> None:
    """Rename `fusion_run` if it was configured for fewer than `max_epochs` epochs.

    The branches have been trained for more epochs since that run, so the fusion stage must restart
    from their new weights.
    """
    if not fusion_run.has_checkpoints:
        return
    if load_config(fusion_run.config).train_cfg.max_epochs < max_epochs:
        candidates = iter_numbered_paths(fusion_run.path.with_name(f"earlier_{FINAL_STAGE}"))
        fusion_run.path.rename(next(path for path in candidates if not path.exists()))


def _derive_stage_config(cfg: Config, parent_run: RunDirectory, stage_name: str) -> Config:
    """Return a copy of `cfg` with `staged=False` and `work_dir` at `parent_run`/`stage_name`."""
    overrides = {
        "staged": False,
        "work_dir": str(parent_run.path / stage_name),
        "name": f"{cfg.name}_{stage_name}",
    }
    return Config(copy.deepcopy(cfg.to_dict()) | overrides)


def _build_branch_classifier(branch: dict[str, Any], cfg: Config) -> dict[str, Any]:
    """Return the model config of a linear classifier with `branch` as its backbone."""
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        outputs = probe_outputs(MODELS.build(branch))
    head = {
        key: value
        for key, value in cfg.model.head.items()
        if key in ("num_classes", "loss", "cal_acc", "topk")
    }
    return {
        "type": "GastroClassifier",
        "backbone": branch,
        "neck": {"type": "GlobalAveragePooling"} if outputs[-1].ndim == 4 else None,
        "head": {"type": "LinearClsHead", **head},
    }
