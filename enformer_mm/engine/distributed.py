"""Device selection and distributed initialization: NCCL on GPUs, gloo on CPUs."""

import logging
import os
import subprocess
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from mmengine import dist
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from timm.layers import convert_sync_batchnorm
from torch import nn

from enformer_mm.engine.process_group import GPU_OFFSET_VARIABLE, ProcessGroup
from enformer_mm.errors import UserError

_log = logging.getLogger(__name__)


def choose_device(name: str | None = None) -> torch.device:
    """Return the device `name`. The default is this process's GPU if any exists, else the CPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    device_type, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if device_type != "cuda" or not (index or "0").isdigit():
        raise UserError(f"--device {name}: use cpu, cuda or cuda:N.")
    gpu_count = torch.cuda.device_count()
    if index:
        gpu_index = int(index) + int(os.environ.get(GPU_OFFSET_VARIABLE, 0))
    else:  # Slurm may expose only one GPU to each task.
        gpu_index = int(os.environ.get("LOCAL_RANK", 0)) % max(gpu_count, 1)
    if gpu_index >= gpu_count:
        raise UserError(
            f"GPU {gpu_index} is needed, but torch sees {gpu_count} GPUs. "
            "Use fewer processes, or --device cpu."
        )
    return torch.device("cuda", gpu_index)


class DistributedProcessGroup(ProcessGroup):
    """The default `torch.distributed` process group."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_dist_info()

    def run_on_main[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0, and broadcast its result or its `UserError`."""
        return run_on_main_process(function)

    def gather_all[Result](self, value: Result) -> list[Result]:
        """Return every process's `value`, ordered by rank."""
        return dist.all_gather_object(value)


def init_distributed(device_name: str | None, launcher: str | None) -> str:
    """Initialize the process group for `device_name` and `launcher` from environment variables.

    Return mmengine's launcher name: "pytorch" if distributed, and "none" otherwise.
    mmengine's `init_dist` is not used, because it requires a GPU.
    """
    if launcher == "slurm":
        _export_slurm_variables()
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_distributed():
        if device.type == "cuda":
            _require_gpu_per_process(device_name)
        backend = "nccl" if device.type == "cuda" else "gloo"
        # The timeout is long because other ranks wait while rank 0 scans the whole dataset.
        torch.distributed.init_process_group(backend, timeout=timedelta(hours=1))
    return "pytorch" if dist.is_distributed() else "none"


def run_on_main_process[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0, and broadcast its result or its `UserError`."""
    result_and_error: list[Any] = [None, None]
    if dist.is_main_process():
        try:
            result_and_error[0] = function()
        except UserError as error:
            result_and_error[1] = error
    dist.broadcast_object_list(result_and_error)
    if result_and_error[1]:
        raise result_and_error[1]
    return result_and_error[0]


def wrap_model_in_ddp(model: nn.Module, device: torch.device, cfg: Any) -> nn.Module:
    """Return `model`, which is on `device`, wrapped in DDP if a process group is initialized."""
    on_gpus = device.type == "cuda" and dist.is_distributed()
    if not on_gpus:
        model = revert_sync_batchnorm(model)
    if not dist.is_distributed():
        return model
    if cfg.get("sync_bn") and on_gpus:
        model = convert_sync_batchnorm(model)  # mmengine's drops timm's fused activations.
    elif cfg.get("sync_bn") and dist.is_main_process():
        _log.warning("sync_bn needs GPUs. On CPUs, each process normalizes its local batch.")
    return MMDistributedDataParallel(
        model,
        device_ids=[device.index] if on_gpus else None,
        broadcast_buffers=False,
        find_unused_parameters=cfg.get("find_unused_parameters", False),
    )


def _require_gpu_per_process(device_name: str | None) -> None:
    """Raise a `UserError` if `device_name` or the process count makes processes share a GPU.

    NCCL's error message for this case does not identify the cause.
    """
    process_count, gpu_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if process_count > gpu_count:
        raise UserError(
            f"This node has {process_count} processes for {gpu_count} GPUs. Start fewer."
        )
    if process_count > 1 and ":" in (device_name or "") and GPU_OFFSET_VARIABLE not in os.environ:
        raise UserError(f"--device {device_name} would put every process on one GPU. Use cuda.")


def _export_slurm_variables() -> None:
    """Set the `torch.distributed` environment variables from the `SLURM_*` variables."""
    if "SLURM_PROCID" not in os.environ:
        raise UserError("--launcher slurm works under srun. See tools/slurm_train.sh.")
    for variable, slurm_suffix in (
        ("RANK", "PROCID"),
        ("WORLD_SIZE", "NTASKS"),
        ("LOCAL_RANK", "LOCALID"),
    ):
        os.environ[variable] = os.environ[f"SLURM_{slurm_suffix}"]
    if "MASTER_ADDR" not in os.environ:
        command = ["scontrol", "show", "hostname", os.environ["SLURM_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    os.environ.setdefault("MASTER_PORT", "29500")
