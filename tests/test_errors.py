"""Conversion of exceptions to `UserError`."""

import json
from types import FunctionType

import pytest

from enformer_mm.errors import BUG_TYPES, UserError, format_truncated_list, wrap_errors


def raise_key_error():
    raise KeyError("width")


@pytest.mark.parametrize("chain", [True, False])
def test_wrap_errors_chains_cause_unless_disabled(chain):
    with (
        pytest.raises(UserError, match=r"^a\.json: JSONDecodeError$") as raised,
        wrap_errors(ValueError, lambda error: f"a.json: {type(error).__name__}", chain=chain),
    ):
        json.loads("{")
    assert isinstance(raised.value.__cause__, ValueError) == chain
    assert raised.value.__suppress_context__


@pytest.mark.parametrize(
    ("error", "types", "message"),
    [
        (UserError("original"), Exception, "converted"),
        (KeyError("original"), ValueError, "converted"),
        (ValueError("original"), ValueError, lambda _: None),
    ],
)
def test_wrap_errors_propagates_unmatched_exceptions(error, types, message):
    with pytest.raises(type(error), match="original"), wrap_errors(types, message):
        raise error


def test_wrap_errors_propagates_bug_in_package_code():
    with pytest.raises(TypeError), wrap_errors(Exception, "converted", bug_types=BUG_TYPES):
        format_truncated_list(None)


@pytest.mark.parametrize(
    "function",
    [
        lambda: json.JSONDecoder().decode(None),
        FunctionType(raise_key_error.__code__, {"__name__": "enformer_mm.parser"}),
    ],
    ids=["library", "explicit_raise_in_package"],
)
def test_wrap_errors_converts_bug_types_from_library_or_raise_statement(function):
    with pytest.raises(UserError), wrap_errors(Exception, "converted", bug_types=BUG_TYPES):
        function()
