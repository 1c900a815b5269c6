"""The `enformer` command: it parses arguments, calls the job of that name, and prints its result.

Each subcommand's module only declares its arguments, whose names are the job's keywords.
"""

import argparse
import inspect
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from enformer_mm.errors import UserError
from enformer_mm.process import configure_cli_process
from enformer_mm.validation import drop_none_values
from enformer_mm.version import __version__

COMMANDS = (
    *("demo", "check", "train", "test", "predict", "score", "compare"),
    *("explain", "export", "crossval", "sweep", "config", "convert"),
)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command in `argv`, and exit without a traceback on an expected error."""
    parser = argparse.ArgumentParser(
        prog="enformer", description="Polyp segmentation and endoscopy classification."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name in COMMANDS:
        module = import_module(f"enformer_mm.cli.{name}")
        module.add_arguments(
            commands.add_parser(
                name,
                help=module.__doc__,
                description=module.__doc__,
                argument_default=argparse.SUPPRESS,
            )
        )
    options = drop_none_values(**vars(parser.parse_args(argv)))
    options.pop("local_rank", None)  # torch's older launcher passes it; LOCAL_RANK is used.
    configure_cli_process()
    try:
        result = _run_job(options.pop("command"), options)
        if os.environ.get("RANK", "0") == os.environ.get("NODE_RANK", "0") == "0":
            print(result)
    except UserError as error:
        sys.exit(f"Error: {error}")
    except BrokenPipeError:
        sys.exit(1)
    except OSError as error:
        sys.exit(f"Error: {error}. Files that were already saved are intact.")
    except ImportError as error:
        if (
            "libGL" not in str(error)
            and "libgthread" not in str(error)
            and "libxcb" not in str(error)
        ):
            raise
        sys.exit(
            f"Error: OpenCV lacks a library ({error}). On Debian: apt-get install "
            "libgl1 libglib2.0-0"
        )
    except KeyboardInterrupt:
        print(
            "\nInterrupted. Saved files are intact. To continue, run it again; "
            "`train` with --resume.",
            file=sys.stderr,
        )
        sys.exit(130)


def _run_job(name: str, options: dict[str, Any]) -> object:
    """Call the job `name` with `options` as keyword arguments, and return its result.

    The values of a variadic first parameter are passed positionally.
    """
    job = getattr(import_module(f"enformer_mm.jobs.{name}"), name)
    first_parameter = next(iter(inspect.signature(job).parameters.values()))
    positional_arguments = (
        options.pop(first_parameter.name)
        if first_parameter.kind is first_parameter.VAR_POSITIONAL
        else ()
    )
    return job(*positional_arguments, **options)
