"""Convert an mmseg, mmpretrain or published checkpoint to a run directory."""

import argparse

from enformer_mm.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `enformer convert` to `parser`."""
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT")
    add(
        "--config",
        help="the config that it was trained with; none for a published EnFormer, FCBFormer, "
        "PraNet or Polyp-PVT",
    )
    add("--out", metavar="DIR", required=True, help="the run directory to write")
    add("--size", type=int, metavar="N", help="replace its pipelines with a resize to N×N")
    parser.epilog = "Pass its training data as --data, so that `test` never scores those images."
    options.add_data_options(parser)
