"""The `crossval` job."""

import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from enformer_mm.checkpoints.model import ModelName, open_model
from enformer_mm.checkpoints.study import StudyDirectory
from enformer_mm.configuration.options import PathName
from enformer_mm.data.evaluation_set import select_unseen_samples
from enformer_mm.data.folds import make_folds
from enformer_mm.data.source import DataSource
from enformer_mm.data.table import read_table
from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.engine.process_group import LaunchOptions
from enformer_mm.engine.study_setup import describe_excluded_images, write_study_files
from enformer_mm.files.outputs import OutputDirectory, hash_file
from enformer_mm.inference.cross_validation import score_folds
from enformer_mm.process import suppress_library_side_effects
from enformer_mm.report.results import Scores

if TYPE_CHECKING:
    from enformer_mm.engine.run_config import ResolvedTrainingConfig

_log = logging.getLogger(__name__)


@suppress_library_side_effects()
def crossval(
    config: PathName | None = None,
    *,
    start_from: ModelName | None = None,
    data: PathName | None = None,
    out: PathName,
    folds: int | str = 5,
    device: str | None = None,
    **options: Any,
) -> Scores:
    """Train one model per fold, and score each image with the model that was not trained on it.

    A repeated call with the same `out` resumes. `out` then loads as the ensemble of the folds.

    Args:
        config: A config file, or the name of a shipped config.
        start_from: A MODEL to fine-tune in each fold, in place of `config`.
        data: The dataset. By default the config's.
        out: The study directory.
        folds: The number of folds, or 'set' to hold out one set (centre) at a time.
        device: One device, or a comma-separated list. By default the folds use every GPU.
        **options: The options of `train`.

    Returns:
        The scores, pooled over all folds.
    """
    from enformer_mm.configuration.lookup import get_config_task
    from enformer_mm.configuration.overrides import ConfigOverrides
    from enformer_mm.engine.job_pool import parse_devices, run_job_pool
    from enformer_mm.engine.run_changes import ComparisonMode, require_unchanged_run
    from enformer_mm.engine.run_config import build_new_config, resolve_training_config

    overrides = ConfigOverrides.from_options(data, options)
    cfg = build_new_config(config, start_from, overrides)
    source = DataSource.from_options(cfg.train_dataloader.dataset)
    outputs = OutputDirectory(out, source.data_root, source.negatives)
    study = StudyDirectory(outputs.directory)
    table = read_table(source, get_config_task(cfg).type_name)
    fold_list = make_folds(table, int(folds) if str(folds).isdigit() else folds, stored=study.folds)
    for warning in [*table.warnings, *describe_excluded_images(table, fold_list)]:
        _log.warning(warning)
    initial_model = open_model(start_from) if start_from else None
    evaluation_set = select_unseen_samples(
        replace(table, samples=[sample for fold in fold_list for sample in fold.held_out]),
        initial_model.info.training_index if initial_model else TrainingImageIndex(),
    )
    # Existing studies store a hash of this value, so its structure must not change.
    fold_contents = [
        (fold.name, [(s.set_name, s.name, s.digest, s.label_digest) for s in fold.held_out])
        for fold in fold_list
    ]
    input_key = fold_contents, initial_model and hash_file(initial_model.path)
    with outputs:
        write_study_files(study, table, fold_list, outputs, input_key)
        outputs.require_replaceable(input_key, [study.pooled.name])
        devices, jobs = parse_devices(device), []
        for index in range(len(fold_list)):
            run = study.get_run(index + 1)
            fold_overrides = overrides.replace_data_root(study.get_manifest_path(index + 1))
            fold_cfg = build_new_config(config, start_from, fold_overrides)
            require_unchanged_run(run, fold_cfg, ComparisonMode.POOLED_RUN)
            # `run_job_pool` assigns jobs to devices in the same round-robin order.
            launch_options = LaunchOptions(devices[index % len(devices)])
            plan = resolve_training_config(
                config, start_from, run.path, fold_overrides, launch_options, resume=True
            )
            jobs.append(partial(_train_fold, plan))
        run_job_pool(jobs, devices)
        with outputs.stage_files(input_key) as staging_directory:
            scores = score_folds(
                study, fold_list, evaluation_set, staging_directory / study.pooled.name, devices[0]
            )
    scores.directory = study.pooled
    return scores


def _train_fold(plan: ResolvedTrainingConfig, _device: str | None) -> None:
    """Train the fold configured by `plan`. `_device` is unused: `plan` specifies the device."""
    from enformer_mm.engine.worker import launch_training

    _log.info(f"Training {plan.cfg.work_dir}")
    launch_training(plan)
