"""The `check` job: an audit of a dataset's contents, errors and duplicates."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from enformer_mm.data.audit import audit_data
from enformer_mm.data.leakage import require_disjoint_groups
from enformer_mm.data.source import OPTION_NAMES, DataSource
from enformer_mm.errors import UserError
from enformer_mm.files.outputs import OutputDirectory
from enformer_mm.process import disable_opencv_threads, tune_allocator
from enformer_mm.report.audit import FILES, AuditReport


def check(data: str | Path, *, out: str | Path | None = None, **data_options: Any) -> AuditReport:
    """Read and audit every file of a dataset.

    Args:
        data: A data directory or a manifest.
        out: The directory in which to save the manifest, a contact sheet and the duplicates.
        data_options: The command's data options, such as `classes` and `group_by`.

    Returns:
        The audit's report.

    Raises:
        UserError: If `data` has errors. The message includes the report, which is saved first.
    """
    if unknown_options := sorted(data_options.keys() - OPTION_NAMES):
        raise UserError(f"check has no option {', '.join(unknown_options)}.")
    root = Path(data).expanduser().absolute()
    source = DataSource.from_options({**data_options, "data_root": root})
    tune_allocator()
    with disable_opencv_threads(), ExitStack() as stack:
        if out:
            outputs = stack.enter_context(OutputDirectory(out, root, source.negatives))
            staging_directory = stack.enter_context(
                outputs.stage_files(str(root.resolve()), *FILES)
            )
        report = AuditReport(audit_data(source), outputs.directory if out else None)
        with report.audit.errors.collect_errors():
            require_disjoint_groups(report.table)
        if out:
            report.save_report(staging_directory)
    try:
        report.audit.errors.raise_if_any()
    except UserError as error:
        raise UserError(f"the data cannot be used as it is.\n\n{report}\n\n{error}") from None
    return report
