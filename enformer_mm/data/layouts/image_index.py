"""Resolution of image references, which tools and tables often write as another machine's paths."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from enformer_mm.data.naming import parse_split_name
from enformer_mm.errors import UserError
from enformer_mm.files.directories import IMAGE_SUFFIXES
from enformer_mm.files.text import normalize_unicode

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
"""Label Studio prepends this to the name of an uploaded file."""

type _KeyFunction = Callable[[Path, int], Iterable[Hashable]]


class _CandidateImages:
    """A list of images that share a stem, with lazily built indexes for O(depth) lookup."""

    __slots__ = ("_indices", "images")

    def __init__(self) -> None:
        self.images: list[Path] = []
        self._indices: dict[tuple[_KeyFunction, int], dict[Hashable, _CandidateImages]] = {}

    def select_by_key(
        self, get_keys: _KeyFunction, depth: int, key: Hashable
    ) -> _CandidateImages | None:
        """Return the candidates whose `get_keys(image, depth)` contains `key`, or None."""
        if (get_keys, depth) not in self._indices:
            index = self._indices[get_keys, depth] = defaultdict(_CandidateImages)
            for image in self.images:
                for image_key in set(get_keys(image, depth)):
                    index[image_key].images.append(image)
        return self._indices[get_keys, depth].get(key)

    def filter_by_keys(self, get_keys: _KeyFunction, keys: Iterable[Hashable]) -> _CandidateImages:
        """Return the candidates that match the longest prefix of `keys`, one key per depth."""
        candidates = self
        for depth, key in enumerate(keys):
            if len(candidates.images) < 2 or not (
                subset := candidates.select_by_key(get_keys, depth, key)
            ):
                break
            candidates = subset
        return candidates


class ImageIndex:
    """A set of image files, indexed by path and by normalized stem."""

    def __init__(self, images: Iterable[Path]) -> None:
        self._by_stem: dict[str, _CandidateImages] = defaultdict(_CandidateImages)
        self._paths: dict[str, Path] = {}
        for image in images:
            path = os.path.normpath(image)
            self._by_stem[_normalize_stem(path.rpartition(os.sep)[2])].images.append(image)
            self._paths[path] = image
        directories = map(Path, {path.rpartition(os.sep)[0] for path in self._paths})
        self._directory_suffixes = {
            "/".join(directory.parts[start:])
            for directory in directories
            for start in range(1, len(directory.parts))
        }
        """Every relative path that could refer to a directory of images."""

    def get_image_by_path(self, directory: Path | str, reference: str) -> Path | None:
        """Return the image at exactly the path `reference` relative to `directory`, or None."""
        return self._paths.get(os.path.normpath(f"{directory}/{reference}".replace("\\", "/")))

    def find_image(self, reference: str, file: Path, hint: str | None = None) -> Path | None:
        """Return the image path for `reference`, which was read from `file`, or None.

        Images with the same stem are ranked by the longest match of the directories in `reference`,
        then by `hint` (a directory or split name), then by the longest common path prefix with
        `file`, then by exact file name.

        Raises:
            UserError: If more than one image has the highest rank.
        """
        for variant in _iter_reference_variants(reference):
            *components, name = variant.split("/")
            if candidates := self._by_stem.get(_normalize_stem(name)):
                break
        else:
            return None
        if len(candidates.images) > 1 and (
            exact_match := self.get_image_by_path(file.parent, reference)
        ):
            return exact_match
        # If the referenced directory exists, an image of the same name elsewhere is no match.
        directories = tuple(name for name in components if name not in (".", ".."))
        if "/".join(directories) in self._directory_suffixes:
            candidates = candidates.select_by_key(
                _get_directory_subsequences, len(directories), directories
            )
        if not candidates:
            return None
        if len(candidates.images) > 1:
            candidates = (
                candidates.filter_by_keys(_get_directory_from_end, reversed(components))
                .filter_by_keys(_get_parent_and_split_names, [hint] if hint else [])
                .filter_by_keys(_get_directory_from_root, file.parent.parts)
                .filter_by_keys(_get_file_name, [name])
            )
        if len(images := candidates.images) > 1:
            raise UserError(
                f"{file}: names an image that could be either of two ({images[-2]}, {images[-1]}). "
                "Include its directory, or remove one."
            )
        return images[0]


def _get_directory_subsequences(image: Path, length: int) -> Iterable[tuple[str, ...]]:
    """Return every tuple of `length` consecutive directory names in the path `image`."""
    names = image.parts[:-1]
    return (names[start : start + length] for start in range(len(names) - length + 1))


def _get_directory_from_end(image: Path, depth: int) -> Iterable[str]:
    return image.parts[-2::-1][depth : depth + 1]


def _get_directory_from_root(image: Path, depth: int) -> Iterable[str]:
    return image.parts[:-1][depth : depth + 1]


def _get_parent_and_split_names(image: Path, _depth: int) -> Iterable[str | None]:
    names = image.parts[-4:-1]
    return (*names, *map(parse_split_name, names))


def _get_file_name(image: Path, _depth: int) -> Iterable[str]:
    return (image.name,)


def _iter_reference_variants(reference: str) -> Iterator[str]:
    """Yield `reference` as a POSIX path, then URL-decoded, then without an upload prefix."""
    yield reference.replace("\\", "/")
    # A URL: Label Studio's ?d=PATH for a local file, or a signed link to a bucket.
    path = unquote(reference).replace("\\", "/").rpartition("?d=")[2].partition("?")[0]
    yield path
    directory, _, name = path.rpartition("/")
    yield f"{directory}/{_UPLOAD_PREFIX.sub('', name)}"


def _normalize_stem(name: str) -> str:
    stem, dot, suffix = normalize_unicode(name).casefold().replace(" ", "_").rpartition(".")
    return stem if f".{suffix}" in IMAGE_SUFFIXES or suffix == "json" else stem + dot + suffix
