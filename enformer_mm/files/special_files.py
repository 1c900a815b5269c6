"""Checks that an input path can be read at all, before a decoder or parser opens it."""

from pathlib import Path

from enformer_mm.errors import UserError

_LFS_POINTER_PREFIX = b"version https://git-lfs.github.com/spec/"
_MAX_LFS_POINTER_BYTES = 1024


def require_regular_file(path: Path) -> None:
    """Raise a `UserError` if `path` is a special file, on which a read can block indefinitely.

    No error is raised if `path` is missing or is a directory; the caller reports those cases.
    """
    if not path.is_file() and not path.is_dir() and path.exists():
        raise UserError(
            f"{path}: a named pipe, socket or device, not a regular file. Replace or remove it."
        )


def require_file_contents(path: Path) -> None:
    """Raise a `UserError` if `path` is a special file or a Git LFS pointer.

    Raises:
        OSError: If `path` is missing or unreadable.
    """
    require_regular_file(path)
    is_small = path.stat().st_size < _MAX_LFS_POINTER_BYTES
    if is_small:
        reject_lfs_pointer(path, path.read_bytes())


def reject_lfs_pointer(path: Path, contents: bytes) -> None:
    """Raise a `UserError` if `contents`, which were read from `path`, are a Git LFS pointer."""
    if len(contents) < _MAX_LFS_POINTER_BYTES and contents.startswith(_LFS_POINTER_PREFIX):
        raise UserError(
            f"{path}: a Git LFS pointer, not the file's contents. In its repository, run: "
            "git lfs install && git lfs pull"
        )
