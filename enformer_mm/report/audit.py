"""The report that `enformer check` prints and saves."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enformer_mm.data.audit import Audit
from enformer_mm.data.samples import Sample
from enformer_mm.data.splits import describe_shared_groups, describe_unsplittable_data
from enformer_mm.data.table import SampleTable
from enformer_mm.files.atomic import write_text
from enformer_mm.files.images import format_size, read_image, write_image
from enformer_mm.postprocessing.redaction import redact_frame
from enformer_mm.report.display import Block, Displayable
from enformer_mm.report.drawing import GROUND_TRUTH_COLOUR, render_contact_sheet, render_thumbnail
from enformer_mm.report.manifest import write_manifest
from enformer_mm.report.tables import Table, write_csv

FILES = ("check.txt", "manifest.csv", "duplicates.csv", "contact_sheet.jpg", "duplicates.jpg")
_TILE_COUNT = 48
_MAX_PAIR_COUNT = 12
_DUPLICATE_TYPES = ("exact", "copy", "near")
_COLOURS = (GROUND_TRUTH_COLOUR, (64, 196, 255), (255, 234, 0), (234, 128, 252), (255, 255, 255))


@dataclass(frozen=True, repr=False)
class AuditReport(Displayable):
    """The result of `check`: a dataset's `audit`, and the directory `out` if it was saved."""

    audit: Audit
    out: Path | None = None

    @property
    def table(self) -> SampleTable:
        """The audited samples."""
        return self.audit.table

    def get_blocks(self) -> list[Block]:
        """Return the summary blocks, followed by the output directory and the validation status."""
        contents = "the manifest, a contact sheet and the list of duplicates"
        location = (
            f"Saved {contents} in {self.out}"
            if self.out
            else f"With --out DIR, this saves {contents}."
        )
        status_message = "" if self.audit.errors.messages else "\nNo problems."
        return [*self._build_summary_blocks(), location + status_message]

    def save_report(self, directory: Path) -> None:
        """Write the summary, the manifest, the duplicates and the contact sheets to `directory`."""
        texts = [
            block if isinstance(block, str) else block.to_text()
            for block in self._build_summary_blocks()
        ]
        errors = "".join(f"{message}\n" for message in self.audit.errors.messages)
        write_text(directory / "check.txt", "\n\n".join([*texts, errors]))
        write_manifest(directory / "manifest.csv", self.table)
        write_csv(
            directory / "duplicates.csv",
            ["first", "first_in", "second", "second_in", "kind", "similarity"],
            (
                [
                    str(duplicate.first.image),
                    duplicate.locations[0],
                    str(duplicate.second.image),
                    duplicate.locations[1],
                    duplicate.kind,
                    round(duplicate.similarity, 3),
                ]
                for duplicate in self.audit.duplicates
            ),
        )
        if datasets := self.table.group_by_set():
            tiles_per_set = max(_TILE_COUNT // len(datasets) // 6, 1) * 6
            selected = [
                sample
                for samples in datasets.values()
                for sample in _select_spaced_samples(samples, tiles_per_set)
            ]
            write_image(
                directory / "contact_sheet.jpg",
                render_contact_sheet(list(map(_render_tile, selected))),
            )
        if cross_duplicates := [
            duplicate
            for duplicate in self.audit.duplicates
            if duplicate.locations[0] != duplicate.locations[1]
        ]:
            selected_pairs = cross_duplicates[:: -(-len(cross_duplicates) // _MAX_PAIR_COUNT)]
            tiles = [
                _render_tile(sample)
                for duplicate in selected_pairs
                for sample in (duplicate.first, duplicate.second)
            ]
            write_image(directory / "duplicates.jpg", render_contact_sheet(tiles))

    def _build_summary_blocks(self) -> list[Block]:
        """Return each set's description, the warnings, the split sizes and the duplicate counts."""
        table, split = self.table, self.audit.split
        blocks: list[Block] = [
            _describe_dataset(name, samples, table)
            for name, samples in table.group_by_set().items()
        ]
        blocks += table.warnings
        if split.get("val"):
            counts = ", ".join(f"{len(split[name])} {name}" for name in ("train", "val", "test"))
            copy_count = len(table.samples) - sum(map(len, split.values()))
            excluded = (
                f", and leave out {copy_count} for copying a held-out image" if copy_count else ""
            )
            blocks.append(f"`enformer train` would use {counts}{excluded}.")
        elif split:
            blocks.append(
                f"`enformer train` would refuse: {describe_unsplittable_data(split['train'])}"
            )
        if (
            split
            and table.source.allow_group_overlap
            and (group_overlap_message := describe_shared_groups(split))
        ):
            blocks.append(group_overlap_message)
        pair_counts = Counter(
            (min(d.locations), max(d.locations), d.kind) for d in self.audit.duplicates
        )
        rows = [
            [
                first_location,
                "itself" if first_location == second_location else second_location,
                *(
                    str(pair_counts[first_location, second_location, duplicate_type])
                    for duplicate_type in _DUPLICATE_TYPES
                ),
            ]
            for first_location, second_location in sorted({key[:2] for key in pair_counts})
        ]
        duplicates = Table(
            ["duplicates between", "and", *_DUPLICATE_TYPES], rows, label_column_count=2
        )
        return [*blocks, duplicates if rows else "No exact or near duplicates."]


def _render_tile(sample: Sample) -> tuple[np.ndarray, str]:
    """Return a redacted thumbnail of `sample` with its ground-truth outlines, and a caption."""
    labels = sample.read_labels()
    outlines = [
        (labels == index + 1, _COLOURS[index % len(_COLOURS)])
        for index, area in enumerate(sample.class_areas)
        if area
    ]
    image = redact_frame(read_image(sample.image))
    return render_thumbnail(image, outlines), f"{sample.set_name}/{sample.name}"


def _select_spaced_samples(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Return up to `count` of `samples`, evenly spaced in order of polyp area."""
    ordered = sorted(samples, key=lambda sample: sample.polyp_area)
    return [ordered[i] for i in np.unique(np.linspace(0, len(ordered) - 1, count).astype(int))]


def _describe_dataset(name: str, samples: Sequence[Sample], table: SampleTable) -> str:
    """Return a text summary of the sizes, groups, mask encoding and classes of `samples`."""
    sizes = sorted({sample.size for sample in samples}, key=lambda size: size[0] * size[1])
    size_range = dict.fromkeys(map(format_size, (sizes[0], sizes[-1])))
    lines = [f"{name}: {len(samples)} images, {' to '.join(size_range)}"]
    if groups := {sample.group for sample in samples} - {None}:
        sources = sorted({source for s in samples for source, value in s.identifiers if value})
        lines.append(
            f"{len(groups)} group{'s' if len(groups) > 1 else ''}, which splits keep whole, "
            f"according to {' and '.join(sources)}"
        )
    if encoding := table.encodings.get(name):
        lines.append(f"masks: {encoding}")
    counts = Counter(
        class_name
        for s in samples
        for class_name in [c for c, area in zip(table.classes, s.class_areas, strict=False) if area]
        or [s.stratum]
    )
    lines.append(", ".join(f"{c} {n} ({n / len(samples):.0%})" for c, n in sorted(counts.items())))
    for index, class_name in enumerate(table.classes):
        if areas := [
            s.class_areas[index] for s in samples if s.class_areas and s.class_areas[index]
        ]:
            low, median, high = np.quantile(areas, [0, 0.5, 1])
            lines.append(
                f"{class_name} area: {low:.2%} to {high:.1%} of the frame, median {median:.1%}"
            )
    return "\n  ".join(lines)
