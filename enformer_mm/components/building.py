"""Distinguishing config errors from bugs while components are built from a config."""

import inspect
import re
import reprlib
import sys
import traceback
from annotationlib import Format, get_annotations
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Integral, Real
from os import PathLike
from types import FrameType, NoneType, UnionType
from typing import Any, get_args, get_origin

from torch import nn

from enformer_mm.errors import wrap_errors

_UPSTREAM_PACKAGES = {
    *("torch", "torchvision", "timm", "segmentation_models_pytorch"),
    *("mmengine", "mmcv", "mmseg", "mmpretrain", "mmdet"),
}
_SIGNATURE_MISMATCH = re.compile(r"__init__\(\) (got|missing) ")
_ACCEPTED_TYPES: dict[Any, Any] = {
    NoneType: NoneType,
    bool: Integral,
    int: Integral,
    float: Real,
    str: str | PathLike,
    dict: Mapping,
    Mapping: Mapping,
}
"""The values that satisfy each annotation. Other annotations are not checked."""


def wrap_config_errors() -> AbstractContextManager[None]:
    """Return a context manager that converts errors caused by the config to `UserError`.

    The converted errors are an unknown `type`, a missing, unknown or mistyped argument, and a value
    that a constructor rejects. Any other exception in a built-in or user-defined component
    propagates with its traceback.
    """
    error_types = (AssertionError, AttributeError, KeyError, TypeError, ValueError)
    return wrap_errors(error_types, _format_config_error, bug_types=ValueError)


def _format_config_error(error: Exception) -> str | None:
    """Return the message for `error` if the config caused it, or None if it indicates a bug."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    origin_frame = next(frame for frame in reversed(frames) if not _is_library_frame(frame))
    reason = str(error) or f"{type(error).__name__} in {origin_frame.f_code.co_qualname}"
    if isinstance(error, KeyError) and error.args:
        key = error.args[0]  # Registries raise KeyError with a sentence in place of a key.
        reason = key if " " in str(key) else f"the key {key!r} is missing or unknown"
    if type_message := next(_iter_mistyped_arguments(frames), None):
        return f"The config does not build: {type_message} ({reason})"
    if _is_invalid_argument_error(error, origin_frame):
        return f"The config does not build: {reason}"
    return None


def _get_package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _is_library_frame(frame: FrameType) -> bool:
    """Return whether `frame` is in the standard library or in `nn.Module.__getattr__`."""
    is_attribute_lookup = frame.f_code is nn.Module.__getattr__.__code__
    return is_attribute_lookup or _get_package(frame) in sys.stdlib_module_names


def _is_invalid_argument_error(error: Exception, origin: FrameType) -> bool:
    """Return whether `error`, raised in `origin`, reports an invalid argument."""
    if isinstance(error, AssertionError | ValueError) or _get_package(origin) in _UPSTREAM_PACKAGES:
        return True
    # `super().__init__(**options)` raises the base class's signature error in the subclass.
    forwards_options = bool(origin.f_code.co_flags & inspect.CO_VARKEYWORDS)
    return forwards_options and bool(_SIGNATURE_MISMATCH.search(str(error)))


def _iter_mistyped_arguments(frames: Sequence[FrameType]) -> Iterator[str]:
    """Yield a message per constructor argument in `frames` that violates its type annotation."""
    for frame in frames:
        if frame.f_code.co_name != "__init__" or _get_package(frame) != "enformer_mm":
            continue
        component_type = type(frame.f_locals.get("self"))
        for base in component_type.__mro__:
            constructor = vars(base).get("__init__")
            if getattr(constructor, "__code__", None) is not frame.f_code:
                continue
            for name, annotation in get_annotations(constructor, format=Format.FORWARDREF).items():
                if name in frame.f_locals and not _matches_type(frame.f_locals[name], annotation):
                    expected = get_annotations(constructor, format=Format.STRING)[name]
                    value = reprlib.repr(frame.f_locals[name])
                    yield f"{component_type.__name__} got {name}={value}, but expects {expected}"


def _matches_type(value: Any, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is UnionType:
        return any(_matches_type(value, argument) for argument in arguments)
    if origin is Sequence:
        is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
        return is_sequence and all(_matches_type(item, arguments[0]) for item in value)
    return isinstance(value, _ACCEPTED_TYPES.get(origin, object))
