"""Timing of several workloads in alternation, each in its own process."""

import multiprocessing
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path

from enformer_mm.files.parallel import get_cpu_count

type WorkloadFactory = Callable[[], Callable[[], object]]


def benchmark_workloads(
    factories: Mapping[str, WorkloadFactory], rounds: int, warm_up: int = 2
) -> dict[str, tuple[float, float]]:
    """Return each workload's median time in seconds and peak RSS increase in MiB, keyed by name.

    Each of `factories` is picklable and returns the callable to time. The workloads run interleaved
    for `rounds` rounds, in separate processes, which isolates their allocators and threads.
    """
    context, pipes = multiprocessing.get_context("spawn"), {}
    with ExitStack() as exit_stack:
        for name, factory in factories.items():
            pipes[name], child_pipe = context.Pipe()
            process = context.Process(target=_serve_requests, args=(factory, child_pipe))
            process.start()  # Not as a daemon, which could have no loader workers.
            exit_stack.callback(process.kill)
            child_pipe.close()
        for pipe in pipes.values():
            pipe.recv()
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in pipes}
        for _ in range(warm_up + rounds):
            for name, pipe in pipes.items():
                pipe.send(True)
                results[name].append(pipe.recv())
                time.sleep(0.05)  # Lets its threads stop spinning.
    return {
        name: (statistics.median(s for s, _ in samples[warm_up:]), samples[-1][1])
        for name, samples in results.items()
    }


def describe_hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {get_cpu_count()} cores"


def _serve_requests(factory: WorkloadFactory, pipe: Connection) -> None:
    workload = factory()
    initial_peak_mib = _read_peak_mib()
    pipe.send(None)
    while pipe.recv():
        start_time = time.perf_counter()
        workload()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        pipe.send((time.perf_counter() - start_time, _read_peak_mib() - initial_peak_mib))


def _read_peak_mib() -> float:
    """Return this process's peak RSS in MiB, on Linux.

    `getrusage` is not used, because its value includes the parent process's peak RSS.
    """
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
