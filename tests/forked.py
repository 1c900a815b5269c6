"""Python subprocesses that start quickly, by forking a server that has already imported torch.

The server imports only third-party modules that this package does not patch, so each process still
imports and patches OpenMMLab's plugins in the order that a fresh interpreter would.
"""

import multiprocessing
import os
import resource
import runpy
import signal
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

TIMEOUT_SECONDS = 600
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("torch", "torch._dynamo", "torchvision", "timm", "cv2", "matplotlib.pyplot"),
        *("scipy.ndimage", "scipy.stats", "mmengine.runner", "mmcv.cnn"),
    ]
)


class ForkedProcess:
    """A process equivalent to `python ARGUMENTS`, in a new session and killed on context exit.

    Args:
        arguments: A script and its arguments, or "-c" and source code.
        cwd: The working directory.
        max_file_size: A limit in bytes on each file that the process writes.
        variables: Additional environment variables.
    """

    def __init__(self, *arguments, cwd=".", max_file_size=None, **variables):
        self._log_directory = tempfile.TemporaryDirectory()
        self._log_paths = [Path(self._log_directory.name, name) for name in ("stdout", "stderr")]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        environment.update({name: str(value) for name, value in variables.items()})
        argv = list(map(str, arguments))
        self._process = _CONTEXT.Process(
            target=_run_program, args=(argv, cwd, environment, max_file_size, self._log_paths)
        )
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.is_running():
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.kill()
        self._log_directory.cleanup()

    def is_running(self):
        return self._process.is_alive()

    def wait_for_exit(self):
        """Wait for the process to exit, and return (exit code, stdout, stderr)."""
        self._process.join(TIMEOUT_SECONDS)
        assert not self.is_running(), "timed out"
        return self._process.exitcode, *(path.read_text() for path in self._log_paths)


def run_forked(*arguments, **options):
    """Run `arguments` in a `ForkedProcess`, assert exit code 0, and return its stdout."""
    with ForkedProcess(*arguments, **options) as process:
        exit_code, stdout, stderr = process.wait_for_exit()
    assert exit_code == 0, stderr
    return stdout


def _run_program(argv, cwd, environment, max_file_size, log_paths):
    import torch

    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Shells ignore it in background jobs.
    for descriptor, path in enumerate(log_paths, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    if max_file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    torch.set_num_threads(1)
    # The ranks of a multi-process job are forked too. test_launchers.py covers spawned ones.
    launcher = torch.multiprocessing
    launcher.start_processes = partial(launcher.start_processes, start_method="fork")
    sys.argv = argv
    if argv[0] == "-c":
        exec(argv[1], {"__name__": "__main__"})
    else:
        runpy.run_path(argv[0], run_name="__main__")
