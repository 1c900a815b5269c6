"""Generate small synthetic datasets, then train and test a segmentor and a classifier offline."""

import argparse

from enformer_mm.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `enformer demo` to `parser`."""
    add = parser.add_argument
    add("--out", metavar="DIR", help="default: demo, or demo-2 if that exists")
    options.add_device_option(parser)
