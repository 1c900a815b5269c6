"""An exponential moving average of the weights that updates all tensors in a few kernels."""

from typing import Any

import torch
from mmengine.model import ExponentialMovingAverage
from mmengine.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class BatchedMovingAverage(ExponentialMovingAverage):
    """An `ExponentialMovingAverage` that updates all tensors in one `_foreach_lerp_` call.

    The constructor is inherited from `ExponentialMovingAverage`.
    """

    def update_parameters(self, model: nn.Module) -> None:
        """Update the moving averages with the current parameters of `model`."""
        self._averages: list[Tensor] = []
        self._sources: list[Tensor] = []
        super().update_parameters(model)
        if self._averages:
            torch._foreach_lerp_(self._averages, self._sources, self.momentum)

    def avg_func(self, averaged_param: Tensor, source_param: Tensor, steps: int) -> None:
        """Queue `averaged_param` and `source_param` for the batched update."""
        self._averages.append(averaged_param)
        self._sources.append(source_param)


def configure_ema_hook(hook: Any) -> Any:
    """Return the `hook` config, with `BatchedMovingAverage` as `EMAHook`'s default `ema_type`."""
    if isinstance(hook, dict) and hook.get("type") == "EMAHook":
        return {"ema_type": "BatchedMovingAverage", **hook}
    return hook
