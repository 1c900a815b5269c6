"""Restoration of the process-wide state that a runner modifies."""

import multiprocessing
import os
import random
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.registry import DefaultScope
from torch.backends import cudnn


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore the RNG states, OpenCV thread count, cuDNN flags, environment and scope on exit.

    The multiprocessing start method and the deterministic mode are restored on exit too.
    """
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        for flag in ("benchmark", "deterministic"):
            stack.callback(setattr, cudnn, flag, getattr(cudnn, flag))
        stack.callback(
            torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled()
        )
        start_method = multiprocessing.get_start_method(allow_none=True)
        stack.callback(multiprocessing.set_start_method, start_method, force=True)
        stack.callback(_restore_mapping, os.environ, dict(os.environ))
        stack.callback(
            _restore_mapping, DefaultScope._instance_dict, dict(DefaultScope._instance_dict)
        )
        yield


def _restore_mapping(mapping: MutableMapping[str, Any], snapshot: dict[str, Any]) -> None:
    for key in mapping.keys() - snapshot.keys():
        del mapping[key]
    mapping.update(snapshot)
