"""Distribution of independent jobs over devices."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import torch

from enformer_mm.engine.launch import launch_job
from enformer_mm.engine.process_group import LaunchOptions

type Job = Callable[[str | None], object]
"""A function of the device name."""


def parse_devices(names: str | None) -> list[str | None]:
    """Return the list of device names in the comma-separated `names`.

    If `names` is None or 'cuda' and there are several GPUs, all GPUs are selected.
    """
    if names in (None, "cuda") and torch.cuda.device_count() > 1:
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [name.strip() for name in names.split(",")] if names else [None]


def run_job_pool(jobs: Sequence[Job], devices: Sequence[str | None]) -> None:
    """Run `jobs` round-robin on `devices`, in one process per device if there are several."""
    if len(devices := devices[: len(jobs)]) > 1:
        launch_job(partial(_run_assigned_jobs, jobs, devices), LaunchOptions("cpu", len(devices)))
    else:
        for job in jobs:
            job(devices[0])


def _run_assigned_jobs(jobs: Sequence[Job], devices: Sequence[str | None]) -> None:
    """Run this worker's round-robin slice of `jobs` on `devices[LOCAL_RANK]`."""
    worker_index = int(os.environ["LOCAL_RANK"])
    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # The workers form no process group.
        del os.environ[variable]
    for job in jobs[worker_index :: len(devices)]:
        job(devices[worker_index])
