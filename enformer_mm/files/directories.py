"""Listing directories of images, and pairing the files of two directories by name."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from enformer_mm.errors import ErrorCollector, UserError, format_truncated_list, wrap_errors
from enformer_mm.files.text import normalize_unicode

IMAGE_SUFFIXES = frozenset(
    {".bmp", ".dcm", ".dicom", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
)
UNSUPPORTED_SUFFIXES = frozenset({".avif", ".heic", ".jfif", ".jp2", ".pgm", ".ppm"})
MASK_SUFFIX_PATTERN = re.compile(
    r"[_ .-](masks?|gt|seg|segmentation|labels?|ann|annotation|groundtruth|ground[_ -]truth)$",
    re.IGNORECASE,
)
_ROLE_TOKEN_PATTERN = re.compile(
    r"(?<![^/])(images?|img|frame|masks?|ann|gt|label|seg|p(?=\d+$))[_ -]*(?![a-z])(?=[^/]*$)"
    r"|[_ -](image|img)$"
)
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]{2,5}$")
_DANGLING_LINK_MESSAGE = "a link to nothing. Restore what it points to, or remove it."


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the non-hidden subdirectories of `directory`, sorted by name.

    Raise a `UserError` for a dangling symlink whose name has no file suffix.
    """
    entries = _list_entries(directory)
    if dangling_links := [entry.path for entry in entries if _is_dangling_directory_link(entry)]:
        raise UserError(f"{format_truncated_list(dangling_links)}: {_DANGLING_LINK_MESSAGE}")
    return [directory / entry.name for entry in entries if entry.is_dir()]


def list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the visible files directly in `directory` with one of the lowercase `suffixes`."""
    suffix_tuple = tuple(suffixes)
    return [
        directory / entry.name
        for entry in _list_entries(directory)
        if entry.name.lower().endswith(suffix_tuple) and not entry.is_dir()
    ]


def find_subdirectory(directory: Path, names: Collection[str]) -> Path | None:
    """Return the subdirectory of `directory` whose lowercased name is in `names`, or None."""
    matches = [path for path in list_subdirectories(directory) if path.name.lower() in names]
    if len(matches) > 1:
        joined_names = " and ".join(path.name for path in matches)
        raise UserError(
            f"{directory} has both {joined_names}. Keep one, or use --images and --masks."
        )
    return matches[0] if matches else None


def walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield each visible file below `directory` in name order, following links but not cycles."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for entry in _list_entries(directory):
        path = directory / entry.name
        yield from walk_files(path, ancestors | {resolved}) if entry.is_dir() else [path]


def walk_directories(
    directory: Path, ancestors: frozenset[Path]
) -> Iterator[tuple[Path, list[str]]]:
    """Yield `(path, file_names)` for `directory` and each subdirectory, recursively.

    Directories whose resolved path is in `ancestors` are skipped.
    """
    if (resolved := directory.resolve()) not in ancestors:
        entries = _list_entries(directory)
        yield directory, [entry.name for entry in entries if not entry.is_dir()]
        for entry in entries:
            if entry.is_dir():
                yield from walk_directories(directory / entry.name, ancestors | {resolved})


def list_images(directory: Path, errors: ErrorCollector) -> dict[str, Path]:
    """Return a dict of the image paths below `directory`, keyed by suffix-less relative path."""
    images: dict[str, Path] = {}
    for path in walk_files(directory):
        suffix = path.suffix.lower()
        if suffix in IMAGE_SUFFIXES:
            if images.setdefault(name := get_relative_stem(directory, path), path) is not path:
                errors.add_message(f"{path}: has the same stem as {images[name]}. Keep one.")
        elif suffix in UNSUPPORTED_SUFFIXES:
            errors.add_message(f"{path}: this format is not read. Save it as PNG, JPEG or TIFF.")
        elif _is_dangling_directory_link(path):
            errors.add_message(f"{path}: {_DANGLING_LINK_MESSAGE}")
    return images


def get_relative_stem(directory: Path, path: Path) -> str:
    """Return `path` relative to `directory`, without its suffix, in POSIX and NFC form."""
    return normalize_unicode("/".join([*path.parts[len(directory.parts) : -1], path.stem]))


def pair_files_by_name(
    names: Collection[str], files: Mapping[str, Path]
) -> tuple[dict[str, Path], list[Path]]:
    """Match `files` to `names`; return a dict of paths keyed by name, and the unpaired paths.

    Exact names match first. The remaining names may differ by letter case or a token such as
    `_mask` or `img-`, and then by directory, provided that the pairing is unambiguous.
    """
    unpaired = dict(files)
    paired = {name: unpaired.pop(name) for name in names if name in unpaired}
    for key in (
        str.casefold,
        _strip_mask_suffix,
        _strip_role_tokens,
        lambda name: _strip_mask_suffix(name).rpartition("/")[2],
    ):
        candidates: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for name in names:
            if name not in paired:
                candidates[key(name)][0].append(name)
        for name in unpaired:
            candidates[key(name)][1].append(name)
        for matching_names, matching_files in candidates.values():
            if len(matching_names) == len(
                matching_files
            ) == 1 and not _are_in_different_directories(matching_names[0], matching_files[0]):
                paired[matching_names[0]] = unpaired.pop(matching_files[0])
    return paired, list(unpaired.values())


def _are_in_different_directories(first: str, second: str) -> bool:
    """Return whether `first` and `second` both have a directory and differ once normalized.

    This prevents pairing files from the directories of two patients.
    """
    return (
        "/" in first and "/" in second and _strip_role_tokens(first) != _strip_role_tokens(second)
    )


def _strip_mask_suffix(name: str) -> str:
    """Return `name` case-folded, without a suffix such as `_mask`."""
    return MASK_SUFFIX_PATTERN.sub("", name).rstrip("_ -").casefold()


def _strip_role_tokens(name: str) -> str:
    """Return `name` case-folded, without tokens such as `img` or `gt` in its last segment."""
    return _ROLE_TOKEN_PATTERN.sub("", _strip_mask_suffix(name))


def _is_visible_name(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Return the visible entries of `directory`, sorted by name."""
    with (
        wrap_errors(OSError, lambda error: f"{directory}: cannot be listed ({error.strerror})."),
        os.scandir(directory) as entries,
    ):
        visible_entries = (entry for entry in entries if _is_visible_name(entry.name))
        return sorted(visible_entries, key=lambda entry: entry.name)


def _is_dangling_directory_link(entry: os.DirEntry[str] | Path) -> bool:
    return entry.is_symlink() and not _FILE_SUFFIX.search(entry.name) and not Path(entry).exists()
