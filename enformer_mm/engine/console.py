"""Filtering of boilerplate from the console log. The log file is unfiltered."""

import logging
import sys

_SUPPRESSED_MESSAGES = (
    "Config:",
    "Distributed training is not used",
    "Hooks will be executed",
    "Name of parameter - Initialization",
    "System environment:",
    "Exp name:",
    "Image shapes are different in the batch",
    "paramwise_options",
    "is skipped since its requires_grad=False",
    "will be deprecated",
    'is the alias of "LocalBackend"',
)


def filter_console_output(logger: logging.Logger) -> None:
    """Add a filter for mmengine's boilerplate messages to the non-file handlers of `logger`."""
    # A notebook shows a progress bar instead.
    suppressed_fragments = (
        (*_SUPPRESSED_MESSAGES, "Epoch(train)")
        if "ipykernel" in sys.modules
        else _SUPPRESSED_MESSAGES
    )
    for handler in logger.handlers:
        if not isinstance(handler, logging.FileHandler):
            handler.addFilter(
                lambda record: (
                    not any(fragment in record.getMessage() for fragment in suppressed_fragments)
                )
            )
