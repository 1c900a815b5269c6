"""The whole `predict` command on a 1080p video, start-up included, beside another version's.

python benchmarks/video.py polyp-v1 FRAMES --against OTHER_CHECKOUT ITS_MODEL

The video is of a camera that moves over still FRAMES, with sensor noise and a side panel, in
H.264 at 12 Mbit/s.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import cv2
import numpy as np
from timing import describe_hardware

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))
from camera import sample_camera_poses, simulate_camera  # noqa: E402

from enformer_mm.errors import ErrorCollector  # noqa: E402
from enformer_mm.files.directories import list_images  # noqa: E402
from enformer_mm.files.images import read_image  # noqa: E402

IMAGE_COUNT, FRAMES_PER_IMAGE = 10, 50


def write_procedure_video(path: Path, directory: Path) -> None:
    rng, image_paths = (
        np.random.default_rng(0),
        list(list_images(directory, ErrorCollector()).values()),
    )
    noise = rng.integers(7, size=(1080 + 64, 1350, 3), dtype=np.uint8)
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 25, {"preset": "veryfast"}, width=1920, height=1080)
        stream.codec_context.bit_rate = 12_000_000
        for image in map(
            read_image, image_paths[:: max(len(image_paths) // IMAGE_COUNT, 1)][:IMAGE_COUNT]
        ):
            poses = sample_camera_poses(rng, FRAMES_PER_IMAGE, 0.015)
            for view, _ in simulate_camera(
                image, np.zeros(image.shape[:2], np.uint8), poses, (640, 512), 2
            ):
                frame = np.zeros((1080, 1920, 3), np.uint8)
                frame_noise = noise[rng.integers(64) :][:1080]
                frame[:, 570:] = cv2.add(cv2.resize(view, (1350, 1080)), frame_noise)
                file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        file.mux(stream.encode())


def time_predict(checkout: Path, model: str, video: Path, *options: str) -> tuple[float, float]:
    """Run `predict` from `checkout`; return the wall-clock time in seconds and peak RSS in MiB."""
    model = str(Path(model).resolve()) if Path(model).exists() else model
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "enformer_mm", "predict", model, video, "--out", out]
        environment = {**os.environ, "PYTHONPATH": str(checkout.resolve())}
        start_time = time.perf_counter()
        process = subprocess.Popen([*command, *options], cwd=out, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"predict failed in {checkout}")
        seconds = time.perf_counter() - start_time
        print(f"  {seconds:.1f} s in all", flush=True)
        return seconds, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "frames", type=Path, help="a directory of images, or a video to use as it is"
    )
    parser.add_argument("--against", nargs=2, metavar=("CHECKOUT", "MODEL"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        video = args.frames.resolve()
        if video.is_dir():
            write_procedure_video(video := Path(temporary_directory, "procedure.mp4"), args.frames)
        with av.open(video) as file:
            count = file.streams.video[0].frames
        variants = {
            args.model: (ROOT, args.model, video),
            f"{args.model} --no-overlay": (ROOT, args.model, video, "--no-overlay"),
        }
        if args.against:
            variants[" ".join(args.against)] = (Path(args.against[0]), args.against[1], video)
        rounds = [
            [time_predict(*arguments) for arguments in variants.values()]
            for _ in range(args.rounds)
        ]
    print(f"{describe_hardware()}; {count} frames")
    for name, runs in zip(variants, zip(*rounds, strict=True), strict=True):
        seconds, peak = (statistics.median(values) for values in zip(*runs, strict=True))
        print(f"{name}: {seconds:.1f} s, {count / seconds:.1f} frames a second, {peak:.0f} MiB")


if __name__ == "__main__":
    main()
