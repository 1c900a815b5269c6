"""A limit, derived from a checkpoint's weights, on the memory that its config may allocate."""

import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from enformer_mm.checkpoints.weights import StateDict
from enformer_mm.errors import UserError

_FACTORIES = {
    *(torch.empty, torch.zeros, torch.ones, torch.full, torch.eye),
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.arange, torch.linspace),
}
_EXTRA_ELEMENTS, _EXTRA_TENSORS = 2**28, 2**13
"""Headroom for tensors that a constructor discards, such as the classifier of a timm encoder."""


class AllocationLimit(TorchFunctionMode):
    """A context manager that raises `UserError` if allocations far exceed the size of `weights`."""

    def __init__(self, weights: StateDict, source: object) -> None:
        super().__init__()
        self.remaining_elements: float = _EXTRA_ELEMENTS + 4 * sum(
            weight.numel() for weight in weights.values()
        )
        self.remaining_tensors, self.source = _EXTRA_TENSORS + 4 * len(weights), source

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            self.remaining_elements -= _count_elements(func, args, kwargs)
            self.remaining_tensors -= 1
            if min(self.remaining_elements, self.remaining_tensors) < 0:
                raise UserError(
                    f"{self.source}: its config describes a far larger network than its weights."
                )
        return func(*args, **kwargs)


def _count_elements(func: Any, args: Any, kwargs: dict[str, Any]) -> float:
    """Return the element count that the tensor factory `func` allocates for `args` and `kwargs`."""
    if func in (torch.eye, torch.randperm):
        return args[0] * args[-1] if func is torch.eye else args[0]
    if func is torch.linspace:
        return kwargs["steps"] if "steps" in kwargs else args[2]
    if func is torch.arange:
        return max(abs(float(bound)) for bound in (*args, kwargs.get("end", 0)))
    shape = kwargs.get("size", args[-1] if func is torch.randint else args[0] if args else ())
    return math.prod(map(int, shape if isinstance(shape, tuple | list) else args))
