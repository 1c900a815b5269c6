"""Writing the files that define a cross-validation study, before its folds are trained."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace

from enformer_mm.checkpoints.study import StudyDirectory
from enformer_mm.data.folds import Fold
from enformer_mm.data.splits import split_table
from enformer_mm.data.table import SampleTable
from enformer_mm.errors import UserError
from enformer_mm.files.atomic import write_text
from enformer_mm.files.outputs import OutputDirectory
from enformer_mm.report.manifest import write_manifest
from enformer_mm.report.tables import write_csv


def describe_excluded_images(table: SampleTable, folds: Sequence[Fold]) -> list[str]:
    """Return warnings about the images in `table` that are excluded from some or all `folds`."""
    pooled_count = sum(len(fold.held_out) for fold in folds)
    warnings = [
        f"Fold {fold.name} does not train on {excluded_count} images that share a group "
        "with its held-out ones, or are copies of them."
        for fold in folds
        if (excluded_count := pooled_count - len(fold.held_out) - len(fold.training))
    ]
    if excluded_count := len(table.samples) - pooled_count:
        warnings.append(
            f"The {excluded_count} test images stay out of every fold, for `enformer test`."
        )
    elif any(sample.split == "test" for sample in table.samples):
        warnings.append("Without the test sets there would be too few folds, so they are used too.")
    return warnings


def write_study_files(
    study: StudyDirectory,
    table: SampleTable,
    folds: Sequence[Fold],
    outputs: OutputDirectory,
    origin: object,
) -> None:
    """Write the assignment of `folds`, the data options, and one manifest per fold to `study`.

    Each fold is trained as an independent run, with its manifest as the DATA argument.
    """
    if outputs.find_conflicts(origin, [study.folds.name]):
        raise UserError(
            f"{study.folds} was written for other data, other folds or another --from, or was "
            "edited. Restore those, or choose another --out."
        )
    with outputs.stage_files(origin) as staging_directory:
        rows = (
            [str(sample.image), sample.group, fold.name]
            for fold in folds
            for sample in fold.held_out
        )
        write_csv(staging_directory / study.folds.name, ["image", "group", "fold"], rows)
        options = {name: value for name, value in asdict(table.source).items() if value}
        write_text(staging_directory / study.data.name, json.dumps(options, indent=1))
        for fold_number, fold in enumerate(folds, start=1):
            fold_table = replace(table, samples=fold.training + fold.held_out)
            try:
                split_table(fold_table)
            except UserError as error:
                raise UserError(f"Without fold {fold.name}: {error}") from None
            write_manifest(
                StudyDirectory(staging_directory).get_manifest_path(fold_number), fold_table
            )
