"""Deferred logging of each step's losses, which are read from the device only at log intervals."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from mmengine.hooks import LoggerHook, RuntimeInfoHook

from enformer_mm.errors import UserError

_MAX_PENDING_STEPS = 50


def make_divergence_error(runner: Any, step: int, cause: str) -> UserError:
    """Return a `UserError` that reports divergence at `step`, with `cause` in its message."""
    return UserError(
        f"Training diverged at step {step}: {cause}. Earlier checkpoints in {runner.work_dir} are "
        "intact. Try a lower optim_wrapper.optimizer.lr, or precision=float32."
    )


class DeferredRuntimeInfoHook(RuntimeInfoHook):
    """A `RuntimeInfoHook` that reads losses from the device in batches.

    Each read forces a host-device synchronization, which stalls the device until the next step is
    queued.
    """

    def __init__(self) -> None:
        self._pending: list[tuple[int, dict[str, torch.Tensor]]] = []
        self._epoch_values: dict[str, list[float]] = defaultdict(list)

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        # A config may specify another optimizer wrapper.
        optimizer_scalars = getattr(runner.optim_wrapper, "deferred_scalars", {})
        values = {
            key: torch.as_tensor(value).detach()
            for key, value in (optimizer_scalars | outputs).items()
        }
        self._pending.append((runner.iter + 1, values))
        optimizer_scalars.clear()
        intervals = [hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook)]
        if self.end_of_epoch(runner.train_dataloader, batch_idx) or any(
            self.every_n_inner_iters(batch_idx, interval)
            for interval in (*intervals, _MAX_PENDING_STEPS)
        ):
            self._flush_pending_scalars(runner)

    def pop_epoch_means(self) -> dict[str, float]:
        """Return the epoch's mean loss and accuracy, keyed by name, and reset the accumulators."""
        means = {key: float(np.mean(values)) for key, values in self._epoch_values.items()}
        self._epoch_values.clear()
        return means

    def _flush_pending_scalars(self, runner: Any) -> None:
        """Copy the pending scalars to the host in one transfer, and log them to `runner`.

        Raise a `UserError` if a loss is not finite.
        """
        pending_steps, self._pending = self._pending, []
        tensors = [tensor for _, values in pending_steps for tensor in values.values()]
        host_values = iter(
            torch.cat([tensor.to(runner.device).double().view(1) for tensor in tensors]).tolist()
        )
        for step, keys in pending_steps:
            values = dict(zip(keys, host_values, strict=False))
            if not math.isfinite(values["loss"]):
                raise make_divergence_error(runner, step, f"the loss is {values['loss']}")
            for key, value in values.items():
                runner.message_hub.update_scalar(f"train/{key}", value)
            self._epoch_values["loss"].append(values["loss"])
            if "accuracy_top-1" in values:
                self._epoch_values["accuracy"].append(values["accuracy_top-1"] / 100)
