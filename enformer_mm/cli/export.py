"""Write a model as one file: .safetensors to share it, or .onnx to deploy it."""

import argparse

from enformer_mm.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `enformer export` to `parser`."""
    add = parser.add_argument
    add("model", metavar="MODEL", help=options.MODEL_HELP)
    add("out", metavar="OUT.safetensors|OUT.onnx")
    add("--average-with", metavar="MODEL", nargs="+", help="write the mean of their weights")
    add("--int8", action="store_true", help="quantize to 8 bits; ONNX calibrates on --data")
    add("--device", choices=["cpu"], help="export always runs on the CPU")
    options.add_data_options(parser)
