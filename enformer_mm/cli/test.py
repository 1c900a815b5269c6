"""Score a model on every test set of DATA."""

import argparse

from enformer_mm.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `enformer test` to `parser`."""
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"{options.MODEL_HELP}; or a config, before CHECKPOINT")
    add("checkpoint", metavar="CHECKPOINT", nargs="?", default=None)
    add("--out", "--work-dir", metavar="DIR", help="default: test/ in a run, or else NAME_test")
    add("--tta", action="store_true", help="average over the four flips")
    options.add_operating_point_options(parser)
    options.add_config_options(parser)
    options.add_process_options(parser)
    options.add_data_options(parser)
