"""Cross-validate a config or a fine-tuning, and pool the scores. Run it again to resume."""

import argparse

from enformer_mm.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `enformer crossval` to `parser`."""
    add = parser.add_argument
    add("config", metavar="CONFIG", nargs="?", default=None, help="a file, or a shipped name")
    add("--from", dest="start_from", metavar="MODEL", help="fine-tune it in each fold")
    add("--out", metavar="DIR", required=True)
    add("--folds", metavar="N|set", help="the number of folds (default: 5), or one per set")
    add("--device", help="comma-separated devices (default: every GPU, or the CPU)")
    options.add_recipe_options(parser)
    options.add_data_options(parser)
