"""The workloads that `speed.py` times.

The baseline is eager NCHW with default settings: float32 on a CPU, mixed precision on a GPU.
"""

import contextlib
import itertools
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from enformer_mm import Predictor
from enformer_mm.data.samples import Sample
from enformer_mm.process import configure_cli_process, tune_allocator

type Workload = Callable[[], object]
warnings.simplefilter("ignore")


def build_baseline_model(config: str, device: str) -> tuple[Any, int]:
    """Return the unoptimized network of `config` on `device`, and its input size in pixels."""
    from torch import nn

    from enformer_mm.acceleration.layers import enable_inplace_relu
    from enformer_mm.components.network import build_model
    from enformer_mm.configuration.input_size import get_input_size
    from enformer_mm.configuration.loading import load_config
    from enformer_mm.configuration.overrides import disable_staged_training

    cfg = load_config(config)
    disable_staged_training(cfg)
    model = build_model(cfg)
    for layer in model.modules():
        if type(layer) is nn.Sequential:
            enable_inplace_relu(layer)  # As the authors' ReLUs are.
    return model.to(device), get_input_size(cfg)


def get_baseline_autocast(device: str) -> Any:
    import torch

    return torch.autocast("cuda") if device != "cpu" else contextlib.nullcontext()


def prepare_baseline_inference(run: Path, frames: list[np.ndarray], device: str) -> Workload:
    import torch
    import torch.nn.functional as F

    model, size = build_baseline_model(str(run / "config.py"), device)
    model.eval().load_state_dict(torch.load(run / "best.pth", weights_only=True)["state_dict"])
    mean, std = model.data_preprocessor.mean, model.data_preprocessor.std

    @torch.no_grad()
    def predict_frames() -> object:
        batch = np.stack([cv2.resize(frame, (size, size)) for frame in frames])
        pixels = torch.from_numpy(batch).to(device).permute(0, 3, 1, 2).contiguous()
        with get_baseline_autocast(device):
            logits = model((pixels - mean) / std).float()
        if logits.ndim == 2:
            return logits.softmax(dim=1).cpu()
        return F.interpolate(logits, frames[0].shape[:2], mode="bilinear").sigmoid().cpu()

    return predict_frames


def prepare_inference(
    model: Path, frames: list[np.ndarray], device: str, **options: Any
) -> Workload:
    predictor = Predictor(model, device, **options)
    # A result makes its full-size arrays only when they are read.
    return lambda: [(result.values, getattr(result, "mask", None)) for result in predictor(frames)]


def prepare_baseline_steps(config: str, batch: int, device: str, steps: int = 1) -> Workload:
    """Return a callable that runs `steps` training steps of `config` on a fixed random batch."""
    import torch

    model, size = build_baseline_model(config, device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    scaler = torch.cuda.amp.GradScaler(enabled=device != "cpu")
    images = torch.randn(batch, 3, size, size, device=device)
    classes, masks = images.new_zeros(batch).long(), (images[:, 0] > 1).long()

    def run_step() -> float:
        with get_baseline_autocast(device):
            logits = model(images)
            if logits.ndim == 2:
                loss = model.head.loss_module(logits, classes)
            else:
                loss = model.decode_head.compute_losses([logits], masks)["loss_dice_bce"]
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.item()

    return lambda: [run_step() for _ in range(steps)]


def prepare_training_step(
    config: str, device: str, data: Path, temporary_directory: Path, overrides: dict[str, Any]
) -> Workload:
    """Return a callable that runs one training step of `config`, with data loading and hooks."""
    runner = _build_initialized_runner(config, device, data, temporary_directory, overrides)
    runner.model.train()
    loop = runner.train_loop
    batches = itertools.chain.from_iterable(itertools.repeat(loop.dataloader))
    return lambda: loop.run_iter(0, next(batches))


def prepare_training_epoch(
    config: str, device: str, data: Path, temporary_directory: Path, overrides: dict[str, Any]
) -> Workload:
    """Return a callable that runs one epoch of `config`, with validation and checkpointing."""
    runner = _build_initialized_runner(config, device, data, temporary_directory, overrides)
    return lambda: (runner.train_loop.run_epoch(), runner.val_loop.run())


def _build_initialized_runner(
    config: str, device: str, data: Path, temporary_directory: Path, overrides: dict[str, Any]
) -> Any:
    from mmengine.hooks import Hook

    from enformer_mm.configuration.loading import load_config
    from enformer_mm.configuration.lookup import get_dataset_configs
    from enformer_mm.configuration.overrides import (
        disable_staged_training,
        uses_activation_checkpointing,
    )
    from enformer_mm.configuration.pretrained import list_pretrained_encoders
    from enformer_mm.engine.runner import EnformerRunner

    class StopBeforeEpochHook(Hook):
        def before_train_epoch(self, runner: Any) -> None:
            runner.hooks.remove(self)
            raise InterruptedError

    cfg = load_config(config)
    for encoder in list_pretrained_encoders(cfg):
        encoder["pretrained"] = False
    disable_staged_training(cfg)
    for dataset in get_dataset_configs(cfg):
        dataset["data_root"] = str(data)
    cfg.update(work_dir=tempfile.mkdtemp(dir=temporary_directory), device=device, log_level="ERROR")
    cfg.merge_from_dict(overrides)
    configure_cli_process()
    tune_allocator(minimize_peak=uses_activation_checkpointing(cfg))
    runner = EnformerRunner.from_cfg(cfg)
    runner.register_hook(StopBeforeEpochHook(), "LOWEST")
    with contextlib.suppress(InterruptedError):
        runner.train()
    return runner


def prepare_baseline_data_loading(samples: list[Sample]) -> Workload:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as a

    cv2.setNumThreads(0)
    pairs, shift = [(s.image, s.annotation.path) for s in samples], (-48, 48)
    transform = a.Compose(
        [
            a.Resize(352, 352),
            a.HorizontalFlip(),
            a.VerticalFlip(),
            a.ColorJitter(0.4, 0.5, 0.25, 0.01),
            a.UnsharpMask((25, 25), (0.001, 2)),
            a.Affine(translate_px=shift, rotate=(-90, 90), shear=(-22.5, 22.5)),
            a.GridDistortion(5, 0.3),
        ],
        seed=0,
    )
    return lambda: [
        transform(image=cv2.imread(str(i)), mask=cv2.imread(str(m), 0)) and None for i, m in pairs
    ]


def prepare_data_loading(samples: list[Sample]) -> Workload:
    from enformer_mm.seg.datasets import EnFormerFrames, PolypDataset

    cv2.setNumThreads(0)
    dataset = PolypDataset("", samples=samples, pipeline=[EnFormerFrames(352)])
    return lambda: [
        dataset.pipeline(dataset.get_data_info(i)) and None for i in range(len(dataset))
    ]
