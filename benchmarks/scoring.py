"""`enformer score` against PySODMetrics, each as a whole process. Prints docs/speed.md's table.

    python benchmarks/scoring.py MAPS SET

MAPS holds 8-bit prediction maps for the images in SET. They are resized and repeated as needed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
from timing import describe_hardware

from enformer_mm.report.tables import Table

# The five test sets: Kvasir's usual size, CVC-ClinicDB's, CVC-300's and CVC-ColonDB's, and ETIS's.
BENCHMARK = [(622, 529)] * 100 + [(384, 288)] * 62 + [(574, 500)] * 442 + [(1225, 966)] * 196
SIZES = {(384, 288): 400, (1280, 720): 60, (1920, 1080): 30, (3840, 2160): 12}


def write_dataset(directory: Path, sizes: list[tuple[int, int]], maps: Path, source: Path) -> Path:
    names = sorted(path.name for path in maps.iterdir())
    for kind, originals in (
        ("maps", maps),
        ("set/masks", source / "masks"),
        ("set/images", source / "images"),
    ):
        (directory / kind).mkdir(parents=True)
        written: dict[object, Path] = {}
        for index, size in enumerate(sizes):
            name, path = names[index % len(names)], directory / kind / f"{index}.png"
            if written.setdefault((name, size), path) != path:
                path.hardlink_to(written[name, size])
                continue
            pixels = cv2.resize(cv2.imread(str(originals / name), int(kind == "set/images")), size)
            cv2.imwrite(
                str(path),
                (pixels > 128) * pixels.dtype.type(255) if kind == "set/masks" else pixels,
            )
    return directory


def measure_process(*command: object) -> tuple[float, float]:
    """Run Python with `command`; return the wall-clock time in seconds and the peak RSS in MiB."""
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024


def time_enformer(directory: Path, *options: object) -> tuple[float, float]:
    return measure_process(
        "-m", "enformer_mm", "score", directory / "maps", directory / "set", *options
    )


def time_pysodmetrics(directory: Path) -> tuple[float, float]:
    return measure_process(
        Path(__file__).with_name("pysodmetrics_score.py"),
        directory / "maps",
        directory / "set/masks",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maps", type=Path)
    parser.add_argument("set", type=Path)
    args = parser.parse_args()
    rows = []

    def add_row(name: str, baseline_time: float, enformer_time: float, unit: str) -> None:
        rows.append(
            [
                name,
                f"{baseline_time:.1f} {unit}",
                f"{enformer_time:.1f} {unit}",
                f"{baseline_time / enformer_time:.1f}×",
            ]
        )

    with tempfile.TemporaryDirectory() as temporary_directory:

        def make_dataset(sizes: list[tuple[int, int]]) -> Path:
            return write_dataset(
                Path(tempfile.mkdtemp(dir=temporary_directory)), sizes, args.maps, args.set
            )

        benchmark_dataset = make_dataset(BENCHMARK)
        (baseline_time, _), (enformer_time, memory) = (
            time_pysodmetrics(benchmark_dataset),
            time_enformer(benchmark_dataset, "--out", Path(temporary_directory, "out")),
        )
        add_row(
            "800 images of the benchmark's sizes, whole process", baseline_time, enformer_time, "s"
        )
        minimal_dataset = make_dataset([(64, 64)] * 2)
        startup_times = {
            scorer: min(scorer(minimal_dataset)[0] for _ in range(3))
            for scorer in (time_pysodmetrics, time_enformer)
        }
        for size, count in SIZES.items():
            resized_dataset = make_dataset([size] * count)
            per_image_times = (
                (scorer(resized_dataset)[0] - startup_time) / count * 1e3
                for scorer, startup_time in startup_times.items()
            )
            add_row("{}×{}, per image after start-up".format(*size), *per_image_times, "ms")
        _, large_peak_mib = time_enformer(
            make_dataset(BENCHMARK * 10), "--out", Path(temporary_directory, "more")
        )
    print(
        describe_hardware(),
        Table(["input", "PySODMetrics", "enformer_mm", "ratio"], rows).to_markdown(),
        sep="\n\n",
    )
    print(f"Our peak memory: {memory:.0f} MiB for 800 images, {large_peak_mib:.0f} MiB for 8000.")


if __name__ == "__main__":
    main()
