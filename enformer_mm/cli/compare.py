"""Compare results of `test` or `score`, with paired tests against the first."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `enformer compare` to `parser`."""
    add = parser.add_argument
    add(
        "results",
        metavar="[NAME=]RESULT",
        nargs="+",
        help="a result directory; several with one NAME are seeds of one model",
    )
    add("--out", metavar="DIR", help="where to save Markdown, CSV and LaTeX tables")
    add(
        "--metrics",
        metavar="KEY",
        nargs="+",
        help="the metrics to test (default: mDice, false_alarm_rate and class_Dice; or accuracy)",
    )
    add("--published", metavar="MODEL", nargs="*", help="add the EnFormer paper's rows, or these")
