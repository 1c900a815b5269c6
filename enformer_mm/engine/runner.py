"""The runner that both plugins train and test with."""

import copy
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import master_only
from mmengine.hooks import SyncBuffersHook
from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from torch import nn

from enformer_mm.acceleration.compilation import compile_for_training
from enformer_mm.acceleration.plan import ExecutionMode, accelerate_network
from enformer_mm.checkpoints.checkpoint import Checkpoint, write_checkpoint
from enformer_mm.checkpoints.runs import RunDirectory
from enformer_mm.checkpoints.stored_config import save_config
from enformer_mm.checkpoints.weights import load_weights
from enformer_mm.components.building import wrap_config_errors
from enformer_mm.components.network import get_network_type
from enformer_mm.configuration.comparison import serialize_recipe
from enformer_mm.configuration.input_size import get_input_size, resolve_input_size
from enformer_mm.configuration.lookup import get_config_task
from enformer_mm.configuration.validation import validate_training_config
from enformer_mm.data.samples import Sample
from enformer_mm.data.table import SampleTable
from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.engine import interpolation, run_setup, schedule  # noqa: F401 - registers OneCycle
from enformer_mm.engine.averaging import configure_ema_hook
from enformer_mm.engine.batches import BatchToDeviceHook
from enformer_mm.engine.checkpoint_hook import CheckpointStateHook, configure_checkpoint_hook
from enformer_mm.engine.console import filter_console_output
from enformer_mm.engine.distributed import (
    choose_device,
    init_distributed,
    run_on_main_process,
    wrap_model_in_ddp,
)
from enformer_mm.engine.hooks import NotebookProgressHook, RunCheckpointHook, StepSeedHook
from enformer_mm.engine.loaders import (
    configure_train_loader,
    configure_val_loader,
    configure_workers,
)
from enformer_mm.engine.optim_wrapper import EnformerOptimWrapper, configure_optim_wrapper
from enformer_mm.engine.precision import disable_tf32, uses_mixed_precision
from enformer_mm.engine.run_changes import ComparisonMode, require_unchanged_run
from enformer_mm.engine.runtime_info import DeferredRuntimeInfoHook
from enformer_mm.files.atomic import require_writable

_RUNNER_IDS = count()


@RUNNERS.register_module()
class EnformerRunner(Runner):
    """A runner that manages the device, run directory, data split and total batch size.

    It loads checkpoints without executing pickled code. The constructor takes the same arguments as
    mmengine's `Runner`. docs/training.md lists the additional top-level config keys.
    """

    _train_dataloader: Any
    _val_dataloader: Any
    _initial_checkpoints: Sequence[Checkpoint] = ()
    """The checkpoints that this run's weights are loaded from."""
    _is_config_validated = False
    _table: SampleTable | None = None
    _recipe: dict[str, str] | None = None
    _false_alarm_warning: str | None = None
    optim_wrapper: Any
    history: list[dict[str, float]]
    is_training = False
    is_resuming = False
    frozen_encoders: nn.Module | None = None
    _image_index = TrainingImageIndex()
    """The images that this run, or a run that its weights come from, trained or validated on."""
    _validation_digests: frozenset[str] = frozenset()
    """Digests of this run's validation images that no initial checkpoint was trained on."""

    @classmethod
    def from_cfg(cls, cfg: Config) -> EnformerRunner:
        """Return a runner built from a copy of `cfg` and configured for the dataset's classes.

        The upstream train.py and test.py pass an unvalidated `cfg`, which `train` validates.
        """
        cfg = Config(copy.deepcopy(cfg.to_dict()), format_python_code=False)
        resolve_input_size(cfg)
        cfg.launcher = init_distributed(cfg.get("device"), cfg.get("launcher"))
        require_writable(Path(cfg.work_dir))
        table = run_setup.configure_data_classes(cfg) if run_setup.uses_table_dataset(cfg) else None
        # mmengine shares a logger among runners with the same name that start in the same second.
        cfg.setdefault("experiment_name", f"{cfg.get('name', 'run')}_{next(_RUNNER_IDS)}")
        with wrap_config_errors():
            runner = super().from_cfg(cfg)
        runner._table = table
        return runner

    @classmethod
    def from_resolved_config(cls, cfg: Config) -> EnformerRunner:
        """Return a runner for `cfg`, which `resolve_training_config` has already validated."""
        runner = cls.from_cfg(cfg)
        runner._is_config_validated = True
        return runner

    @property
    def directory(self) -> RunDirectory:
        """The run directory."""
        return RunDirectory(Path(self.work_dir))

    @property
    def network(self) -> Any:
        """The model, without any wrapper."""
        model = self.model
        while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
            model = model.module
        return model

    def train(self) -> nn.Module:
        """Lock the run directory, attach the data split, train, and return the model."""
        if not self._is_config_validated:
            validate_training_config(self.cfg)
        self._recipe = serialize_recipe(self.cfg)
        self._train_dataloader = configure_train_loader(self._train_dataloader, self.cfg)
        if self._val_dataloader and get_input_size(self.cfg):
            self._val_dataloader = configure_val_loader(self._val_dataloader, self.device)
        self.optim_wrapper = configure_optim_wrapper(
            self.optim_wrapper, self.device, self.is_mixed_precision
        )
        best_from = self.cfg.get("best_after", 0) * self.cfg.train_cfg.max_epochs
        checkpoint_hook = RunCheckpointHook(self.cfg.get("best_metric", "mIoU"), best_from)
        for hook in (
            BatchToDeviceHook(),
            StepSeedHook(),
            SyncBuffersHook(),
            CheckpointStateHook(),
            checkpoint_hook,
        ):
            self.register_hook(hook)
        if "ipykernel" in sys.modules:
            self.register_hook(NotebookProgressHook())
        with ExitStack() as stack:
            stack.callback(self._close_log)
            lock = run_setup.lock_run_directory(self.directory, resume=bool(self.cfg.get("resume")))
            run_on_main_process(lambda: stack.enter_context(lock))
            stack.callback(checkpoint_hook.wait_for_write)  # Runs before the lock is released.
            stack.enter_context(disable_tf32(not self.is_mixed_precision))
            self.is_resuming = self._resume and run_on_main_process(self.directory.last.is_file)
            self._read_initial_checkpoints()
            if run_setup.uses_table_dataset(self.cfg):
                self._attach_split()
            run_on_main_process(lambda: save_config(self.directory, self.cfg))
            self.is_training = True
            model = super().train()
            if self._false_alarm_warning:  # mmengine drops a repeated warning.
                self.logger.info(self._false_alarm_warning)
        self.is_training, self.history = False, checkpoint_hook.history
        return model

    def get_training_state(self) -> dict[str, Any]:
        """Return a checkpoint dict with the metadata, weights, optimizer and scheduler states."""
        meta = {
            "iter": self.iter,
            "seed": self.seed,
            "dataset_meta": self.train_dataloader.dataset.metainfo,
            "input_size": get_input_size(self.cfg),
            **self._image_index.to_json(),
            "validated": sorted(self._validation_digests),
            "recipe": self._recipe,
        }
        contents = {
            "meta": meta,
            "state_dict": self.network.state_dict(),
            "optimizer": self.optim_wrapper.state_dict(),
            "param_schedulers": [
                scheduler.state_dict() for scheduler in self.param_schedulers or []
            ],
        }
        self.call_hook("before_save_checkpoint", checkpoint=contents)
        return contents

    @master_only
    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: Any = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        meta: dict[str, Any] | None = None,
        by_epoch: bool = True,
        backend_args: Any = None,
    ) -> None:
        """Write `out_dir`/`filename` atomically in the format of last.pth, for `CheckpointHook`."""
        contents = self.get_training_state()
        contents["meta"].update({"epoch": self.epoch + by_epoch, **(meta or {})})
        if not save_optimizer:
            del contents["optimizer"]
        if not save_param_scheduler:
            del contents["param_schedulers"]
        write_checkpoint(Path(out_dir, filename), contents)

    def load_or_resume(self) -> None:
        """Restore the training state of a resumed run, or load the `load_from` weights."""
        if self._has_loaded:
            return
        if self.is_resuming:
            self._restore_training_state(self._initial_checkpoints[0])
        elif self._load_from:
            self._load_weights(
                self._initial_checkpoints[0]
                if self._initial_checkpoints
                else Checkpoint.from_file(self._load_from)
            )
            if self.is_training and self.cfg.get("finetune") and self.val_loop:
                self.call_hook("before_train")
                self.val_loop.run()  # The initial weights are the best until an epoch matches them.
        self._initial_checkpoints = []  # Frees their copy of the weights.

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Load the weights in `filename` without executing code; return the checkpoint dict."""
        return self._load_weights(Checkpoint.from_file(filename))

    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        """Restore the weights, optimizer, schedulers and epoch from `filename`."""
        self._restore_training_state(Checkpoint.from_file(filename))

    def _load_weights(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Load the weights of `checkpoint`, adapted to any new classes, and return its contents."""
        if "state_dict" in checkpoint.contents:
            self.call_hook("after_load_checkpoint", checkpoint=checkpoint.contents)
        weights = checkpoint.weights
        is_finetuning = self.is_training and self.cfg.get("finetune") and not self.is_resuming
        if is_finetuning:
            output_names = checkpoint.classes, self.train_dataloader.dataset.metainfo["classes"]
            old_task, new_task = (
                get_config_task(self.cfg).from_settings(names, {}) for names in output_names
            )
            if old_task != new_task:
                self.logger.info("The classes differ, so the last layer is fitted to the new ones.")
                weights = get_network_type(self.cfg)(self.network).transfer_class_weights(
                    weights, old_task, new_task
                )
        load_weights(self.network, weights, checkpoint.path)
        self._has_loaded = True
        return checkpoint.contents

    def _restore_training_state(self, checkpoint: Checkpoint) -> None:
        """Restore the weights, optimizer, schedulers, seed and epoch from `checkpoint`."""
        contents = self._load_weights(checkpoint)
        meta, loop = contents["meta"], self.train_loop
        loop._epoch, loop._iter = meta["epoch"], meta["epoch"] * len(loop.dataloader)
        self._seed = loop.dataloader.sampler.seed = meta["seed"]
        self.optim_wrapper.load_state_dict(contents["optimizer"])
        for scheduler, state in zip(
            self.param_schedulers or [], contents["param_schedulers"], strict=True
        ):
            # These differ if the number of accumulated batches has changed.
            if not scheduler.by_epoch and meta["iter"] != loop.iter:
                state = {**state, "last_step": loop.iter, "_global_step": loop.iter}
            if isinstance(self.optim_wrapper, EnformerOptimWrapper):
                state = self.optim_wrapper.merge_scheduler_state(state)
            scheduler.load_state_dict(state)
        self.logger.info(f"Resuming after epoch {loop.epoch} of {loop.max_epochs}.")

    def wrap_model(self, model_wrapper_cfg: Any, model: nn.Module) -> nn.Module:
        """Return `model` on the device and, for training, accelerated and wrapped for any DDP."""
        self.device = choose_device(self.cfg.get("device"))
        self.is_mixed_precision = uses_mixed_precision(
            self.cfg.get("precision", "auto"), self.device
        )
        model = model.to(self.device)
        if self._train_loop:
            compiled = self._compile_options is not None
            accelerate_network(
                model,
                ExecutionMode.TRAINING,
                self.device,
                mixed=self.is_mixed_precision,
                compiled=compiled,
            )
        if self.cfg.get("freeze_encoders"):
            self.frozen_encoders = get_network_type(self.cfg)(model).encoders.requires_grad_(False)
        if self._train_loop is None:
            return model
        if model_wrapper_cfg:
            return super().wrap_model(model_wrapper_cfg, model)
        return wrap_model_in_ddp(model, self.device, self.cfg)

    def build_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Build a data loader from `dataloader`, with worker defaults for `self.device`."""
        if isinstance(dataloader, dict):
            dataloader = configure_workers(dataloader, self.device)
        with wrap_config_errors():
            return super().build_dataloader(dataloader, *args, **kwargs)

    def build_train_loop(self, loop: Any) -> Any:
        """Return the training loop built from `loop`; raise config errors as `UserError`."""
        with wrap_config_errors():
            return super().build_train_loop(loop)

    def build_val_loop(self, loop: Any) -> Any:
        """Return the validation loop built from `loop`; raise config errors as `UserError`."""
        with wrap_config_errors():
            return super().build_val_loop(loop)

    def build_param_scheduler(self, scheduler: Any) -> Any:
        """Return the schedulers built from `scheduler`; raise config errors as `UserError`."""
        with wrap_config_errors():
            return super().build_param_scheduler(scheduler)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        """Return the wrapper built from `optim_wrapper`; raise config errors as `UserError`."""
        with wrap_config_errors():
            return super().build_optim_wrapper(optim_wrapper)

    def register_default_hooks(self, hooks: Any = None) -> None:
        """Register the default `hooks`, with this runner's checkpoint and runtime info hooks."""
        hooks, self.runtime_info = hooks or {}, DeferredRuntimeInfoHook()
        if priority := (hooks.get("runtime_info") or {}).get("priority"):
            self.runtime_info.priority = priority
        checkpoint = configure_checkpoint_hook(hooks.get("checkpoint"))
        required_hooks = {"checkpoint": checkpoint, "runtime_info": self.runtime_info}
        super().register_default_hooks({**hooks, **required_hooks})

    def register_custom_hooks(self, hooks: Any) -> None:
        """Register the custom `hooks`, with `BatchedMovingAverage` as the `EMAHook` default."""
        super().register_custom_hooks([configure_ema_hook(hook) for hook in hooks])

    def build_logger(self, *args: Any, **kwargs: Any) -> Any:
        """Return mmengine's logger, with boilerplate filtered from its console output."""
        logger = super().build_logger(*args, **kwargs)
        filter_console_output(logger)
        return logger

    def dump_config(self) -> None:
        """Skip mmengine's config dump; `train` saves the config once the directory is locked."""

    def _init_model_weights(self) -> None:
        """Initialize the weights, unless they will be loaded from a checkpoint."""
        if not (self.is_resuming or self._load_from):
            super()._init_model_weights()

    @property
    def _compile_options(self) -> dict[str, Any] | None:
        """The keyword arguments of `torch.compile`, or None if compilation is disabled."""
        options = self.cfg.get("compile")
        return dict(options) if isinstance(options, dict) else {} if options else None

    def _maybe_compile(self, target: str) -> None:
        """Apply the configured compilation or CUDA graph capture if `target` is "train_step"."""
        if target != "train_step":
            return
        supports_graphs = self.device.type == "cuda" and not self.cfg.get(
            "activation_checkpointing"
        )
        use_cuda_graphs = supports_graphs and self.cfg.get("cuda_graphs", False)
        compile_for_training(self.network, self._compile_options, graphs=use_cuda_graphs)
        if self._compile_options is not None:
            self.logger.info("The network is being compiled, so the first steps take minutes.")

    def _register_interpolation(self, checkpoint: Checkpoint, samples: Sequence[Sample]) -> None:
        """Register a `WeightInterpolationHook` if the interpolation coefficient is nonzero.

        A resumed run reads the coefficient from `checkpoint`. A new run selects it from the
        config, `checkpoint` and the training `samples`.
        """
        if self.is_resuming:
            coefficient = interpolation.get_stored_coefficient(checkpoint)
        else:
            coefficient = interpolation.select_interpolation_coefficient(
                self.cfg, checkpoint, samples
            )
        if coefficient:
            self.register_hook(interpolation.WeightInterpolationHook(coefficient))
            self.logger.info(
                f"To limit false alarms, the saved weights are {coefficient:.0%} the initial "
                "ones. For a target other than polyps, start with "
                "--cfg-options initial_weight_share=0."
            )

    def _close_log(self) -> None:
        """Close the log file, which mmengine would keep open until the process exits."""
        for handler in self.logger.handlers:
            handler.close()

    def _read_initial_checkpoints(self) -> None:
        """Read the checkpoints with the initial weights, and check a resumed run's settings."""
        path = self.directory.last if self.is_resuming else self._load_from
        paths = [path] if path else get_network_type(self.cfg).list_initial_checkpoints(self.cfg)
        self._initial_checkpoints = checkpoints = list(map(Checkpoint.from_file, paths))
        if self.is_resuming:
            run_on_main_process(
                lambda: require_unchanged_run(
                    self.directory, self.cfg, ComparisonMode.RESUME, checkpoint=checkpoints[0]
                )
            )
        for checkpoint in checkpoints:
            self._image_index |= checkpoint.training_index

    def _attach_split(self) -> None:
        """Load or create the data split, and pass its samples to the data loader configs."""
        split = run_on_main_process(
            lambda: run_setup.load_or_create_split(
                self.directory, self.cfg, self._table, self._initial_checkpoints, self.logger
            )
        )
        self._false_alarm_warning = run_setup.describe_unmeasured_false_alarms(self.cfg, split)
        if self._false_alarm_warning:
            self.logger.warning(self._false_alarm_warning)
        if self._initial_checkpoints:
            self._register_interpolation(self._initial_checkpoints[0], split["train"])
        self._train_dataloader["dataset"]["dataset"]["samples"] = split["train"]
        if self._val_dataloader:
            self._val_dataloader["dataset"]["samples"] = split["val"]
        trained_digests = {
            sample.digest
            for checkpoint in self._initial_checkpoints
            for sample in checkpoint.find_trained_samples(split["val"])
        }
        self._validation_digests = (
            frozenset(sample.digest for sample in split["val"]) - trained_digests
        )
        self._image_index |= TrainingImageIndex.from_samples(split["train"] + split["val"])
