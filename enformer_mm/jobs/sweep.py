"""The `sweep` job."""

import logging
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from enformer_mm.checkpoints.model import open_model
from enformer_mm.checkpoints.runs import RunDirectory
from enformer_mm.configuration.options import PathName, expand_paths
from enformer_mm.data.source import DataSource
from enformer_mm.data.table import SampleTable, read_table
from enformer_mm.engine.process_group import LaunchOptions
from enformer_mm.errors import UserError
from enformer_mm.files.outputs import OutputDirectory, hash_file, hash_value, iter_numbered_paths
from enformer_mm.files.shipped import find_config
from enformer_mm.jobs.compare import compare, get_comparison_input_key
from enformer_mm.jobs.test import test
from enformer_mm.process import suppress_library_side_effects
from enformer_mm.report.comparison import Comparison

PAPER_CONFIGS = (
    *("enformer", "fcbformer", "pranet", "polyp_pvt"),
    *(f"enformer_lite_{size}" for size in ("mini", "small", "medium", "large")),
    *("unet", "unetplusplus", "manet", "linknet", "fpn", "pspnet", "pan"),
    *("deeplabv3", "deeplabv3plus"),
)
_log = logging.getLogger(__name__)


@suppress_library_side_effects()
def sweep(
    configs: PathName | Sequence[PathName] = (),
    *,
    out: PathName,
    data: PathName | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    train: Mapping[str, Any] | None = None,
    device: str | None = None,
    processes: int = 1,
    **data_options: Any,
) -> Comparison:
    """Train and test several configs with several seeds, then compare them.

    A repeated call with the same `out` resumes unfinished runs and skips finished ones.

    Args:
        configs: Config files or shipped config names. By default the EnFormer paper's 17 models.
        out: The directory for the runs and the comparison tables.
        data: The dataset. By default each config's.
        seeds: The random seeds. Each config is trained once per seed.
        train: Further options of `train`, such as {"epochs": 5}.
        device: 'cpu', 'cuda' or 'cuda:N'. By default a GPU, if there is one.
        processes: The number of processes to start on this node.
        **data_options: The dataset options of `train`.

    Returns:
        The comparison of the configs' test results.
    """
    from enformer_mm.configuration.lookup import get_config_task
    from enformer_mm.configuration.overrides import ConfigOverrides
    from enformer_mm.engine.run_changes import ComparisonMode, require_unchanged_run
    from enformer_mm.engine.run_config import build_new_config, resolve_training_config
    from enformer_mm.engine.worker import launch_training

    paths = [find_config(name) for name in expand_paths(configs or PAPER_CONFIGS)]
    if len({path.stem for path in paths}) < len(paths):
        raise UserError(
            "Two of the configs have the same name, and would share a run directory. Rename one."
        )
    outputs, launch_options = OutputDirectory(out, data), LaunchOptions(device, processes)
    options = {**(train or {}), **data_options}
    data = options.pop("data", data)
    runs, hash_by_source = [], {}
    for path in paths:
        for seed in dict.fromkeys(seeds):
            run = RunDirectory(outputs.directory / path.stem / f"seed{seed}")
            overrides = ConfigOverrides.from_options(data, options | {"seed": seed})
            cfg = build_new_config(path, None, overrides)
            require_unchanged_run(run, cfg, ComparisonMode.POOLED_RUN)
            source = DataSource.from_options(cfg.train_dataloader.dataset)
            if source not in hash_by_source:
                hash_by_source[source] = _hash_table(
                    read_table(source, get_config_task(cfg).type_name)
                )
            runs.append((path, run, overrides, hash_by_source[source]))
    results: dict[str, list[Path]] = {path.stem: [] for path in paths}
    with outputs:
        for path, run, overrides, data_hash in runs:
            if not (result_directory := _find_current_result(run, data_hash, outputs)):
                _log.info(f"Training and testing {run.path}")
                plan = resolve_training_config(
                    path, None, run.path, overrides, launch_options, resume=True
                )
                launch_training(plan)
                result_directory = Path(test(run.path, device=device, processes=processes))
                outputs.record_request(_build_request_key(run, data_hash, result_directory))
            results[path.stem].append(result_directory)
    input_key = get_comparison_input_key(results[paths[0].stem][0])
    table_directory = next(
        directory
        for directory in iter_numbered_paths(outputs.directory / "tables")
        if not OutputDirectory(directory).find_conflicts(input_key, ["."])
    )
    return compare(results, out=table_directory, published=True)


def _hash_table(table: SampleTable) -> str:
    """Return a hash of the contents, splits and groups of the samples in `table`."""
    return hash_value(
        [
            (
                sample.set_name,
                sample.name,
                sample.digest,
                sample.label_digest,
                sample.split,
                sample.group,
            )
            for sample in table.samples
        ]
    )


def _find_current_result(
    run: RunDirectory, data_hash: str, outputs: OutputDirectory
) -> Path | None:
    """Return the result directory that matches the weights of `run` and `data_hash`, or None."""
    if not any(run.path.glob("**/test*/scores.json")):
        return None
    candidates = iter_numbered_paths(open_model(run.path).default_output_directory)
    for directory in takewhile(Path.exists, candidates):
        if outputs.has_request(_build_request_key(run, data_hash, directory)):
            return directory
    return None


def _build_request_key(run: RunDirectory, data_hash: str, result_directory: Path) -> object:
    """Return a test result's key: `data_hash` and the hashes of the model and score files.

    The files are the model of `run` and scores.json in `result_directory`.
    """
    files = (open_model(run.path).path, result_directory / "scores.json")
    return data_hash, [hash_file(path) for path in files if path.is_file()]
