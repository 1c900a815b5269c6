"""Launching of training or testing processes, on one node or on several."""

import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from enformer_mm.engine.process_group import GPU_OFFSET_VARIABLE, LaunchOptions, ProcessGroup
from enformer_mm.errors import UserError
from enformer_mm.files.parallel import get_cpu_count
from enformer_mm.process import configure_cli_process, suppress_library_side_effects

_PEER_FAILURE_KEYWORDS = ("gloo", "nccl", "connection")


def launch_job[Result](job: Callable[[], Result], options: LaunchOptions) -> Result:
    """Run `job` in each process that `options` specifies, and return local rank 0's result.

    A failure in one process terminates all processes.
    NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT configure multi-node runs. Under torchrun or
    srun, no process is spawned.
    """
    process_count, node_count = options.fit_to_gpus().processes, int(os.environ.get("NNODES", 1))
    if "RANK" in os.environ or process_count * node_count == 1:
        return _run_job(job)
    import torch.multiprocessing as mp

    port = (
        os.environ.get("MASTER_PORT")
        or os.environ.get("PORT")
        or (29500 if node_count > 1 else _find_free_port())
    )
    environment = {
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", "127.0.0.1"),
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(process_count * node_count),
        "LOCAL_WORLD_SIZE": str(process_count),
    }
    first_rank = process_count * int(os.environ.get("NODE_RANK", 0))
    result_queue = mp.get_context("spawn").SimpleQueue()
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    with _prepare_child_processes(thread_count=max(get_cpu_count() // process_count, 1)):
        context = mp.start_processes(
            _run_worker, (first_rank, environment, result_queue, job), process_count, join=False
        )
    try:
        # A large result fills the pipe, so it is read before its sender is joined.
        while result_queue.empty() and not context.join(timeout=0.2):
            pass
        if isinstance(result_or_error := result_queue.get(), Exception):
            raise result_or_error
        while not context.join():
            pass
        return result_or_error
    except mp.ProcessExitedException as error:
        if not result_queue.empty():
            raise result_queue.get() from None
        raise UserError(
            f"Process {first_rank + error.error_index} died "
            f"({error.signal_name or error.exit_code}), perhaps for lack of memory, and the others "
            "were stopped. Continue a training run with --resume."
        ) from None
    finally:
        for process in context.processes:
            process.kill()


def init_process_group(options: LaunchOptions) -> ProcessGroup:
    """Return the process group for `options`, without importing torch for a single process."""
    if options.launcher != "slurm" and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return ProcessGroup()
    from enformer_mm.engine.distributed import DistributedProcessGroup, init_distributed

    init_distributed(options.device, options.launcher)
    return DistributedProcessGroup()


@contextmanager
def _prepare_child_processes(thread_count: int) -> Iterator[None]:
    """Default spawned processes to `thread_count` threads, and prevent their `__main__` import."""
    added_variables = {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} - os.environ.keys()
    os.environ.update(dict.fromkeys(added_variables, str(thread_count)))
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module
        for variable in added_variables:
            del os.environ[variable]


def _run_worker(
    local_rank: int,
    first_rank: int,
    environment: dict[str, str],
    result_queue: Any,
    job: Callable[[], Any],
) -> None:
    """Run `job` in a spawned process, and put its result or its user error on `result_queue`."""
    # torch sends SIGINT when the launcher exits. Terminate at once, even if a shell ignores it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.update(environment, RANK=str(first_rank + local_rank), LOCAL_RANK=str(local_rank))
    os.environ[GPU_OFFSET_VARIABLE] = str(local_rank)
    configure_cli_process()
    try:
        with suppress_library_side_effects():
            result = _run_job(job)
        if local_rank == 0:
            result_queue.put(result)
    except (UserError, OSError) as error:
        result_queue.put(error)
        sys.exit(1)
    except RuntimeError as error:
        if not any(keyword in str(error).lower() for keyword in _PEER_FAILURE_KEYWORDS):
            raise
        cause = str(error).partition("\n")[0]
        result_queue.put(
            UserError(
                "Another process died or cannot be reached. Continue a training run with "
                f"--resume.\n({cause})"
            )
        )
        sys.exit(1)


def _run_job[Result](job: Callable[[], Result]) -> Result:
    """Return the result of `job`, and destroy the process group if `job` initialized one."""
    dist = sys.modules.get("torch.distributed")
    was_initialized = dist and dist.is_initialized()
    result = job()
    dist = sys.modules.get("torch.distributed")
    # gloo's threads can abort the interpreter if they are still running at its exit.
    if dist and dist.is_initialized() and not was_initialized:
        gc.collect()  # The threads run as long as a DDP model references the group.
        dist.barrier()
        dist.destroy_process_group()
    return result


def _find_free_port() -> int:
    with socket.socket() as temporary_socket:
        temporary_socket.bind(("127.0.0.1", 0))
        return temporary_socket.getsockname()[1]
