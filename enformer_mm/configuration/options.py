"""Parsing of the keyword arguments that several jobs share."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from enformer_mm.errors import UserError, wrap_errors
from enformer_mm.validation import drop_none_values, require_integer

type PathName = str | PathLike[str]
type ConfigOptions = Mapping[str, Any] | Sequence[str]


def parse_dataset_options(data: PathName | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `data` and `options` as a dict of dataset config values, with absolute paths."""
    from enformer_mm.data.source import OPTION_NAMES

    if unknown_names := sorted(options.keys() - (set(OPTION_NAMES) - {"data_root"})):
        raise UserError(f"There is no option named {unknown_names[0]}.")
    dataset_options = drop_none_values(data_root=data, **options)
    for name in dataset_options.keys() & {"data_root", "negatives"}:
        dataset_options[name] = str(Path(dataset_options[name]).expanduser().absolute())
    require_integer("split_seed", dataset_options.get("split_seed", 0), 0)
    return dataset_options


def parse_config_options(options: ConfigOptions | None) -> dict[str, Any]:
    """Return `options`, a mapping or KEY=VALUE strings, as a dict keyed by dotted config key."""
    if not options:
        return {}
    if isinstance(options, Mapping):
        return dict(options)
    return dict(map(_parse_config_option, [options] if isinstance(options, str) else options))


def _parse_config_option(option: str) -> tuple[str, Any]:
    """Return the key and the parsed value of `option`, a KEY=VALUE string."""
    from mmengine.config import DictAction

    key, separator, value = option.partition("=")
    with wrap_errors(
        (AssertionError, ValueError),
        lambda error: f"--cfg-options {option}: not a KEY=VALUE ({error}).",
    ):
        if not separator:
            raise ValueError("it has no =")
        return key, DictAction._parse_iterable(value)


def wrap_in_list(names: PathName | Sequence[PathName]) -> Sequence[PathName]:
    """Return `names` wrapped in a list if it is a single path, and unchanged otherwise."""
    return [names] if isinstance(names, str | PathLike) else names


def expand_paths(names: PathName | Sequence[PathName]) -> list[Path]:
    """Return `names`, a single path or a sequence, as a list of `Path`, with `~` expanded."""
    return [Path(name).expanduser() for name in wrap_in_list(names)]
