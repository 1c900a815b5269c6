"""A reader of torch files that executes no code from them.

Only tensors and built-in containers are reconstructed. Any other object, such as the optimizer in a
published checkpoint, becomes a `Placeholder`, and its module is never imported. This module is
itself the `pickle_module` of `torch.load`.

`weights_only=True` cannot replace it, even with placeholders as `safe_globals`: it rejects non-zip
files from before torch 1.6, pickle protocol 4, and non-empty subclasses of dict and list, such as
an optimizer's `defaultdict` of state.
"""

import pickle
import sys
import tarfile
import zipfile
from pathlib import Path
from typing import IO, Any

import torch

from enformer_mm.errors import UserError, wrap_errors

_ALLOWED_GLOBALS = {
    ("collections", "OrderedDict"),
    ("torch", "Size"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch._utils", "_rebuild_tensor_v2"),
}


class Placeholder:
    """A stub for a disallowed object that accepts and discards every pickle operation."""

    def _ignore_call(self, *args: Any, **kwargs: Any) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore_call


class Unpickler(pickle.Unpickler):
    """An unpickler that imports only `_ALLOWED_GLOBALS`."""

    def find_class(self, module: str, name: str) -> Any:
        """Return the global `name` of `module` if it is allowlisted, or else `Placeholder`."""
        return (
            super().find_class(module, name) if (module, name) in _ALLOWED_GLOBALS else Placeholder
        )


def load(file: IO[bytes], **options: Any) -> Any:
    """Return one object unpickled from `file`. `torch.load` calls this for a non-zip header."""
    return Unpickler(file, **options).load()


def read_torch_file(path: Path) -> Any:
    """Return the contents of the `.pth` or `.safetensors` file `path`, with tensors on the CPU."""
    if not path.is_file():
        raise UserError(f"{path}: no such file.")

    def format_message(error: Exception) -> str:
        cause = str(error).partition("\n")[0] or type(error).__name__
        return f"{path}: not a readable checkpoint ({cause})."

    # A corrupt pickle can raise almost any exception, even from this module's frames.
    with wrap_errors(Exception, format_message, bug_types=NameError):
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        _validate_container(path)
        # torch accepts a `pickle_module` only with `weights_only=False`.
        return torch.load(path, "cpu", pickle_module=sys.modules[__name__], weights_only=False)


def _validate_container(path: Path) -> None:
    """Raise `ValueError` if `path` is a tar or TorchScript archive, or fails its zip CRC check.

    Tar and TorchScript archives would bypass `Unpickler`, and torch does not verify zip CRCs.
    """
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            if tarfile.is_tarfile(path):
                raise ValueError("it is a tar archive")
            return
    with zipfile.ZipFile(path) as archive:
        if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
            raise ValueError("it is a TorchScript archive")
        # torch has an option to omit checksums, which leaves them all zero.
        if any(entry.CRC for entry in archive.infolist()) and (corrupt_member := archive.testzip()):
            raise ValueError(f"it is damaged: the checksum of {corrupt_member} is wrong")
