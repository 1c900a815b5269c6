"""Locking a run directory and determining its data split, before training starts."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout
from mmengine.config import Config
from mmengine.registry import DATASETS

from enformer_mm.checkpoints.checkpoint import Checkpoint
from enformer_mm.checkpoints.runs import RunDirectory, is_generated_config, write_backup
from enformer_mm.components.dataset import TableDataset
from enformer_mm.components.network import get_network_type
from enformer_mm.configuration.lookup import get_config_task
from enformer_mm.data.leakage import require_disjoint_groups
from enformer_mm.data.source import DataSource
from enformer_mm.data.split_list import restore_split, write_split
from enformer_mm.data.splits import (
    DataSplit,
    describe_shared_groups,
    remove_cross_split_copies,
    split_table,
)
from enformer_mm.data.table import SampleTable, read_table
from enformer_mm.engine.distributed import run_on_main_process
from enformer_mm.errors import UserError, wrap_errors
from enformer_mm.tasks.task import Task

_LOCK_TIMEOUT_SECONDS = 8
"""The data loader workers of a killed run hold its lock for up to five seconds."""


def uses_table_dataset(cfg: Config) -> bool:
    """Return whether the training dataset of `cfg` is a `TableDataset`."""
    with DATASETS.switch_scope_and_registry(cfg.get("default_scope")) as registry:
        loader = cfg.get("train_dataloader")
        dataset_class = registry.get(loader.dataset.type) if loader else None
    return isinstance(dataset_class, type) and issubclass(dataset_class, TableDataset)


def configure_data_classes(cfg: Config) -> SampleTable | None:
    """Configure `cfg.model` for the classes in `cfg`, or else for the training data's classes.

    A `UserError` from reading the data is suppressed, because upstream test scripts build the
    runner without training data. `load_or_create_split` reports the error.

    Returns:
        The training data's `SampleTable`, or None if `cfg` declares classes or reading fails.
    """
    task, table = _get_configured_task(cfg), None
    if not task:
        with suppress(UserError):
            table = run_on_main_process(lambda: _read_training_table(cfg))
            task = get_config_task(cfg)(table.classes)
    if task:
        get_network_type(cfg).configure_classes(cfg, task)
    return table


@contextmanager
def lock_run_directory(run: RunDirectory, *, resume: bool) -> Iterator[None]:
    """Lock `run` against other training processes for the duration of the context.

    Raise a `UserError` if the lock times out, if training would overwrite files, or if `resume` is
    set and `run` has checkpoints but no last.pth (except after an interrupted first save).
    """
    with wrap_errors(Timeout, f"{run.path}: another process is training there. Stop it first."):
        lock = FileLock(run.path / ".lock").acquire(timeout=_LOCK_TIMEOUT_SECONDS)
    with lock:
        run.require_no_conflicting_files(resume=resume)
        if not resume:
            run.require_no_checkpoints()
        elif run.has_checkpoints and not (run.last.is_file() or _is_first_save_interrupted(run)):
            raise UserError(
                f"{run.path}: has no last.pth to resume from. Fine-tune it with --from."
            )
        yield


def load_or_create_split(
    run: RunDirectory,
    cfg: Config,
    table: SampleTable | None,
    initial_checkpoints: Sequence[Checkpoint],
    logger: logging.Logger,
) -> DataSplit:
    """Return the saved data split of `run` if it has a last.pth, or create and save a new split.

    Args:
        run: The run directory.
        cfg: The run's config.
        table: The training data's `SampleTable`, or None to read it from the dataset in `cfg`.
        initial_checkpoints: The checkpoints that the run's weights are loaded from.
        logger: The runner's logger.
    """
    table = table or _read_training_table(cfg)
    for name, samples in table.group_by_set().items():
        mask_encoding = f"; masks: {table.encodings[name]}" if table.encodings.get(name) else ""
        logger.info(f"{name}: {len(samples)} images{mask_encoding}")
    for warning in table.warnings:
        logger.warning(warning)
    configured_task = _get_configured_task(cfg)
    if run.last.is_file():
        trained_task = get_config_task(cfg).from_settings(initial_checkpoints[0].classes, {})
        if configured_task and configured_task.classes != trained_task.classes:
            raise UserError(
                f"{run.path} has learnt {', '.join(trained_task.classes)}, and the classes are now "
                f"{', '.join(configured_task.classes)}. Restore them, or start a new run with "
                "--from."
            )
        split = restore_split(run.splits, table.remap_classes(trained_task.classes))
    else:
        for name in (configured_task or table).classes:
            if "{{" in name:
                raise UserError(
                    f"The class name {name!r} contains '{{{{', which mmengine reads as a template "
                    "and an exported model may not contain. Rename the class."
                )
        full_split = split_table(
            table.remap_classes(configured_task.classes) if configured_task else table
        )
        require_disjoint_groups(table)
        split = remove_cross_split_copies(full_split, drop=cfg.get("drop_test_copies", False))
        if copy_count := sum(len(full_split[name]) - len(split[name]) for name in split):
            logger.warning(
                f"Left out {copy_count} images that are copies of validation or test images."
            )
        for checkpoint in initial_checkpoints:
            _remove_trained_validation_samples(split, checkpoint, logger)
        if group_warning := describe_shared_groups(split):
            logger.warning(group_warning)
        if run.splits.exists() and not run.config.exists():  # Left by a killed run, or copied here.
            write_backup(run.splits)
        write_split(run.splits, split, table)
    logger.info(f"Training on {len(split['train'])} images, validating on {len(split['val'])}.")
    return split


def describe_unmeasured_false_alarms(cfg: Config, split: DataSplit) -> str | None:
    """Return a warning if `cfg` is a segmentor and `split["val"]` has no polyp-free frame.

    Return None otherwise.
    """
    is_segmentor = get_config_task(cfg).type_name == "segmentation"
    if not is_segmentor or any(not sample.polyp_area for sample in split["val"]):
        return None
    return (
        "False alarms are not measured in this run, because no validation frame is polyp-free. "
        "Add polyp-free frames from the same equipment with --negatives DIR, to `train` and `test`."
    )


def _read_training_table(cfg: Config) -> SampleTable:
    return read_table(
        DataSource.from_options(cfg.train_dataloader.dataset), get_config_task(cfg).type_name
    )


def _get_configured_task(cfg: Config) -> Task | None:
    """Return the task for the classes in `cfg`'s training `metainfo`, or None if it has none."""
    output_names = (cfg.train_dataloader.dataset.get("metainfo") or {}).get("classes")
    return get_config_task(cfg).from_settings(output_names, {}) if output_names else None


def _remove_trained_validation_samples(
    split: DataSplit, checkpoint: Checkpoint, logger: logging.Logger
) -> None:
    """Remove the samples that `checkpoint` was trained on from `split["val"]`, unless all match.

    Such data leakage would inflate the initial weights' score, and bias the selection of best.pth.
    """
    trained_digests = {sample.digest for sample in checkpoint.find_trained_samples(split["val"])}
    held_out_samples = [sample for sample in split["val"] if sample.digest not in trained_digests]
    if not held_out_samples:
        logger.warning(
            "The starting weights have seen every validation image, so that score is inflated."
        )
    elif len(held_out_samples) < len(split["val"]):
        logger.warning(
            f"Not validating on {len(split['val']) - len(held_out_samples)} images that the "
            "starting weights have seen."
        )
        split["val"] = held_out_samples


def _is_first_save_interrupted(run: RunDirectory) -> bool:
    """Return whether `run`, which has no last.pth, was killed while saving its first epoch.

    Restarting such a run regenerates all of its files.
    """
    if run.best.is_file():
        return len(Checkpoint.from_file(run.best).meta.get("history", [])) == 1
    return is_generated_config(run.config)  # A CheckpointHook writes its file before last.pth.
