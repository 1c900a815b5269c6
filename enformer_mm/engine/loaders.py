"""Data loaders whose training samples depend only on the seed and the epoch.

Samples do not depend on the process or loader worker that prepares them, or on resuming.
"""

import math
import os
import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from mmengine import dist
from mmengine.config import Config
from mmengine.dataset import DefaultSampler
from mmengine.registry import DATA_SAMPLERS, DATASETS

from enformer_mm.configuration.runner_settings import is_uniform_sampler
from enformer_mm.errors import UserError
from enformer_mm.files.parallel import get_cpu_count


def configure_train_loader(loader: dict[str, Any], cfg: Config) -> dict[str, Any]:
    """Return the training `loader` config with seeded sampling and the per-process batch size."""
    world_size, accumulation_steps = (
        dist.get_world_size(),
        cfg.optim_wrapper.get("accumulative_counts", 1),
    )
    total_batch_size = (
        cfg.get("total_batch_size") or loader["batch_size"] * world_size * accumulation_steps
    )
    if total_batch_size % (world_size * accumulation_steps):
        raise UserError(
            f"A step's {total_batch_size} images cannot be shared evenly among {world_size} "
            f"processes × {accumulation_steps} accumulated batches. Choose numbers whose product "
            f"divides {total_batch_size}."
        )
    batch_size = total_batch_size // (world_size * accumulation_steps)
    if loader.get("batch_size", batch_size) != batch_size:
        raise UserError(
            f"train_dataloader.batch_size={loader['batch_size']} contradicts "
            f"total_batch_size={total_batch_size}. Set total_batch_size alone, or use "
            "--accumulate to save memory."
        )
    return {
        "collate_fn": {"type": "collate_stacked", "with_labels": True},
        **loader,
        "batch_size": batch_size,
        "sampler": _convert_sampler(loader.get("sampler") or {})
        | {"total_batch_size": total_batch_size},
        "dataset": {"type": "SeededDataset", "dataset": dict(loader["dataset"])},
    }


def _convert_sampler(sampler: dict[str, Any]) -> dict[str, Any]:
    """Return a `StepSampler` or `DelegatingStepSampler` config equivalent to `sampler`."""
    options = dict(sampler)
    length_options: dict[str, Any] = {
        key: options.pop(key) for key in ("repeats", "max_steps") if key in options
    }
    if not is_uniform_sampler(sampler):
        return {"type": "DelegatingStepSampler", "sampler": options, **length_options}
    shuffle_options = {"shuffle": options.get("shuffle", True), "order_seed": options.get("seed")}
    return {"type": "StepSampler", **shuffle_options, **length_options}


def configure_val_loader(loader: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the validation `loader` config with a default `collate_fn` and `batch_size`.

    The batch size depends on `device`. All images must have the same size after resizing.
    """
    batch_size = 16 if device.type == "cuda" else 4
    return {"collate_fn": {"type": "collate_stacked"}, "batch_size": batch_size, **loader}


def configure_workers(loader: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the `loader` config with worker and pinned memory defaults for `device`.

    Workers are enabled by default only on a GPU, to avoid CPU contention with the model.
    """
    on_gpu = device.type == "cuda"
    core_count = get_cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    worker_count = loader.get("num_workers", min(max(core_count - 1, 2), 8) if on_gpu else 0)
    return {
        "pin_memory": on_gpu,
        **loader,
        "num_workers": worker_count,
        "persistent_workers": worker_count > 0 and loader.get("persistent_workers", True),
    }


@DATA_SAMPLERS.register_module()
class StepSampler(DefaultSampler):
    """A sampler of (index, seed) pairs that fill complete optimizer steps, dropping the remainder.

    Args:
        dataset: The dataset to sample from.
        seed: The run's seed.
        total_batch_size: The number of samples in one optimizer step, over all processes.
        repeats: The number of passes over the dataset in one epoch.
        max_steps: The maximum number of steps in one epoch.
        shuffle: Whether to shuffle the indices.
        order_seed: The seed from the sampler config, if any, which overrides `seed`.
    """

    def __init__(
        self,
        dataset: Any,
        seed: int,
        total_batch_size: int,
        repeats: int = 1,
        max_steps: int | None = None,
        shuffle: bool = True,
        order_seed: int | None = None,
    ) -> None:
        super().__init__(dataset, shuffle, seed)
        self.order_seed = order_seed
        step_count = max(self._count_indices() * repeats // total_batch_size, 1)
        self.total_size = min(step_count, max_steps or step_count) * total_batch_size
        self.num_samples = self.total_size // self.world_size

    def __iter__(self) -> Iterator[Any]:
        seed = self.seed if self.order_seed is None else self.order_seed
        rng = np.random.default_rng([seed, self.epoch])
        indices = self._sample_indices(rng)
        sample_seeds = rng.integers(2**32, size=self.total_size)[self.rank :: self.world_size]
        return zip(indices, sample_seeds.tolist(), strict=True)

    def _count_indices(self) -> int:
        """Return the number of indices in one pass over the dataset, summed over all processes."""
        return len(self.dataset)

    def _sample_indices(self, rng: np.random.Generator) -> list[int]:
        """Return this process's `num_samples` indices for the current epoch."""
        dataset_size, generate_indices = (
            len(self.dataset),
            rng.permutation if self.shuffle else np.arange,
        )
        epoch_indices = np.concatenate(
            [generate_indices(dataset_size) for _ in range(0, self.total_size, dataset_size)]
        )
        return epoch_indices[self.rank : self.total_size : self.world_size].tolist()


@DATA_SAMPLERS.register_module()
class DelegatingStepSampler(StepSampler):
    """A `StepSampler` whose indices come from any registered sampler.

    Args:
        dataset: A `SeededDataset`.
        sampler: The config of the delegate sampler, which must yield only this rank's indices, as
            mmengine's samplers do.
        options: Keyword arguments forwarded to `StepSampler`.
    """

    def __init__(self, dataset: Any, sampler: dict[str, Any], **options: Any) -> None:
        self._sampler_config = sampler
        super().__init__(dataset, **options)

    def _build_sampler(self) -> Any:
        """Return a new delegate sampler with the current `seed`, which changes on resume."""
        default_args = {"dataset": self.dataset.dataset, "seed": self.seed}
        return DATA_SAMPLERS.build(self._sampler_config, default_args=default_args)

    def _count_indices(self) -> int:
        lengths = dist.all_gather_object(len(self._build_sampler()))
        if not all(lengths):
            raise UserError(f"train_dataloader.sampler={self._sampler_config} yields no indices.")
        return sum(lengths)

    def _sample_indices(self, rng: np.random.Generator) -> list[int]:
        sampler, indices = self._build_sampler(), list[int]()
        pass_count = math.ceil(self.num_samples / len(sampler))
        for pass_index in range(pass_count):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self.epoch * pass_count + pass_index)
            indices += islice(sampler, len(sampler))
        return indices[: self.num_samples]


@DATASETS.register_module()
class SeededDataset:
    """A dataset wrapper that is indexed by the (index, seed) pairs of `StepSampler`.

    Args:
        dataset: The config of the wrapped dataset.
    """

    def __init__(self, dataset: dict[str, Any]) -> None:
        self.dataset = DATASETS.build(dataset)
        self.metainfo = self.dataset.metainfo

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index_and_seed: tuple[int, int]) -> Any:
        index, seed = index_and_seed
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002 - upstream transforms use the global generators
        return self.dataset[index]
