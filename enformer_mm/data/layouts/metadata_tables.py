"""Tables and workbooks beside the data that assign its images to groups or splits."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from enformer_mm.data.annotations.identifiers import Identifiers
from enformer_mm.data.group_headings import GroupLevel, get_group_level
from enformer_mm.data.layouts.columns import (
    TABLE_SUFFIXES,
    Row,
    find_columns,
    get_identifiers,
    get_unrecognised_cells,
    read_columns,
)
from enformer_mm.data.layouts.groups import list_group_names
from enformer_mm.data.layouts.listing import Listing
from enformer_mm.data.layouts.sample_index import SampleIndex, format_unmatched_row_error
from enformer_mm.data.naming import parse_split_list_name, parse_split_name
from enformer_mm.data.samples import Sample
from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files.directories import list_files
from enformer_mm.files.text import read_lines
from enformer_mm.files.workbooks import is_workbook, read_sheets

type Table = list[Row]
"""The rows that give a `split` or identifiers. In one with a `patient`, `image` names a group."""

_MAX_TABLES_PER_DIRECTORY = 20
"""A subdirectory with more has a table for each image."""


def read_metadata_tables(samples: list[Sample], listing: Listing) -> list[Table]:
    """Return the split and group tables in `listing.root`, its wrapper or its subdirectories."""
    tables, needs_splits = [], not (listing.document or any(sample.split for sample in samples))
    headings = {heading for sample in samples for heading, _ in sample.identifiers}
    has_patients = GroupLevel.PATIENT in map(get_group_level, headings)
    is_manifest = listing.document and listing.document.suffix.lower() in (*TABLE_SUFFIXES, ".txt")
    if is_manifest and has_patients:
        return []
    for path in _find_tables(listing, is_manifest=bool(is_manifest)):
        if path.parent == listing.root and path not in listing.handled_files and not is_manifest:
            with listing.errors.collect_errors():
                rows = _read_metadata_rows(path, samples, listing, needs_splits)
                tables.append([row for row in rows if row["split"] or _has_identifier(row)])
        elif not has_patients and path != listing.document:
            with suppress(UserError):  # Such a table may describe other data.
                rows = _read_metadata_rows(
                    path, samples, replace(listing, warnings=[]), needs_splits=False
                )
                optional_fields = {"split": "", "optional": "yes"}
                tables.append([row | optional_fields for row in rows if _has_identifier(row)])
    group_tables = [[row for row in table if "image" not in row] for table in tables]
    tables = [[row for row in table if "image" in row] for table in tables]
    if any(group_tables):
        groups, _ = collect_listed_groups(
            samples, tables, replace(listing, errors=ErrorCollector())
        )
        sample_index = SampleIndex(
            samples, list_group_names(append_identifiers(samples, groups), listing)
        )
        tables += [_assign_row_identifiers(rows, sample_index) for rows in group_tables if rows]
    return list(filter(None, tables))


def collect_listed_groups(
    samples: list[Sample], tables: list[Table], listing: Listing
) -> tuple[dict[Path, Identifiers], Table]:
    """Match the rows of `tables` to `samples`; return the identifiers and the unmatched rows.

    The identifiers are a dict keyed by image path. An unmatched row adds an error to `listing` if
    any of `samples` has no matching row, unless DATA is a single file.
    """
    rows = [row for table in tables for row in table if _has_identifier(row)]
    rows_by_file = defaultdict(list)
    for row in (row for row in rows if "patient" not in row):
        rows_by_file[row["file"]].append(row)
    sample_index, unmatched_rows = SampleIndex(samples if rows_by_file else []), []
    cells: dict[Path, dict[str, str]] = defaultdict(dict)
    has_groups = listing.source.group_by or any(
        sample.group or sample.identifiers for sample in samples
    )
    for table in rows_by_file.values():
        row_matches = [(row, sample_index.find_by_row(row)) for row in table]
        for row, row_samples in row_matches:
            for sample in row_samples:
                cells[sample.image].update(cell for cell in get_identifiers(row) if cell[1])
        if (
            any(row_samples for _, row_samples in row_matches) or not has_groups
        ):  # Else it describes other data.
            unmatched_rows += [row for row, row_samples in row_matches if not row_samples]
    if len(cells) < len(samples) and not listing.document:
        listing.errors.add_messages(
            format_unmatched_row_error(row) for row in unmatched_rows if "optional" not in row
        )
    groups = {image: tuple(values.items()) for image, values in cells.items()}
    if group_rows := [row for row in rows if "patient" in row]:
        groups = _join_group_rows(samples, groups, group_rows, listing)
    if groups:
        empty_identifiers = ((next(iter(groups.values()))[0][0], ""),)
        groups = {sample.image: empty_identifiers for sample in samples} | groups
    return groups, unmatched_rows


def apply_unmatched_rows(samples: list[Sample], rows: Table) -> list[Sample]:
    """Return `samples` with the identifiers of the `rows` that match them.

    `samples` are the images of `--negatives`, which a metadata table of DATA may also list.
    """
    sample_index = SampleIndex(samples if rows else [])
    groups = {
        sample.image: get_identifiers(row)
        for row in rows
        for sample in sample_index.find_by_name(row["image"])
    }
    return append_identifiers(samples, groups)


def append_identifiers(samples: list[Sample], groups: dict[Path, Identifiers]) -> list[Sample]:
    """Return `samples` with `groups[sample.image]` appended to each sample's `identifiers`."""
    if not groups:
        return samples
    return [
        replace(sample, identifiers=sample.identifiers + groups.get(sample.image, ()))
        for sample in samples
    ]


def _join_group_rows(
    samples: list[Sample], groups: dict[Path, Identifiers], rows: Table, listing: Listing
) -> dict[Path, Identifiers]:
    """Return `groups` extended with the identifiers in `rows`, joined on group name.

    `rows` are read from tables without an image column, such as a video-to-patient mapping.
    """
    sample_index = SampleIndex(
        samples, list_group_names(append_identifiers(samples, groups), listing)
    )
    joined_groups, matched_files = dict(groups), set()
    for row in {(row["file"], row["image"]): row for row in rows}.values():
        identifiers = get_identifiers(row)
        for sample in sample_index.find_by_row(row):
            matched_files.add(row["file"])
            if len(identifiers) > 1:
                joined_groups[sample.image] = joined_groups.get(sample.image, ()) + identifiers
    files = {row["file"] for row in rows if not (row["split"] or "optional" in row)}
    listing.warnings += [
        f"{file}: has no column named image, so its patients are not used."
        for file in sorted(files - matched_files)
    ]
    return joined_groups


def _find_tables(listing: Listing, *, is_manifest: bool) -> Iterator[Path]:
    """Return an iterator over the table paths in `listing.root` and adjacent directories.

    The adjacent directories are its direct subdirectories and its wrapper directory. If
    `is_manifest`, only the root is searched, since a manifest may be in an arbitrarily large tree.
    """
    root, source_root = listing.root, listing.source.root.absolute()
    paths = list_files(root, TABLE_SUFFIXES)
    if source_root != root and not listing.document:
        paths += list_files(source_root, TABLE_SUFFIXES)
    for directory, names in () if is_manifest else listing.tree.items():
        tables = [name for name in names if name.lower().endswith(TABLE_SUFFIXES)]
        if 0 < len(tables) <= _MAX_TABLES_PER_DIRECTORY and directory.parent == root:
            paths += [directory / name for name in tables]
    return (path for path in paths if not path.name.startswith("~$"))  # Excel's lock files.


def _has_identifier(row: Row) -> bool:
    return any(value for _, value in get_identifiers(row))


def _read_metadata_rows(
    path: Path, samples: list[Sample], listing: Listing, needs_splits: bool
) -> Table:
    """Return the rows of the table at `path`, or [] if it has no splits or identifiers."""
    split, rows = parse_split_list_name(path.stem), list[Row]()
    if is_workbook(path):
        if not (listing.source.group_by or listing.source.allow_group_overlap):
            list(read_sheets(path))  # Raises for an unreadable one, which may list the patients.
    elif split and needs_splits and len(read_lines(path)) < 1 + bool(find_columns(path, "image")):
        raise UserError(f"{path}: lists no images. Export it again, or remove it.")
    columns = find_columns(path, "image")
    if columns and (split or is_workbook(path) or columns & {"split", "set", "group"}):
        rows += read_columns(path)
    if (is_workbook(path) or not columns) and find_columns(path, "group"):
        group_rows = [row for row in read_columns(path, "group") if "image" not in row]
        rows += _infer_image_column(group_rows, samples, listing)
    elif not columns and needs_splits and find_columns(path, "split"):
        raise UserError(
            f"{path}: has no column named image, so its split cannot be applied. Add that "
            "column, or move the file."
        )
    return [
        row | {"split": row.get("split", parse_split_name(row.get("set", "")) or split or "")}
        for row in rows
    ]


def _infer_image_column(rows: Table, samples: list[Sample], listing: Listing) -> Table:
    """Return `rows` with `image` copied from an unrecognised column that matches `samples`.

    The column must have unique values and match most images; otherwise `rows` are unchanged.
    """
    if not rows:
        return []
    sample_index, unrecognised_cells = (
        SampleIndex(samples),
        [get_unrecognised_cells(row) for row in rows],
    )
    for heading in unrecognised_cells[0]:
        values = [cells.get(heading, "") for cells in unrecognised_cells]
        images = {sample.image for value in values for sample in sample_index.find_by_name(value)}
        if len(set(values)) == len(values) and 2 * len(images) > max(len(samples), len(values)):
            listing.warnings.append(
                f"{rows[0]['file']}: has no column named image, so {heading} is read as one."
            )
            return [row | {"image": value} for row, value in zip(rows, values, strict=True)]
    return rows


def _assign_row_identifiers(rows: Table, sample_index: SampleIndex) -> Table:
    """Return `rows` with `image` and `patient` set to the value in the key column.

    The key column is the identifier column with the most matches in `sample_index`. Rows with an
    empty key are omitted.
    """
    identifiers = [dict(get_identifiers(row)) for row in rows]

    def count_matches(heading: str) -> int:
        values = {cells.get(heading, "") for cells in identifiers}
        return sum(
            bool(sample_index.find_by_row({"image": value, "patient": value})) for value in values
        )

    key = max(identifiers[0], key=count_matches)  # The coarsest, among equals.
    return [
        row | {"image": cells[key], "patient": cells[key]}
        for row, cells in zip(rows, identifiers, strict=True)
        if cells.get(key)
    ]
