"""Support for a config's `CheckpointHook`, whose files are written beside best.pth and last.pth."""

from pathlib import Path
from typing import Any

from mmengine.hooks import CheckpointHook, Hook

from enformer_mm.configuration.lookup import get_type_name
from enformer_mm.errors import UserError

_STATE_PREFIXES = ("keep_ckpt_ids", "best_score", "best_ckpt")
"""The keys under which `CheckpointHook` keeps its state in the message hub."""


def configure_checkpoint_hook(hook: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return the checkpoint `hook` config with default `type` and `greater_keys`, or None if empty.

    The default `greater_keys` make `save_best` maximize `polyp/score`.
    """
    if not hook or get_type_name(hook, "CheckpointHook") != "CheckpointHook":
        return hook or None
    greater_keys = [*CheckpointHook._default_greater_keys, "score"]
    return {"type": "CheckpointHook", "greater_keys": greater_keys, **hook}


class CheckpointStateHook(Hook):
    """A hook that restores `CheckpointHook`'s state on resume, and validates its `save_best`."""

    priority = "LOW"

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        for hook in runner.hooks:
            if metrics and isinstance(hook, CheckpointHook):
                for name in set(hook.save_best or ()) - {"auto", *metrics}:
                    raise UserError(
                        f"CheckpointHook's save_best={name!r} is not among {', '.join(metrics)}."
                    )

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        # Only file names are stored, so that a copied run never deletes the original's files.
        checkpoint["meta"]["checkpoint_hook"] = {
            key: Path(value).name if key.startswith("best_ckpt") else value
            for key, value in runner.message_hub.runtime_info.items()
            if key.startswith(_STATE_PREFIXES)
        }

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        if not runner.is_resuming:
            return
        for key, value in checkpoint["meta"].get("checkpoint_hook", {}).items():
            if key.startswith("best_ckpt"):
                value = str(Path(runner.work_dir, Path(value).name))
            runner.message_hub.update_info(key, value)
