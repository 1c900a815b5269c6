"""Inference, training and loading against the eager baseline. Prints docs/speed.md's table.

    python benchmarks/speed.py --data data/polyp

Weights hardly affect speed, so the models are trained for one step.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import contenders
import cv2
from timing import WorkloadFactory, benchmark_workloads, describe_hardware

import enformer_mm as em
from enformer_mm.data.samples import Sample
from enformer_mm.data.source import DataSource
from enformer_mm.data.splits import split_table
from enformer_mm.data.synthetic import draw_polyp_set, generate_class_dataset
from enformer_mm.data.table import read_table
from enformer_mm.files.images import read_image

MODELS = ("enformer_lite_mini", "enformer_lite_small", "enformer", "enformer_fast", "gastrofuse")
SECTIONS = ("inference", "training", "memory", "loading")
GPU_BATCH = 16
FRAME_SIZE = (720, 576)
type Row = tuple[str, float, float, str]


def compare_with_baseline(
    baseline: WorkloadFactory, optimized: dict[str, WorkloadFactory], rounds: int, **options: int
) -> list[Row]:
    times = benchmark_workloads({"baseline": baseline, **optimized}, rounds, **options)
    return [(label, times["baseline"][0] * 1e3, times[label][0] * 1e3, "ms") for label in optimized]


def get_synthetic_data(name: str, args: argparse.Namespace) -> Path:
    return args.scratch / ("classes" if name.startswith("gastro") else "polyps")


def time_inference(name: str, sample: Sample, args: argparse.Namespace) -> Iterator[Row]:
    run, data, on_cpu = args.scratch / name, get_synthetic_data(name, args), args.device == "cpu"
    if not run.exists():
        training_options = {"epochs": 1, "steps": 1, "no_pretrained": True, "end_to_end": True}
        options = {"total_batch_size": 2, "log_level": "ERROR"}
        em.train(
            name,
            data=data,
            work_dir=run,
            device=args.device,
            cfg_options=options,
            **training_options,
        )
    if on_cpu and not (run / "int8.onnx").exists():
        em.export(run, run / "float32.onnx")
        em.export(run, run / "int8.onnx", int8=True, data=data)
    for count in [1] if on_cpu else [1, GPU_BATCH]:
        frames = [cv2.resize(read_image(sample.image), FRAME_SIZE)] * count
        optimized = partial(contenders.prepare_inference, frames=frames, device=args.device)
        label = "`Predictor`" if on_cpu else f"`Predictor`, batch of {count}"
        candidates = {label: partial(optimized, run)}
        for kind in ("float32", "int8") if on_cpu else ():
            candidates[f"{label}, {kind} ONNX"] = partial(optimized, run / f"{kind}.onnx")
        candidates[f"{label}, `amp`"] = partial(optimized, run, amp=True)
        if not on_cpu:
            candidates[f"{label}, `amp`, `cuda_graphs`"] = partial(
                optimized, run, amp=True, cuda_graphs=True
            )
        if args.compile:
            candidates = {
                f"{label}, `amp`, `compile`": partial(optimized, run, amp=True, compile=True)
            }
        baseline = partial(contenders.prepare_baseline_inference, run, frames, args.device)
        yield from compare_with_baseline(baseline, candidates, args.rounds, warm_up=3)


def time_training_step(name: str, args: argparse.Namespace) -> list[Row]:
    optimized = partial(
        contenders.prepare_training_step, name, "cpu", get_synthetic_data(name, args), args.scratch
    )
    overrides = {"total_batch_size": args.batch, "compile": args.compile}
    label = f"training step, {args.batch} images"
    candidates = {label: partial(optimized, overrides)}
    if name == "gastrofuse":
        candidates[f"{label}, `--amp`"] = partial(optimized, overrides | {"precision": "mixed"})
    baseline = partial(contenders.prepare_baseline_steps, name, args.batch, "cpu")
    return compare_with_baseline(baseline, candidates, max(args.rounds // 3, 1))


def time_training_epoch(name: str, images: int, args: argparse.Namespace) -> list[Row]:
    """Return the timing rows for one GPU training epoch of the model `name`.

    An untimed warm-up epoch populates the frame cache and compiles the model.
    """
    steps = min(images // GPU_BATCH, args.steps or images)
    overrides = {"total_batch_size": GPU_BATCH, "train_dataloader.sampler.max_steps": steps}
    overrides |= {"compile": args.compile, "train_cfg.val_interval": 1}
    optimized = partial(
        contenders.prepare_training_epoch, name, args.device, args.data, args.scratch
    )
    label = f"epoch of {steps} steps" + (", `compile`" if args.compile else "")
    candidates = {} if args.compile else {label: partial(optimized, overrides)}
    candidates[f"{label}, `cuda_graphs`"] = partial(optimized, overrides | {"cuda_graphs": True})
    baseline = partial(contenders.prepare_baseline_steps, name, GPU_BATCH, args.device, steps)
    # A pair at a time, since three copies of EnFormer's activations would fill a GPU.
    pairs = (
        compare_with_baseline(baseline, {name: value}, 1, warm_up=1)
        for name, value in candidates.items()
    )
    return [row for rows in pairs for row in rows]


def measure_memory(name: str, args: argparse.Namespace) -> list[Row]:
    batch = 2 * args.batch
    overrides = {"total_batch_size": batch, "model.with_cp": True}
    optimized = partial(
        contenders.prepare_training_step,
        name,
        "cpu",
        get_synthetic_data(name, args),
        args.scratch,
        overrides,
    )
    baseline = partial(contenders.prepare_baseline_steps, name, batch, "cpu")
    peaks = [
        peak
        for _, peak in benchmark_workloads(
            {"baseline": baseline, "optimized": optimized}, 1, warm_up=1
        ).values()
    ]
    return [(f"peak memory with `with_cp`, {batch} images", *peaks, "MiB")]


def time_loading(samples: list[Sample]) -> Iterator[Row]:
    subset = samples[:: max(len(samples) // 200, 1)]
    optimized = {
        "loading and augmenting an image": partial(contenders.prepare_data_loading, subset)
    }
    for label, *times, unit in compare_with_baseline(
        partial(contenders.prepare_baseline_data_loading, subset), optimized, 3, warm_up=1
    ):
        yield label, *(value / len(subset) for value in times), unit


def iter_rows(name: str, samples: list[Sample], args: argparse.Namespace) -> Iterator[Row]:
    on_cpu = args.device == "cpu"
    if "inference" in args.parts:
        yield from time_inference(name, samples[-1], args)
    if "training" in args.parts and on_cpu:
        yield from time_training_step(name, args)
    elif "training" in args.parts and not name.startswith("gastro"):  # DATA has masks, not classes.
        yield from time_training_epoch(name, len(samples), args)
    if "memory" in args.parts and on_cpu and "lite" in name:
        yield from measure_memory(name, args)


def print_rows(name: str, rows: Iterator[Row]) -> None:
    """Print `rows` of the model `name` as Markdown, flushing each in case of an interrupt."""
    for label, baseline, optimized, unit in rows:
        cells = [
            name,
            label,
            f"{baseline:.1f} {unit}",
            f"{optimized:.1f} {unit}",
            f"{baseline / optimized:.2f}×",
        ]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="real images and masks")
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--parts", nargs="+", default=SECTIONS, choices=SECTIONS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--compile", action="store_true", help="time the optimized path under torch.compile"
    )
    parser.add_argument("--batch", type=int, default=4, help="images in a step on the CPU")
    parser.add_argument("--steps", type=int, help="cut an epoch on a GPU short")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--scratch", type=Path, help="keep the models here, to reuse them")
    args = parser.parse_args()
    samples = sorted(split_table(read_table(DataSource(args.data)))["train"], key=lambda s: s.name)
    print(describe_hardware(), "", "| model | work | baseline | enformer_mm | ratio |", sep="\n")
    print("| --- | --- | --: | --: | --: |")
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = args.scratch or Path(scratch)
        draw_polyp_set(args.scratch / "polyps", 10)
        generate_class_dataset(args.scratch / "classes", 3)
        for name in args.models:
            print_rows(name, iter_rows(name, samples, args))
        if "loading" in args.parts and args.device == "cpu":
            print_rows("", time_loading(samples))


if __name__ == "__main__":
    main()
