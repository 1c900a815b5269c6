"""Visualize each branch's feature maps, and Grad-CAM, for images."""

import argparse

from enformer_mm.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `enformer explain` to `parser`."""
    add = parser.add_argument
    add("model", metavar="MODEL", help=options.MODEL_HELP)
    add("inputs", metavar="INPUT", nargs="+", help="an image, or a directory of them")
    add("--out", metavar="DIR", required=True)
    options.add_device_option(parser)
