"""A buffer pool for large CPU tensors.

By default the C library returns large allocations to the kernel, and the page faults on the next
frame take longer than the convolution that fills the tensor.
"""

import math
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

_POOLED_SIZES = range(2**22, 2**26)
"""The byte counts to pool. The C library retains smaller blocks; larger ones would waste RAM."""
_free_buffers: dict[int, deque[np.ndarray]] = {}


def allocate_pooled(template: Tensor, *shape: int) -> Tensor:
    """Return `template.new_empty(shape)`, backed by a pooled buffer.

    The buffer returns to the pool when its last view is garbage-collected.
    """
    byte_count = math.prod(shape) * template.element_size()
    if byte_count not in _POOLED_SIZES:
        return template.new_empty(shape)
    free_list = _free_buffers.setdefault(byte_count.bit_length(), deque(maxlen=4))
    try:
        buffer = free_list.pop()
    except IndexError:
        buffer = torch.empty(2 ** byte_count.bit_length(), dtype=torch.uint8).numpy()
    view = buffer[:byte_count]
    weakref.finalize(view, free_list.append, buffer)
    return torch.from_numpy(view).view(template.dtype).view(shape)


def raise_mmap_threshold() -> None:
    """Raise glibc's mmap threshold, so that it retains the memory of torch's freed feature maps.

    glibc retains up to twice the largest freed block under 32 MiB. The block allocated here is
    never written, so it commits no physical memory.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8)
