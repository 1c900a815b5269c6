"""The one-cycle schedule."""

import math
from typing import Any

from mmengine.optim import _ParamScheduler
from mmengine.registry import PARAM_SCHEDULERS


@PARAM_SCHEDULERS.register_module()
class OneCycle(_ParamScheduler):
    """A scheduler like torch's `OneCycleLR`, which peaks at each group's base learning rate.

    Unlike mmengine's `OneCycleLR`, it cycles Adam's β₁, applies `lr_mult`, and counts optimizer
    steps under gradient accumulation. Configs must set `by_epoch=False`.

    Args:
        optimizer: The optimizer or optimizer wrapper.
        warm_up: The fraction of the steps during which the learning rate increases.
        options: Keyword arguments forwarded to mmengine's `_ParamScheduler`.
    """

    def __init__(self, optimizer: Any, warm_up: float = 0.3, **options: Any) -> None:
        self.warm_up = warm_up
        super().__init__(optimizer, param_name="lr", **options)

    def state_dict(self) -> dict[str, Any]:
        """Return only the step counters, so that a resumed run may change the schedule's length."""
        return {"last_step": self.last_step, "_global_step": self._global_step}

    def _get_value(self) -> list[float]:
        """Return each group's learning rate for the current step, and set its β₁."""
        accumulation_steps = getattr(self.optimizer, "_accumulative_counts", 1)
        step, total_steps = (
            (self._global_step - self.begin) // accumulation_steps,
            (self.end - self.begin) // accumulation_steps,
        )
        peak_step = self.warm_up * total_steps - 1
        if step < peak_step:
            amplitude, min_factor = (1 - math.cos(math.pi * step / peak_step)) / 2, 1 / 25
        else:
            amplitude, min_factor = (
                (1 + math.cos(math.pi * (step - peak_step) / (total_steps - 1 - peak_step))) / 2,
                1 / 25e4,
            )
        for group in self.optimizer.param_groups:
            if "betas" in group:
                group["betas"] = (0.95 - 0.1 * amplitude, group["betas"][1])
        return [rate * (min_factor + (1 - min_factor) * amplitude) for rate in self.base_values]
