"""Stubs for mmcv's compiled extension, which `import mmseg.models` needs and mmcv-lite lacks.

Few models call the extension. With the stubs the import succeeds, and calling an operator raises an
error that names the missing package.
"""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from mmcv.utils import ext_loader

_VERSION_QUERIES = ("get_compiler_version", "get_compiling_cuda_version")


def _make_operator_stub(operator: str) -> Callable[..., str]:
    def call_operator(*args: Any, **kwargs: Any) -> str:
        if operator in _VERSION_QUERIES:
            return "n/a"
        raise NotImplementedError(
            f"mmcv's compiled operator {operator} is not in mmcv-lite. Install the full "
            "mmcv to use it."
        )

    return call_operator


def _load_ext(name: str, funcs: Sequence[str]) -> SimpleNamespace:
    return SimpleNamespace(**{operator: _make_operator_stub(operator) for operator in funcs})


if find_spec("mmcv._ext") is None:
    ext_loader.load_ext = _load_ext
