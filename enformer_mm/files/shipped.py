"""Lookup of the configs and models that ship with the package."""

from os import PathLike
from pathlib import Path

from enformer_mm.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# Inside the package in a wheel, and beside it in a checkout.
CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)


def list_shipped_configs() -> dict[str, Path]:
    """Return the paths of the shipped configs, including the baselines, keyed by name."""
    paths = [
        *sorted(CONFIG_DIRECTORY.glob("*.py")),
        *sorted(CONFIG_DIRECTORY.glob("baselines/*.py")),
    ]
    return {path.stem: path for path in paths}


def list_shipped_models() -> dict[str, Path]:
    """Return the paths of the shipped weights, keyed by model name."""
    return {path.stem: path for path in sorted(_PACKAGE_DIRECTORY.glob("weights/*.safetensors"))}


def find_config(name: str | PathLike[str]) -> Path:
    """Return the config file at the path `name`, or else the shipped config of that name."""
    if (path := Path(name).expanduser()).is_file():
        return path
    shipped_configs = list_shipped_configs()
    if shipped_path := shipped_configs.get(
        str(name).removeprefix("baselines/").removesuffix(".py")
    ):
        return shipped_path
    raise UserError(
        f"{name}: no such config file. The shipped configs are: {', '.join(shipped_configs)}."
    )
