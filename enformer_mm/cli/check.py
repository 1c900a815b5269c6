"""Audit DATA: report its contents, errors and duplicates."""

import argparse

from enformer_mm.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `enformer check` to `parser`."""
    add = parser.add_argument
    options.add_data_options(parser, positional=True)
    add("--out", metavar="DIR", help="save the manifest, a contact sheet and the duplicates here")
