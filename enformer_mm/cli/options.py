"""Options that several subcommands share. Their values are checked by the jobs."""

import argparse

MODEL_HELP = "polyp-v1, a run directory, or an exported file"


def parse_integers(text: str) -> tuple[int, ...]:
    """Parse the comma-separated or slash-separated integers in `text` into a tuple."""
    return tuple(int(value) for value in text.replace("/", ",").split(","))


def add_data_options(parser: argparse.ArgumentParser, *, positional: bool = False) -> None:
    """Add the dataset options to `parser`. DATA is positional if `positional`, else `--data`."""
    add = parser.add_argument_group("data").add_argument
    if positional:
        parser.add_argument("data", metavar="DATA", help="a data directory, or a manifest")
    else:
        add("--data", metavar="DATA", help="a data directory, or a manifest")
    add("--images", metavar="NAME", help="the directory of images in a set, if not images/")
    add("--masks", metavar="NAME", help="the directory of masks in a set, if not masks/")
    add("--negatives", metavar="DIR", help="a directory of frames with no polyp")
    add(
        "--group-by",
        metavar="REGEX",
        help="matches the patient or video in a name (default: its subdirectory)",
    )
    add(
        "--allow-group-overlap",
        action="store_true",
        default=None,
        help="accept a patient, exam or video in more than one split, which inflates scores",
    )
    add(
        "--classes",
        metavar="NAME=LABEL,…",
        help="name, merge or ignore labels, as in polyp=red+green,ignore=255",
    )
    add("--polyp-values", metavar="V,V", type=parse_integers, help="short for --classes polyp=V+V")


def add_device_option(parser: argparse.ArgumentParser) -> None:
    """Add the `--device` option to `parser`."""
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def add_operating_point_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that override the fields of `OperatingPoint` to `parser`."""
    add = parser.add_argument
    add("--threshold", type=float, help="the minimum probability of a polyp pixel")
    add("--min-area", type=float, help="a polyp's minimum area, as a fraction of the frame")
    add("--min-confidence", type=float, help="a polyp's minimum peak probability")


def add_config_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that override config values to `parser`."""
    add = parser.add_argument
    add("--size", type=int, help="the network's input size, a multiple of 32")
    add(
        "--cfg-options",
        nargs="+",
        action="extend",
        metavar="KEY=VALUE",
        help="override config values",
    )


def add_process_options(parser: argparse.ArgumentParser) -> None:
    """Add the device and distributed launch options to `parser`."""
    add = parser.add_argument
    add_device_option(parser)
    add("--processes", type=int, help="the number of processes on this node")
    add("--launcher", choices=("none", "pytorch", "slurm"), help="slurm, under srun")
    add("--local-rank", "--local_rank", help=argparse.SUPPRESS)


def add_recipe_options(parser: argparse.ArgumentParser) -> None:
    """Add the hyperparameter, initialization and config options of `train` to `parser`."""
    add = parser.add_argument
    add("--epochs", type=int)
    add("--steps", type=int, help="end each epoch after this many steps, for a trial")
    add("--seed", type=int, help="the seed for weights, sample order and augmentation")
    add("--split-seed", type=int, help="the seed for the data split only")
    add("--accumulate", type=int, metavar="N", help="accumulate gradients over N micro-batches")
    add("--pretrained", nargs="+", metavar="FILE", help="local weights, a file for each encoder")
    add("--no-pretrained", action="store_true", help="start the encoders from random weights")
    add("--freeze-encoders", action="store_true", help="train only the layers after the encoders")
    add("--end-to-end", action="store_true", help="train GastroFuse-Net in one stage, not three")
    add("--drop-test-copies", action="store_true", help="train without copies of test images")
    add("--amp", action="store_true", help="mixed precision also on a CPU that has bfloat16")
    add_config_options(parser)
