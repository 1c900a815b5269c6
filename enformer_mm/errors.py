"""`UserError`, the only exception that commands print without a traceback, and its helpers."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from opcode import opmap

type ExceptionTypes = type[Exception] | tuple[type[Exception], ...]

BUG_TYPES = (ArithmeticError, AttributeError, LookupError, NameError, TypeError)
"""The exception types that a programming error typically causes."""

_MAX_LISTED_ITEMS = 3
_VARIABLE_TEXT = re.compile(r"\([^)]*\)|\S*[/\\]\S*|\d+")
"""What may differ between two messages with one cause: a library's message, paths and numbers."""


class UserError(Exception):
    """An error that the user can correct. The message names the file, the cause and the fix."""


@contextmanager
def wrap_errors[Error: Exception](
    types: type[Error] | tuple[type[Error], ...],
    message: str | Callable[[Error], str | None],
    *,
    bug_types: ExceptionTypes = (),
    chain: bool = True,
) -> Iterator[None]:
    """Convert `types` raised in the block to `UserError`. A `UserError` propagates unchanged.

    Args:
        types: The exception types to convert.
        message: The `UserError` message, or a function that formats it from the exception. If the
            function returns None, the exception propagates.
        bug_types: Exception types that propagate if they originate in this package without a
            `raise` or `assert` statement, such as `AttributeError` from a misspelt attribute. They
            are still converted if a library's Python code raised them. Usually `BUG_TYPES`; omit
            the types by which the block detects malformed input, such as `KeyError` from indexing
            parsed JSON.
        chain: Whether the exception becomes the `__cause__`. Pass False if its text may quote
            confidential file contents.
    """
    try:
        yield
    except UserError:
        raise
    except types as error:
        if isinstance(error, bug_types) and _is_raised_implicitly_by_package(error):
            raise
        text = message if isinstance(message, str) else message(error)
        if text is None:
            raise
        raise UserError(text) from (error if chain else None)


def _is_raised_implicitly_by_package(error: Exception) -> bool:
    """Return whether `error` originates in this package, and not from a `raise` or `assert`."""
    traceback = error.__traceback__
    assert traceback is not None
    while traceback.tb_next:
        traceback = traceback.tb_next
    frame = traceback.tb_frame
    is_in_package = frame.f_globals.get("__name__", "").partition(".")[0] == __package__
    return is_in_package and frame.f_code.co_code[traceback.tb_lasti] != opmap["RAISE_VARARGS"]


class ErrorCollector:
    """A list of error messages, which are reported together in one `UserError`."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add_message(self, message: str) -> None:
        """Append `message` to `self.messages`, which `raise_if_any` reports."""
        self.messages.append(message)

    def add_messages(self, messages: Iterable[str]) -> None:
        """Append `messages` to `self.messages`, which `raise_if_any` reports."""
        self.messages.extend(messages)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record a `UserError` raised in the block, and continue after the block."""
        try:
            yield
        except UserError as error:
            self.add_message(str(error))

    def raise_if_any(self) -> None:
        """Raise one `UserError` that lists the distinct messages, if any were recorded."""
        count = len(set(self.messages))
        if count == 1:
            raise UserError(self.messages[0])
        if count:
            raise UserError("\n  ".join([f"{count} problems:", *self._group_messages_by_cause()]))

    def _group_messages_by_cause(self) -> Iterator[str]:
        """Yield the "file: cause" messages grouped by cause, with large groups summarized."""
        messages_by_cause = defaultdict(list)
        for message in dict.fromkeys(self.messages):
            messages_by_cause[_VARIABLE_TEXT.sub("", message.split(": ", 1)[-1])].append(message)
        for first_message, *other_messages in messages_by_cause.values():
            yield first_message
            if len(other_messages) < _MAX_LISTED_ITEMS:
                yield from other_messages
            else:
                files = [message.split(": ", 1)[0] for message in other_messages]
                yield f"  The same goes for {len(files)} more: {format_truncated_list(files)}"


def format_truncated_list(names: Sequence[object], max_count: int = _MAX_LISTED_ITEMS) -> str:
    """Join the first `max_count` of `names` with commas, and mark any omission with an ellipsis."""
    return ", ".join(map(str, names[:max_count])) + (", …" if len(names) > max_count else "")
