"""Roboflow's classification export: a _classes.csv in each split, with a 0/1 column per class."""

from enformer_mm.data.layouts.columns import Row
from enformer_mm.data.layouts.listing import Listing
from enformer_mm.data.naming import parse_split_name
from enformer_mm.errors import UserError, format_truncated_list
from enformer_mm.files.text import normalize_unicode, read_rows

_FILE_NAME = "_classes.csv"


def read_one_hot_rows(listing: Listing) -> list[Row]:
    """Return a `Row` per image with exactly one class in the _classes.csv files of `listing`."""
    root = listing.root
    paths = [listing.document] if listing.document else listing.iter_files([_FILE_NAME])
    rows, skipped_names = [], []
    for path in (path for path in paths if path.name == _FILE_NAME):
        lines = read_rows(path, lambda cells: cells[0].lower() == "filename" and len(cells) > 1)
        classes = next(lines, (0, []))[1][1:]
        split = "" if path.parent == root else parse_split_name(path.parent.name) or ""
        for line, (name, *flags) in lines:
            if len(flags) != len(classes) or not set(flags) <= {"0", "1"}:
                raise UserError(f"{path}, line {line}: expected a 0 or a 1 for each class.")
            if flags.count("1") != 1:
                skipped_names.append(name)
                continue
            image, label = (
                (path.parent / name).as_posix(),
                normalize_unicode(classes[flags.index("1")]),
            )
            row = {"image": image, "label": label, "split": split}
            rows.append(row | {"file": str(path), "line": str(line)})
    if skipped_names:
        listing.warnings.append(
            f"Not using {len(skipped_names)} images that have several classes or none in "
            f"{_FILE_NAME}, since a classifier predicts one: {format_truncated_list(skipped_names)}"
        )
    return rows
