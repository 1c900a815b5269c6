"""Print a config with its inherited values resolved, for editing."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `enformer config` to `parser`."""
    add = parser.add_argument
    add("name", metavar="NAME", nargs="?", default=None, help="omit to list the shipped configs")
