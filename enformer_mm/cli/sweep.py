"""Train and test several configs over several seeds, then compare them. Run it again to resume."""

import argparse
import shlex
from typing import Any

from enformer_mm.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `enformer sweep` to `parser`."""
    add = parser.add_argument
    add("configs", metavar="CONFIG", nargs="*", default=None, help="default: the paper's 17 models")
    add("--out", metavar="DIR", required=True)
    add("--seeds", nargs="+", type=int, help="default: 0 1 2")
    add("--processes", type=int)
    add(
        "--train",
        metavar="'OPTIONS'",
        type=_parse_training_options,
        help="more options for train, as in --train='--epochs 5'",
    )
    options.add_device_option(parser)
    options.add_data_options(parser)


def _parse_training_options(text: str) -> dict[str, Any]:
    """Parse `text`, the value of `--train`, into a dict of keyword arguments for `train`."""
    parser = argparse.ArgumentParser("enformer sweep --train", argument_default=argparse.SUPPRESS)
    options.add_recipe_options(parser)
    options.add_data_options(parser)
    return vars(parser.parse_args(shlex.split(text)))
