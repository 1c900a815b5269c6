"""Skipping random weight initialization for a model whose weights are about to be loaded."""

from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_INITIALIZERS = {
    nn.init.kaiming_uniform_,
    nn.init.normal_,
    Tensor.uniform_,
    Tensor.normal_,
    Tensor.erfinv_,
}


class SkipWeightInit(TorchFunctionMode):
    """A context manager in which random initializers leave parameters unchanged."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if func in _INITIALIZERS and isinstance(tensor, nn.Parameter):
            return tensor
        return func(*args, **kwargs)
