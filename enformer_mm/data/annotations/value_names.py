"""Label files, in which annotation tools name the pixel values or colours of their masks."""

from collections.abc import Callable, Iterator
from pathlib import Path

from enformer_mm.data.annotations.mask_file import VOID, ValueNames
from enformer_mm.data.label_map import Label
from enformer_mm.data.naming import MASKS, parse_directory_role, parse_split_name
from enformer_mm.files.mask_values import format_hex_colour
from enformer_mm.files.text import normalize_unicode, read_json, read_lines, wrap_parse_errors

type _NamedValues = Iterator[tuple[object, str]]


def read_value_names(directory: Path) -> ValueNames:
    """Return (pixel value or colour, label name) pairs for the masks in `directory`.

    The result depends only on `directory`, so a manifest of the same masks gives the same names.
    """
    search_directories = [directory]
    value_names: ValueNames = ()
    ancestors = [directory, *directory.parents][:4]
    if mask_directory := next(
        (ancestor for ancestor in ancestors if parse_directory_role(ancestor.name)[0] == MASKS),
        None,
    ):
        search_directories += [mask_directory.parent, *mask_directory.parents[1:2]][
            : 2 if parse_split_name(mask_directory.parent.name) else 1
        ]
    paths = (candidate / name for candidate in search_directories for name in _LABEL_FILE_READERS)
    if path := next((path for path in paths if path.is_file()), None):
        with wrap_parse_errors(path, "as a list of labels"):
            pairs = [
                (str(value), normalize_unicode(name.strip()))
                for value, name in _LABEL_FILE_READERS[path.name](path)
            ]
        value_names = tuple((value, name) for value, name in pairs if value not in ("0", "#000000"))
    has_void = mask_directory is not None and mask_directory.name.lower().startswith(
        ("segmentationclass", "ann_dir")
    )
    return (*value_names, VOID) if has_void else value_names


def _read_labelme_names(path: Path) -> _NamedValues:
    names = [name for name in read_lines(path) if name != "__ignore__"]
    if names and not Label(names[0]).is_class:  # Otherwise the first index is unknown.
        yield from enumerate(names)


def _read_cvat_names(path: Path) -> _NamedValues:
    """Yield (colour, name) and (line index, name) pairs from CVAT's labelmap.txt at `path`.

    Each line is name:r,g,b:parts:actions. A mask contains either the colours or the indices.
    """
    rows = [line.rsplit(":", 3) for line in read_lines(path)]
    yield from ((format_hex_colour(map(int, row[1].split(","))), row[0]) for row in rows if row[1])
    yield from enumerate(row[0] for row in rows)


def _read_camvid_names(path: Path) -> _NamedValues:
    for *colour, name in (line.split(maxsplit=3) for line in read_lines(path)):
        yield format_hex_colour(map(int, colour)), name


def _read_roboflow_names(path: Path) -> _NamedValues:
    header, *lines = read_lines(path)
    if header.lower().startswith("pixel value"):
        yield from ((int(line.split(",")[0]), line.split(",", 1)[1]) for line in lines)


def _read_nnunet_names(path: Path) -> _NamedValues:
    """Yield (pixel value, label name) pairs from nnU-Net's dataset.json at `path`.

    Version 1 lists value: name, and version 2 name: value, or name: [values] for a region.
    """
    contents = read_json(path)
    labels = contents.get("labels") if isinstance(contents, dict) else None
    for key, entry in labels.items() if isinstance(labels, dict) else ():
        values = entry if isinstance(entry, list) else [entry]
        if isinstance(entry, str) and key.isdecimal():
            yield int(key), entry
        elif len(values) == 1:
            yield int(values[0]), key


_LABEL_FILE_READERS: dict[str, Callable[[Path], _NamedValues]] = {
    "labelmap.txt": _read_cvat_names,
    "label_colors.txt": _read_camvid_names,
    "class_names.txt": _read_labelme_names,
    "_classes.csv": _read_roboflow_names,
    "dataset.json": _read_nnunet_names,
}
