"""Score a directory of prediction maps from any model."""

import argparse

from enformer_mm.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `enformer score` to `parser`."""
    add = parser.add_argument
    add("maps", metavar="MAPS", help="the maps, in a directory per test set")
    options.add_data_options(parser, positional=True)
    add("--out", metavar="DIR", help="where to save the scores and the report")
    add("--resize", action="store_true", help="resize maps that are not at their mask's size")
    options.add_operating_point_options(parser)
