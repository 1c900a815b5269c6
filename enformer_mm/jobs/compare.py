"""The `compare` command's Python API."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path

from enformer_mm.configuration.options import PathName, expand_paths
from enformer_mm.errors import UserError
from enformer_mm.files.outputs import OutputDirectory
from enformer_mm.process import suppress_library_side_effects
from enformer_mm.report.comparison import Comparison
from enformer_mm.report.results import StoredResult

type Results = PathName | Sequence[PathName] | Mapping[str, PathName | Sequence[PathName]]


@suppress_library_side_effects()
def compare(
    *results: Results,
    out: PathName | None = None,
    metrics: Sequence[str] = (),
    published: bool | Sequence[str] | None = None,
) -> Comparison:
    """Compare results of `test` or `score`, with paired tests against the first.

    Args:
        results: Results, their directories, or 'NAME=DIRECTORY'; or a mapping from name to result.
            Several results under one name are seeds of one model.
        out: The output directory for Markdown, CSV and LaTeX tables.
        metrics: The scores to test. By default mDice, false_alarm_rate and class_Dice; or
            accuracy. For videos, polyp_sensitivity and false_alarms_per_minute.
        published: Add the EnFormer paper's rows: True for all, or the models' names.

    Returns:
        A `Comparison`, with each model's scores in `rows` and the paired tests in `differences`.
    """
    named_paths = _resolve_result_names(results)
    if not named_paths:
        raise UserError("`results` is empty. Name at least one result.")
    if len({(name, path.resolve()) for name, path in named_paths}) < len(named_paths):
        raise UserError("A result is listed twice under one name. Seeds must be separate results.")
    results_by_model = defaultdict(list)
    for name, path in named_paths:
        results_by_model[name].append(StoredResult.from_directory(path))
    published_models = [] if published is True else None if published is False else published
    comparison = Comparison(
        results_by_model, [metrics] if isinstance(metrics, str) else metrics, published_models
    )
    if out:
        with (
            OutputDirectory(out) as outputs,
            outputs.stage_files(get_comparison_input_key(named_paths[0][1])) as staging_directory,
        ):
            comparison.save_tables(staging_directory)
        comparison.directory = outputs.directory
    return comparison


def get_comparison_input_key(baseline: Path) -> str:
    """Return the input key of a comparison's output files: the resolved path of `baseline`.

    It omits the other results, so that adding a model or a seed may overwrite the tables.
    """
    return str(baseline.resolve())


def _resolve_result_names(results: Sequence[Results]) -> list[tuple[str, Path]]:
    """Return a (name, path) pair for each entry of `results`.

    An unnamed result is named after its directory, or its full path if that name is ambiguous.
    """
    entries: list[tuple[str | None, Path]] = []
    for argument in results:
        if isinstance(argument, Mapping):
            entries += [
                (name, path) for name, paths in argument.items() for path in expand_paths(paths)
            ]
            continue
        for result in [argument] if isinstance(argument, str | PathLike) else argument:
            text = fspath(result)
            name, separator, path_text = text.partition("=")
            is_named = separator and name and not Path(text).exists()
            entries.append((name, Path(path_text).expanduser()) if is_named else (None, Path(text)))
    short_names = [name or _get_short_name(path) for name, path in entries]
    return [
        (name or (short_name if short_names.count(short_name) == 1 else str(path)), path)
        for (name, path), short_name in zip(entries, short_names, strict=True)
    ]


def _get_short_name(path: Path) -> str:
    """Return the last component of `path` other than 'test' and 'scores.json'."""
    return [
        component for component in path.resolve().parts if component not in ("test", "scores.json")
    ][-1]
