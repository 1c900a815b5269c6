"""Resolution of the `precision` setting for each device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch.backends import cudnn

from enformer_mm.errors import UserError

PRECISIONS = ("auto", "float32", "mixed")


def uses_mixed_precision(precision: str, device: torch.device) -> bool:
    """Return whether `precision` enables autocast on `device`.

    'auto' enables autocast only on CUDA; 'mixed' also enables it on CPUs with native bfloat16.
    """
    if precision not in PRECISIONS:
        raise UserError(f"precision={precision!r} must be one of {', '.join(PRECISIONS)}.")
    if device.type == "cuda":
        return precision != "float32"
    return precision == "mixed" and torch.cpu._is_avx512_bf16_supported()


def get_autocast_dtype(device: torch.device) -> torch.dtype:
    """Return float16 if `device` is a GPU with compute capability below 8.0, else bfloat16."""
    is_before_ampere = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if is_before_ampere else torch.bfloat16


@contextmanager
def disable_tf32(enabled: bool = True) -> Iterator[None]:
    """Disable TF32 in cuDNN within the block, if `enabled`.

    By default, cuDNN rounds the inputs of a float32 convolution to a 10-bit mantissa.
    """
    with ExitStack() as stack:
        # Reading `allow_tf32` raises if the caller has used the newer `fp32_precision` settings.
        with suppress(RuntimeError):
            if enabled and cudnn.allow_tf32:
                stack.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        yield
