"""Segment polyps in, or classify, images, directories and videos."""

import argparse

from enformer_mm.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `enformer predict` to `parser`."""
    add = parser.add_argument
    add("model", metavar="MODEL", help=options.MODEL_HELP)
    add("inputs", metavar="INPUT", nargs="+", help="an image, a video, or a directory of them")
    add("--out", metavar="DIR", required=True)
    add("--also", metavar="MODEL", action="append", help="ensemble with it; may be repeated")
    add("--tta", action="store_true", help="average over the four flips")
    add(
        "--crop",
        action=argparse.BooleanOptionalAction,
        help="to the field of view (default: a segmentor's videos only)",
    )
    add("--smooth", metavar="SECONDS", type=float, help="in videos; 0 for none (default: 0.3)")
    add(
        "--overlay",
        action=argparse.BooleanOptionalAction,
        help="write a copy of each video with its findings overlaid (default: yes)",
    )
    add(
        "--redact",
        action=argparse.BooleanOptionalAction,
        help="blank everything outside the field of view in written images and videos; text "
        "inside it stays (default: yes)",
    )
    add("--format", choices=("coco", "labelme", "yolo"), help="write outlines to correct in a tool")
    add("--every", metavar="SECONDS", type=float, help="with --format, between frames (default: 1)")
    add("--batch-size", type=int)
    add("--amp", action="store_true", help="mixed precision, where the device has it")
    add("--compile", action="store_true", help="torch.compile, for long jobs on a GPU")
    options.add_operating_point_options(parser)
    options.add_device_option(parser)
