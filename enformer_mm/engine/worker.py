"""Execution of a training plan in one or more processes."""

from functools import partial
from typing import Any

from mmengine.config import Config
from mmengine.utils import import_modules_from_strings

from enformer_mm.components.network import get_network_type
from enformer_mm.configuration.overrides import uses_activation_checkpointing
from enformer_mm.engine.distributed import init_distributed
from enformer_mm.engine.global_state import preserve_global_state
from enformer_mm.engine.launch import launch_job
from enformer_mm.engine.run_config import ResolvedTrainingConfig
from enformer_mm.engine.runner import EnformerRunner
from enformer_mm.process import tune_allocator


def launch_training(plan: ResolvedTrainingConfig) -> list[dict[str, float]]:
    """Train in the processes of `plan`; return one dict of loss and metrics per epoch."""
    return launch_job(partial(_run_training, plan.cfg.to_dict()), plan.launch_options)


def _run_training(settings: dict[str, Any]) -> list[dict[str, float]]:
    """Train in this process with the config dict `settings`; return the per-epoch metrics."""
    import_modules_from_strings(**settings.get("custom_imports", {"imports": []}))
    cfg = Config(settings)
    init_distributed(cfg.get("device"), cfg.launcher)
    with preserve_global_state():
        tune_allocator(minimize_peak=uses_activation_checkpointing(cfg))
        if cfg.get("staged"):
            return get_network_type(cfg).train_in_stages(cfg)
        runner = EnformerRunner.from_resolved_config(cfg)
        runner.train()
        return runner.history
