"""Resolution of the arguments of `train` into the config of a new, fine-tuned or resumed run."""

import copy
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from mmengine.config import Config

from enformer_mm.checkpoints.model import ModelName, PortableModel, open_model
from enformer_mm.checkpoints.runs import RunDirectory, is_generated_config
from enformer_mm.checkpoints.stored_config import load_run_config, remove_ignored_settings
from enformer_mm.components.network import load_network
from enformer_mm.configuration.dataset_options import override_dataset_options
from enformer_mm.configuration.loading import load_config
from enformer_mm.configuration.lookup import get_dataset_configs
from enformer_mm.configuration.options import PathName
from enformer_mm.configuration.overrides import ConfigOverrides, disable_staged_training
from enformer_mm.configuration.validation import require_no_unused_keys, validate_training_config
from enformer_mm.engine.memory import is_memory_insufficient
from enformer_mm.engine.process_group import LaunchOptions
from enformer_mm.engine.run_changes import ComparisonMode, require_unchanged_run
from enformer_mm.engine.run_setup import uses_table_dataset
from enformer_mm.errors import UserError
from enformer_mm.files.outputs import hash_value, require_outside
from enformer_mm.tasks.evaluator_settings import iter_polyp_metrics
from enformer_mm.validation import drop_none_values

FINETUNE_EPOCHS = 10
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedTrainingConfig:
    """A final, validated training config, and the launch options of its processes."""

    cfg: Config
    launch_options: LaunchOptions


def resolve_training_config(
    config: PathName | None,
    start_from: ModelName | None,
    work_dir: PathName | None,
    overrides: ConfigOverrides,
    launch_options: LaunchOptions,
    *,
    resume: bool,
) -> ResolvedTrainingConfig:
    """Return the final config of a training run, validated, with its launch options.

    All run settings are resolved here, except the class names, which the runner reads from the
    training data.

    Args:
        config: A config file, or the name of a shipped config.
        start_from: The name or path of a model to fine-tune, as an alternative to `config`.
        work_dir: The run directory. By default it is derived from `config` or `start_from`.
        overrides: The config overrides from the options of `train`, which are applied last.
        launch_options: The requested device, process count and launcher.
        resume: Whether to resume an existing run in `work_dir` with its saved config.
    """
    if not (config or start_from or (resume and work_dir)):
        raise UserError(
            "Name a CONFIG to train, a model to tune with --from, or --resume with --work-dir."
        )
    file_cfg = _load_config_file(config) if config else None
    if file_cfg and file_cfg.get("resume"):
        if file_cfg.get("load_from"):
            raise UserError(
                f"{file_cfg.filename}: resume=True with load_from is not supported, because a run "
                "resumes from its last.pth. Remove resume to start from the load_from weights."
            )
        resume = True
    run = RunDirectory(Path(work_dir or _get_default_work_dir(file_cfg, start_from)).expanduser())
    if not resume:
        run.require_no_checkpoints()
    if resume and run.config.is_file() and (run.has_checkpoints or not (config or start_from)):
        cfg = _build_resumed_config(run, file_cfg, overrides)
    elif file_cfg and not start_from:
        cfg = overrides.override_config(file_cfg)
    elif start_from:
        cfg = build_new_config(config, start_from, overrides)
    else:
        raise UserError(
            f"{run.path}: holds no run to resume. If it was stopped before it wrote config.py, "
            "repeat the original command."
        )
    cfg.update(work_dir=str(run.path), resume=resume)
    validate_training_config(cfg)
    dataset = cfg.train_dataloader.dataset
    require_outside(run.path, dataset.get("data_root"), dataset.get("negatives"))
    launch_options = apply_launch_options(cfg, launch_options)
    if "with_cp" not in cfg.model and is_memory_insufficient(cfg):
        cfg.model.with_cp = True
        if _is_first_launcher():
            _log.warning("A step would not fit in this machine's memory: model.with_cp is on.")
    return ResolvedTrainingConfig(cfg, launch_options)


def build_new_config(
    config: PathName | None, start_from: ModelName | None, overrides: ConfigOverrides
) -> Config:
    """Return the config of a new run from `config` or `start_from`, with `overrides` applied."""
    if config and not start_from:
        return overrides.override_config(_load_config_file(config))
    if start_from and not config:
        return overrides.override_config(_build_finetuning_config(start_from, overrides))
    raise UserError("Give either CONFIG or --from MODEL: a model includes its config.")


def apply_launch_options(cfg: Config, requested_options: LaunchOptions) -> LaunchOptions:
    """Set the device and launcher in `cfg`; return `requested_options` limited to the GPU count.

    If the process count is reduced, the total batch size is preserved.
    """
    cfg.update(
        drop_none_values(device=requested_options.device), launcher=requested_options.launcher
    )
    effective_options = requested_options.fit_to_gpus()
    # An upstream config specifies the batch size per process.
    if effective_options != requested_options and not cfg.get("total_batch_size"):
        batches_per_step = requested_options.processes * cfg.optim_wrapper.get(
            "accumulative_counts", 1
        )
        cfg.total_batch_size = cfg.train_dataloader.pop("batch_size") * batches_per_step
    return effective_options


def _load_config_file(name: PathName) -> Config:
    """Return the config `name`, prepared for a new run.

    A generated config has its stored classes removed. A user-written config is checked for
    unused keys, and its hash is stored as `origin`.
    """
    cfg = load_config(Path(name))
    if is_generated_config(Path(name)):
        _drop_stored_classes(cfg)
    else:
        require_no_unused_keys(cfg)
        cfg.origin = hash_value(cfg.to_dict())
    return cfg


def _build_finetuning_config(start_from: ModelName, overrides: ConfigOverrides) -> Config:
    """Return the config of `start_from`, modified to fine-tune for `FINETUNE_EPOCHS` epochs."""
    model = open_model(start_from).require_trained_model("--from")
    cfg = remove_ignored_settings(copy.deepcopy(model.config), model.config_path)
    if isinstance(model, PortableModel):
        load_network(model)  # Limits what an untrusted config allocates; the runner does not.
    override_dataset_options(get_dataset_configs(cfg), overrides.dataset, is_run_config=True)
    _drop_stored_classes(cfg)
    disable_staged_training(cfg)
    cfg.update(load_from=str(model.path.absolute()), finetune=True, freeze_encoders=False)
    cfg.best_after = 0
    cfg.pop("initial_weight_share", None)
    # An operating point that was chosen for the initial weights does not apply to the new ones.
    for metric in iter_polyp_metrics(cfg.get("test_evaluator")):
        for key in model.info.task.settings:
            metric.pop(key, None)
    cfg.train_cfg.update(max_epochs=FINETUNE_EPOCHS, val_interval=1)
    cfg.train_dataloader.get("sampler", {}).pop("max_steps", None)
    # An EMA whose momentum suits a long schedule would lag the weights during a short one.
    cfg.custom_hooks = [hook for hook in cfg.get("custom_hooks") or [] if hook["type"] != "EMAHook"]
    if not cfg.name.endswith("_tuned"):
        cfg.name += "_tuned"
        cfg.optim_wrapper.optimizer.lr /= 2
    return cfg


def _build_resumed_config(
    run: RunDirectory, file_cfg: Config | None, overrides: ConfigOverrides
) -> Config:
    """Return the saved config of `run` with `overrides` applied.

    Raise a `UserError` if `file_cfg` is given and differs from the saved config.
    """
    cfg = overrides.override_config(load_run_config(run))
    if file_cfg and file_cfg.name != cfg.name:
        raise UserError(
            f"{run.path} is a run of {cfg.name}, not of {file_cfg.name}. Name another directory."
        )
    if file_cfg and cfg.get("origin") not in (None, file_cfg.get("origin")):
        require_unchanged_run(
            run, overrides.override_config(file_cfg), ComparisonMode.CONFIG_FILE, saved=cfg
        )
    _log.info(f"Resuming with the settings in {run.config}")
    return cfg


def _get_default_work_dir(file_cfg: Config | None, start_from: ModelName | None) -> str:
    if file_cfg:
        return file_cfg.get("work_dir") or f"work_dirs/{file_cfg.name}"
    return f"work_dirs/{open_model(start_from or '.').label}_tuned"


def _drop_stored_classes(cfg: Config) -> None:
    """Remove `metainfo` from the table datasets of `cfg`, so classes are inferred from the data."""
    for dataset in get_dataset_configs(cfg) if uses_table_dataset(cfg) else ():
        dataset.pop("metainfo", None)


def _is_first_launcher() -> bool:
    """Return whether this process is, or will start, rank 0. No process group exists yet."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "SLURM_PROCID", "NODE_RANK"))
