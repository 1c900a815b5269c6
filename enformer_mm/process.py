"""Process-wide settings. Commands may change them permanently; imports and API calls may not."""

import atexit
import ctypes
import gc
import logging
import os
import platform
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_is_cli_process = False


def configure_cli_process() -> None:
    """Configure garbage collection and logging for a process that only runs one command."""
    global _is_cli_process
    _is_cli_process = True
    # torch and OpenMMLab create a million long-lived objects, which take a second to traverse.
    gc.set_threshold(20_000)
    atexit.register(_skip_final_garbage_collection)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    logging.getLogger("enformer_mm").setLevel(logging.INFO)
    logging.lastResort.setLevel(logging.INFO)  # type: ignore[union-attr]
    logging.raiseExceptions = False  # A full disk is reported once, not for each line of the log.


def _skip_final_garbage_collection() -> None:
    """Skip garbage collection at exit, unless Triton is loaded and would then report leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def tune_allocator(*, minimize_peak: bool = False) -> None:
    """Configure glibc's allocator to reuse large blocks, in a command's process only.

    By default glibc returns each large tensor's memory to the kernel, so the next allocation incurs
    page faults. If `minimize_peak` is True, blocks of at least 1 MiB are instead released to the
    kernel when freed, which lowers peak memory. The setting is irreversible, so it is not applied
    in a process that calls the Python API.
    """
    if not _is_cli_process or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 2**16 if minimize_peak else 0)
    mallopt(_M_MMAP_THRESHOLD, 2**20)
    mallopt(_M_TRIM_THRESHOLD, 2**17 if minimize_peak else 2**31 - 1)


@contextmanager
def suppress_library_side_effects() -> Iterator[None]:
    """Suppress unactionable library warnings, and restore the `random` state after imports."""
    random_state = random.getstate()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"mm(engine|seg|cv|pretrain)\.|pkg_resources")
        warnings.filterwarnings("ignore", "pkg_resources is deprecated")  # For `mmseg::` bases.
        warnings.filterwarnings("ignore", "Grad strides do not match|IProgress not found")
        warnings.filterwarnings("ignore", category=FutureWarning)
        try:
            yield
        finally:
            random.setstate(random_state)


@contextmanager
def disable_opencv_threads() -> Iterator[None]:
    """Disable OpenCV's threads in the block, for jobs that process one image per core."""
    import cv2

    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)
