"""Launch options and the process group interface. A single process needs no torch."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from enformer_mm.errors import UserError
from enformer_mm.validation import require_integer

GPU_OFFSET_VARIABLE = "ENFORMER_GPU_SHIFT"
"""The environment variable by which a spawned process offsets N in `--device cuda:N`."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaunchOptions:
    """The device, process count and launcher of a job."""

    device: str | None = None
    processes: int = 1
    """The number of processes on this node."""
    launcher: str = "none"

    def __post_init__(self) -> None:
        require_integer("processes", self.processes)
        if self.launcher not in ("none", "pytorch", "slurm"):
            raise UserError(f"launcher={self.launcher!r} must be none, pytorch or slurm.")

    def fit_to_gpus(self) -> LaunchOptions:
        """Return these options with `processes` limited to the GPU count on a standalone node.

        The new process count is a divisor of the requested count, and therefore of every valid
        total batch size.
        """
        is_standalone = "RANK" not in os.environ and int(os.environ.get("NNODES", 1)) == 1
        if self.processes == 1 or self.device == "cpu" or not is_standalone:
            return self
        import torch

        first_index = (self.device or "").partition(":")[2]
        gpu_count = torch.cuda.device_count() - (int(first_index) if first_index.isdigit() else 0)
        if not 0 < gpu_count < self.processes:
            return self
        process_count = max(
            count for count in range(1, gpu_count + 1) if self.processes % count == 0
        )
        _log.warning(
            f"{self.processes} processes were requested, but the GPU count is {gpu_count}: "
            f"running {process_count}, with the same total batch."
        )
        return replace(self, processes=process_count)


class ProcessGroup:
    """A group of one process, and the base class of `DistributedProcessGroup`."""

    rank, size = 0, 1

    def run_on_main[Result](self, function: Callable[[], Result]) -> Result:
        """Return the result of calling `function`. The only process is rank 0."""
        return function()

    def gather_all[Result](self, value: Result) -> list[Result]:
        """Return `[value]`, because the group has one process."""
        return [value]
