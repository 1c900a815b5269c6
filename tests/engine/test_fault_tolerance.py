"""Recovery of training from killed processes, write errors and divergence. Linux only."""

import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from helpers import REPOSITORY_ROOT, get_cli_error, have_equal_weights, load_checkpoint

if sys.platform != "linux":
    pytest.skip("uses /proc and POSIX signals", allow_module_level=True)

from forked import TIMEOUT_SECONDS, ForkedProcess


def start_training(*arguments, **options):
    return ForkedProcess(REPOSITORY_ROOT / "tools/train.py", *arguments, "--device=cpu", **options)


def wait_until(condition, process):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.is_running(), process.wait_for_exit()[2]
        assert time.monotonic() < deadline
        time.sleep(0.0002)


def wait_for_exit(process):
    """Return the exit code and standard error of `process`, which must print no traceback."""
    exit_code, _, stderr = process.wait_for_exit()
    assert "Traceback" not in stderr, stderr
    return exit_code, stderr


def run_training(*arguments, **options):
    with start_training(*arguments, **options) as process:
        return wait_for_exit(process)


@pytest.mark.parametrize(("process_count", "worker_count"), [(1, 2), (2, 0)])
def test_killed_run_resumes_to_identical_weights(
    tmp_path, synthetic_polyp_dataset, process_count, worker_count
):
    options = [
        *("demo_seg", "--data", synthetic_polyp_dataset, "--processes", process_count),
        *("--epochs=5", "--steps=3", "--size=32", "--cfg-options"),
        f"train_dataloader.num_workers={worker_count}",
        "model.decode_head.dropout_ratio=0.2",
    ]
    reference_run, interrupted_run = tmp_path / "expected", tmp_path / "interrupted"
    assert run_training(*options, "--work-dir", reference_run)[0] == 0

    def is_writing_last_checkpoint():
        return (interrupted_run / "best.pth").exists() and (
            interrupted_run / ".last.pth.partial"
        ).exists()

    # Send SIGKILL between the writes of best.pth and last.pth, then after a random delay.
    for condition, delay in (
        (is_writing_last_checkpoint, 0),
        ((interrupted_run / "curves.png").exists, random.Random(process_count).uniform(0, 0.2)),
    ):
        with start_training(*options, "--work-dir", interrupted_run, "--resume") as process:
            wait_until(condition, process)
            time.sleep(delay)
            os.killpg(process.pid, signal.SIGKILL)
            assert wait_for_exit(process)[0] == -signal.SIGKILL
    assert load_checkpoint(interrupted_run / "last.pth")["meta"]["epoch"] < 5
    assert (
        run_training("--work-dir", interrupted_run, "--resume", "--processes", process_count)[0]
        == 0
    )
    for name in ("last.pth", "best.pth"):
        assert have_equal_weights(reference_run / name, interrupted_run / name)


@pytest.fixture
def resumable_run(tmp_path, seg_run):
    return shutil.copytree(seg_run, tmp_path / "run")


def read_last_epoch(run):
    return load_checkpoint(run / "last.pth")["meta"]["epoch"]


@pytest.mark.parametrize("event", ["Ctrl-C", "dead rank"])
def test_interrupted_run_prints_resume_option(resumable_run, seg_run, event):
    (resumable_run / "curves.png").unlink()
    options = ["--resume", "--work-dir", resumable_run, "--epochs=9999", "--processes=2"]
    with start_training(*options) as process:
        wait_until((resumable_run / "curves.png").exists, process)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        if event == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)
        else:
            os.kill(int(children[-1]), signal.SIGKILL)
        exit_code, stderr = wait_for_exit(process)
    assert exit_code != 0
    assert ("Interrupted" if event == "Ctrl-C" else "died") in stderr
    assert "--resume" in stderr
    assert read_last_epoch(resumable_run) > read_last_epoch(seg_run)


def test_full_disk_leaves_checkpoints_intact(resumable_run, seg_run):
    options = ["--resume", "--work-dir", resumable_run, "--epochs", read_last_epoch(seg_run) + 1]
    exit_code, stderr = run_training(*options, max_file_size=10**6)
    assert exit_code == 1
    assert "Cannot write" in stderr
    assert not list(resumable_run.glob("*.partial"))
    for name in ("last.pth", "best.pth"):
        assert have_equal_weights(seg_run / name, resumable_run / name)


def test_train_rejects_read_only_directory(synthetic_polyp_dataset):
    assert "Cannot write to /proc/run" in get_cli_error(
        "train", "demo_seg", "--data", synthetic_polyp_dataset, "--work-dir", "/proc/run"
    )


def test_non_finite_loss_stops_training(tmp_path, seg_run, synthetic_polyp_dataset):
    options = ["--from", seg_run, "--data", synthetic_polyp_dataset, "--work-dir", tmp_path]
    options += ["--cfg-options", "optim_wrapper.optimizer.lr=1e30"]
    assert "diverged" in get_cli_error("train", *options)
    assert have_equal_weights(seg_run / "best.pth", tmp_path / "last.pth")
