"""Train a model, fine-tune one, or resume a run."""

import argparse

from enformer_mm.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `enformer train` to `parser`."""
    add = parser.add_argument
    add("config", metavar="CONFIG", nargs="?", default=None, help="a file, or a shipped name")
    add("--from", dest="start_from", metavar="MODEL", help="fine-tune it on a short schedule")
    add("--work-dir", metavar="DIR", help="the run directory (default: work_dirs/NAME)")
    add("--resume", action="store_true", help="resume that run with its saved settings")
    options.add_recipe_options(parser)
    options.add_process_options(parser)
    options.add_data_options(parser)
