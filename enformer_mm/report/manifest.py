"""Serialization of a sample table as a manifest, which commands accept as DATA."""

from pathlib import Path

from enformer_mm.data.layouts.groups import NO_GROUP
from enformer_mm.data.layouts.listing import SEGMENTATION
from enformer_mm.data.layouts.manifest import NO_POLYP, get_default_names
from enformer_mm.data.table import SampleTable
from enformer_mm.report.tables import write_csv


def write_manifest(path: Path, table: SampleTable) -> None:
    """Write `table` to `path` as a CSV manifest with one row per sample."""
    samples, is_segmentation = table.samples, table.kind == SEGMENTATION
    grouped_sets = {sample.set_name for sample in samples if sample.group}
    # An ungrouped sample with identifiers has a blank patient cell, which must stay blank.
    groups = [
        s.group or (NO_GROUP if s.set_name in grouped_sets and not s.identifiers else "")
        for s in samples
    ]
    missing_mask_value = NO_POLYP if is_segmentation else ""
    columns: dict[str, list[object]] = {
        "image": [str(s.image) for s in samples],
        "mask": [str(s.annotation.path) if s.annotation else missing_mask_value for s in samples],
        "label": [s.label or s.finding for s in samples],
        "group": [*groups],
        "split": [s.split for s in samples],
        "set": [s.set_name for s in samples],
    }
    for index, name in enumerate(table.classes if is_segmentation else ()):
        columns[f"share {name}"] = [round(s.class_areas[index], 7) for s in samples]
    names = [s.name for s in samples]
    if names != get_default_names([s.image for s in samples], [s.set_name for s in samples]):
        columns["name"] = [*names]
    if is_segmentation and table.source.classes:
        columns["classes"] = [table.source.classes] * len(samples)
    write_csv(path, list(columns), zip(*columns.values(), strict=True))
