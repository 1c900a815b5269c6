"""Asynchronous transfer of a batch to the device, as two uint8 tensors.

Upstream, each image and each int64 mask is copied separately and synchronously.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook
from mmengine.registry import FUNCTIONS
from mmengine.structures import PixelData
from torch import Tensor

_MASK_FIELD, _LABEL_FIELD = "gt_sem_seg", "gt_label"


@FUNCTIONS.register_module()
def collate_stacked(samples: Sequence[Any], with_labels: bool = False) -> Any:
    """Collate `samples` as `pseudo_collate` does, and stack tensors of equal shape and dtype.

    Args:
        samples: Packed samples, each with `inputs` of shape (C, H, W) and `data_samples`.
        with_labels: Whether to move the labels from the data samples into one tensor.
            `BatchToDeviceHook` restores the per-sample labels.

    Returns:
        The batch, with `inputs` of shape (N, C, H, W) and, with `with_labels`, `gt_sem_seg` of
        shape (N, 1, H, W) or `gt_label` of shape (N, 1). Tensors of unequal shapes are not stacked.
    """
    batch = pseudo_collate(samples)
    if not (isinstance(batch, dict) and _can_stack_tensors(batch.get("inputs", ()))):
        return batch
    batch["inputs"] = torch.stack(batch["inputs"])
    data_samples = batch.get("data_samples", ())
    for field in (_MASK_FIELD, _LABEL_FIELD) if with_labels else ():
        labels = [data_sample.get(field) for data_sample in data_samples]
        labels = [value.data if isinstance(value, PixelData) else value for value in labels]
        if _can_stack_tensors(labels) and labels[0].dtype == torch.int64:
            stacked_labels = torch.stack(labels)
            uint8_labels = stacked_labels.to(torch.uint8)
            batch[field] = (
                uint8_labels if torch.equal(uint8_labels.long(), stacked_labels) else stacked_labels
            )
            for data_sample in data_samples:
                delattr(data_sample, field)
    return batch


class BatchToDeviceHook(Hook):
    """A hook that copies a batch to the device asynchronously and restores per-sample labels.

    It runs before all other hooks.
    """

    priority = "HIGHEST"

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if not (isinstance(data_batch, dict) and isinstance(data_batch.get("inputs"), Tensor)):
            return
        data_batch["inputs"] = data_batch["inputs"].to(runner.device, non_blocking=True)
        for field in data_batch.keys() & {_MASK_FIELD, _LABEL_FIELD}:
            labels = data_batch.pop(field).to(runner.device, non_blocking=True).long()
            for data_sample, value in zip(data_batch["data_samples"], labels, strict=True):
                setattr(
                    data_sample, field, PixelData(data=value) if field == _MASK_FIELD else value
                )


def _can_stack_tensors(values: Sequence[Any]) -> bool:
    signatures = {
        (value.shape, value.dtype) if isinstance(value, Tensor) else None for value in values
    }
    return len(signatures) == 1 and None not in signatures
