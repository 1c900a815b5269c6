"""Validation of numeric options from the command line, a config or Python."""

from numbers import Integral, Real
from typing import Any

from enformer_mm.errors import UserError

_MAX_INTEGER = 2**32 - 1
"""The largest seed that NumPy accepts, which also exceeds any realistic count."""


def require_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int; raise `UserError` unless it is in [`minimum`, `_MAX_INTEGER`]."""
    if isinstance(value, bool) or not (
        isinstance(value, Integral) and minimum <= int(value) <= _MAX_INTEGER
    ):
        raise UserError(
            f"{name}={value!r} must be a whole number from {minimum} to {_MAX_INTEGER}."
        )
    return int(value)


def require_fraction(name: str, value: Any) -> float:
    """Return `value` as a float, or raise a `UserError` if it is not a number from 0 to 1."""
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise UserError(f"{name}={value!r} must be between 0 and 1.")
    return float(value)


def drop_none_values(**options: Any) -> dict[str, Any]:
    """Return the `options` whose values are not None."""
    return {name: value for name, value in options.items() if value is not None}
