"""The optimizer wrapper: merged parameter groups, mixed precision, and no device syncs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import Tensor, nn
from torch.amp import GradScaler

from enformer_mm.engine.precision import get_autocast_dtype

_log = logging.getLogger(__name__)


def configure_optim_wrapper(
    optim_wrapper: dict[str, Any], device: torch.device, mixed: bool
) -> dict[str, Any]:
    """Return the `optim_wrapper` config for `device`, with fused Adam and, if `mixed`, autocast."""
    if optim_wrapper.get("type", "OptimWrapper") not in ("OptimWrapper", "AmpOptimWrapper"):
        return optim_wrapper
    cfg = dict(optim_wrapper)
    if cfg.get("type") == "AmpOptimWrapper" and not mixed:
        _log.warning(
            "optim_wrapper.type=AmpOptimWrapper runs in float32 here, because `precision` gives "
            f"no mixed precision on {device.type}."
        )
    dtype = (
        str(cfg.get("dtype") or get_autocast_dtype(device)).removeprefix("torch.")
        if mixed
        else None
    )
    cfg.update(type="EnformerOptimWrapper", device_type=device.type, dtype=dtype)
    if cfg["optimizer"]["type"] in ("Adam", "AdamW"):
        cfg["optimizer"] = {"fused": True, **cfg["optimizer"]}
    return cfg


@OPTIM_WRAPPERS.register_module()
class EnformerOptimWrapper(OptimWrapper):
    """An optimizer wrapper with merged parameter groups and optional mixed precision.

    `paramwise_cfg` creates one parameter group per tensor, and a fused optimizer launches one
    kernel per group, so groups with equal settings are merged.

    Args:
        optimizer: The optimizer to wrap.
        device_type: The device type for autocast, "cuda" or "cpu".
        dtype: The autocast dtype's name, or None for float32. Only float16 needs loss scaling.
        loss_scale: "dynamic", a fixed scale factor, or a dict of `GradScaler` arguments, as in
            `AmpOptimWrapper`.
        options: Keyword arguments forwarded to `OptimWrapper`.
    """

    def __init__(
        self,
        optimizer: Any,
        device_type: str,
        dtype: str | None = None,
        loss_scale: str | float | dict[str, Any] = "dynamic",
        **options: Any,
    ) -> None:
        super().__init__(optimizer, **options)
        self.device_type, self.dtype = device_type, getattr(torch, dtype) if dtype else None
        scaler_options = dict(loss_scale) if isinstance(loss_scale, dict) else {}
        self._fixed_scale = None
        if loss_scale != "dynamic" and not isinstance(loss_scale, dict):
            self._fixed_scale = scaler_options["init_scale"] = float(loss_scale)
        is_scaled = self.dtype is torch.float16
        self.loss_scaler = GradScaler(device_type, **scaler_options) if is_scaled else None
        self.deferred_scalars: dict[str, Tensor] = {}
        """Scalars to log, which stay on the device until `DeferredRuntimeInfoHook` reads them."""
        groups, indices_by_settings = optimizer.param_groups, dict[str, list[int]]()
        for index, group in enumerate(groups):
            settings = sorted((key, repr(value)) for key, value in group.items() if key != "params")
            indices_by_settings.setdefault(repr(settings), []).append(index)
        self._original_group_count, self._merged_indices = (
            len(groups),
            list(indices_by_settings.values()),
        )
        groups[:] = self._merge_groups(groups)

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        """Enable autocast and the gradient accumulation context for a forward pass of `model`."""
        autocast_context = torch.autocast(
            self.device_type, self.dtype, enabled=self.dtype is not None
        )
        with super().optim_context(model), autocast_context:
            yield

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Backpropagate `loss`, scaled if the dtype is float16."""
        super().backward(self.loss_scaler.scale(loss) if self.loss_scaler else loss, **options)

    def step(self, **options: Any) -> None:
        """Clip the unscaled gradients, and update the parameters and the loss scale."""
        if not self.loss_scaler:
            return super().step(**options)
        if self.clip_grad_kwargs:
            self.loss_scaler.unscale_(self.optimizer)
            self._clip_grad()
        self.loss_scaler.step(self.optimizer, **options)
        self.loss_scaler.update(self._fixed_scale)

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state dict, with a "loss_scaler" entry if loss scaling is used."""
        scaler_state = {"loss_scaler": self.loss_scaler.state_dict()} if self.loss_scaler else {}
        return super().state_dict() | scaler_state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load `state`, which may have unmerged groups or another device or torch version."""
        state = dict(state)
        if (scaler_state := state.pop("loss_scaler", None)) and self.loss_scaler:
            self.loss_scaler.load_state_dict(scaler_state)
        if len(state["param_groups"]) == self._original_group_count:
            state["param_groups"] = self._merge_groups(state["param_groups"])
        defaults = self.optimizer.defaults
        kernel_options = {key: defaults[key] for key in ("fused", "foreach") if key in defaults}
        state["param_groups"] = [group | kernel_options for group in state["param_groups"]]
        super().load_state_dict(state)
        for parameter, moments in self.optimizer.state.items():
            for key, moment in moments.items():
                # Fused kernels assume that moments are laid out like their parameter.
                if isinstance(moment, Tensor) and moment.ndim == 4:
                    moments[key] = torch.empty_like(parameter).copy_(moment)

    def merge_scheduler_state(self, scheduler_state: dict[str, Any]) -> dict[str, Any]:
        """Return `scheduler_state` with its per-group values reduced to the merged groups.

        mmengine's schedulers store one value per group, followed by one for the base learning rate.
        """
        kept_indices = [
            *(indices[0] for indices in self._merged_indices),
            self._original_group_count,
        ]
        return scheduler_state | {
            key: [values[index] for index in kept_indices]
            for key in ("base_values", "_last_value")
            if len(values := scheduler_state.get(key, ())) == self._original_group_count + 1
        }

    def _merge_groups(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            groups[indices[0]]
            | {"params": [parameter for index in indices for parameter in groups[index]["params"]]}
            for indices in self._merged_indices
        ]

    def _clip_grad(self) -> None:
        groups = self.optimizer.param_groups
        parameters = [
            parameter
            for group in groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        if (
            parameters
            and (gradient_norm := self.clip_func(parameters, **self.clip_grad_kwargs)) is not None
        ):
            self.deferred_scalars[self.grad_name] = gradient_norm
