"""The hooks that `EnformerRunner` adds to every training run."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from mmengine import dist
from mmengine.hooks import Hook

from enformer_mm.checkpoints.checkpoint import Checkpoint, write_checkpoint
from enformer_mm.engine.distributed import run_on_main_process
from enformer_mm.engine.runtime_info import make_divergence_error
from enformer_mm.errors import UserError
from enformer_mm.files.parallel import show_progress
from enformer_mm.nested import map_nodes
from enformer_mm.postprocessing.detection import OperatingPoint
from enformer_mm.report.figures import draw_curves
from enformer_mm.tasks.evaluator_settings import is_calibration_enabled


class StepSeedHook(Hook):
    """A hook that seeds each training step, and keeps frozen encoders in eval mode."""

    priority = "HIGH"

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        entropy = [runner.seed, runner.iter, dist.get_rank()]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        if batch_idx == 0 and runner.frozen_encoders is not None:
            runner.frozen_encoders.eval()


class NotebookProgressHook(Hook):
    """A hook that shows one progress bar for the whole run."""

    def before_train(self, runner: Any) -> None:
        steps = range(runner.iter, runner.max_iters)
        self._progress_bar = iter(show_progress(steps, "Training", len(steps)))

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        next(self._progress_bar, None)

    def after_train(self, runner: Any) -> None:
        next(self._progress_bar, None)


class RunCheckpointHook(Hook):
    """A hook that writes best.pth, last.pth and curves.png after each epoch and its validation.

    A background thread writes a copy of the state while the next epoch runs.

    Args:
        best_metric: The validation metric that selects best.pth. Higher is better.
        best_from: The first epoch that is eligible for best.pth. Earlier epochs are eligible only
            until an epoch of at least `best_from` is validated.
    """

    priority = "VERY_LOW"

    def __init__(self, best_metric: str, best_from: float = 0) -> None:
        self.best_metric, self.best_from = best_metric, best_from
        self.history: list[dict[str, float]] = []
        self._discarded_epochs: set[float] = set()
        """Epochs before a resume whose weights were not kept, so they cannot become the best."""
        self._pending_write: Future[None] | None = None

    def wait_for_write(self) -> None:
        """Block until the last epoch's files are written, and re-raise any write error."""
        pending_write, self._pending_write = self._pending_write, None
        if pending_write:
            pending_write.result()

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        if runner.is_resuming:
            self.history = checkpoint["meta"]["history"]
            if runner.directory.best.is_file():
                saved_epoch = Checkpoint.from_file(runner.directory.best).meta["epoch"]
                self._discarded_epochs = {entry["epoch"] for entry in self.history} - {saved_epoch}

    def after_train_epoch(self, runner: Any) -> None:
        loop, epoch = runner.train_loop, runner.epoch + 1
        is_validation_due = epoch >= loop.val_begin and (
            epoch % loop.val_interval == 0 or epoch == loop.max_epochs
        )
        if not (is_validation_due and runner.val_loop):
            self._finish_epoch(runner, epoch, {})

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        if runner.is_training:
            self._finish_epoch(runner, runner.epoch, metrics or {})

    def after_train(self, runner: Any) -> None:
        run_on_main_process(self.wait_for_write)
        if runner.is_resuming:  # The run may have been killed between last.pth and its curves.
            run_on_main_process(
                lambda: draw_curves(self.history, self.best_metric, runner.directory.curves)
            )
        if best_entry := self._find_best_entry():
            first_entry = self.history[0]
            initial_score_text = (
                f"{first_entry[self.best_metric]:.4f} before, " if first_entry["epoch"] == 0 else ""
            )
            runner.logger.info(
                f"Validation {self.best_metric}: {initial_score_text}"
                f"{best_entry[self.best_metric]:.4f} after epoch {best_entry['epoch']}, "
                f"saved as {runner.directory.best}"
            )

    def _find_best_entry(self) -> dict[str, float] | None:
        """Return the eligible history entry with the highest `best_metric`, or None.

        Ties are resolved in favour of the latest epoch.
        """
        candidates = (
            entry
            for entry in reversed(self.history)
            if entry["epoch"] not in self._discarded_epochs
        )
        validated_entries = [entry for entry in candidates if self.best_metric in entry]
        eligible_entries = [
            entry for entry in validated_entries if entry["epoch"] >= self.best_from
        ]
        return max(
            eligible_entries or validated_entries,
            key=lambda entry: entry[self.best_metric],
            default=None,
        )

    def _finish_epoch(self, runner: Any, epoch: int, metrics: dict[str, float]) -> None:
        """Append `epoch` and `metrics` to the history, and start the checkpoint write on rank 0."""
        if metrics and self.best_metric not in metrics:
            raise UserError(f"best_metric={self.best_metric!r} is not among {', '.join(metrics)}.")
        self.history.append({"epoch": epoch, **runner.runtime_info.pop_epoch_means(), **metrics})
        is_best = runner.val_loop is None or self._find_best_entry() is self.history[-1]
        run_on_main_process(lambda: self._submit_checkpoint_write(runner, epoch, metrics, is_best))

    def _submit_checkpoint_write(
        self, runner: Any, epoch: int, metrics: dict[str, float], is_best: bool
    ) -> None:
        """Copy the training state of `runner` at `epoch`, and write it in a background thread.

        The checkpoint stores the operating point in `metrics`. If `is_best` is True, best.pth is
        also written.
        """
        self.wait_for_write()
        contents = runner.get_training_state()
        field_names = {f"polyp/{field.name}": field.name for field in fields(OperatingPoint)}
        operating_point = {
            field_names[key]: value for key, value in metrics.items() if key in field_names
        }
        contents["meta"].update(epoch=epoch, history=self.history, operating_point=operating_point)
        contents["meta"]["calibrated"] = bool(operating_point) and is_calibration_enabled(
            runner.cfg.get("val_evaluator")
        )
        writer = ThreadPoolExecutor(1)
        self._pending_write = writer.submit(
            self._write_files, runner, map_nodes(_copy_tensor_to_cpu, contents), is_best
        )
        writer.shutdown(wait=False)

    def _write_files(self, runner: Any, contents: dict[str, Any], is_best: bool) -> None:
        if not all(weight.isfinite().all() for weight in contents["state_dict"].values()):
            raise make_divergence_error(
                runner, contents["meta"]["iter"], "some weights are not finite"
            )
        # In this order, a run killed in between repeats the epoch and writes the same best.pth.
        if is_best:
            write_checkpoint(
                runner.directory.best, {key: contents[key] for key in ("meta", "state_dict")}
            )
        write_checkpoint(runner.directory.last, contents)
        draw_curves(contents["meta"]["history"], self.best_metric, runner.directory.curves)


def _copy_tensor_to_cpu(node: Any) -> Any:
    """Return a CPU copy of `node` if it is a tensor, and `node` unchanged otherwise.

    Later optimizer steps cannot modify the copy.
    """
    return node.detach().to("cpu", copy=True) if isinstance(node, torch.Tensor) else node
