"""Each command's whole-process time on a small and a large input.

python benchmarks/commands.py MODEL BENCHMARK_DATA [--against CHECKOUT]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import describe_hardware

from enformer_mm.report.tables import Table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("data", type=Path)
parser.add_argument("--against", type=Path, help="another version's checkout, timed alternately")
parser.add_argument("--only", help="only the rows that contain this text")
args = parser.parse_args()
model, data = args.model.resolve(), args.data.resolve()
versions = {"seconds": {}}
if args.against:
    versions[args.against.resolve().name] = {"PYTHONPATH": str(args.against.resolve())}
small_dataset, directory = data / "TestDataset/CVC-300", data / "TestDataset/Kvasir/images"
image = next(directory.iterdir())
predictor_script = (
    "import sys; from enformer_mm import Predictor; Predictor(sys.argv[1])(sys.argv[2])"
)
jobs = [
    ("`--help`", "", ["--help"]),
    ("`check`", "one test set", ["check", small_dataset]),
    ("`check`", "the benchmark", ["check", data]),
    ("`export`", "float32", ["export", model, "a.onnx"]),
    ("`test`", "one test set", ["test", model, "--data", small_dataset, "--out", "small"]),
    ("`test`", "every test set", ["test", model, "--data", data, "--out", "large"]),
    ("`score`", "one test set", ["score", "small/maps", small_dataset, "--out", "scored"]),
    ("`compare`", "two results", ["compare", "small", "large"]),
    ("`predict`", "one image", ["predict", model, image, "--out", "out"]),
    ("`predict`", "Kvasir's test images", ["predict", model, directory, "--out", "out"]),
    ("`predict`, ONNX", "one image", ["predict", "a.onnx", image, "--out", "onnx"]),
    ("`predict`, ONNX", "Kvasir's test images", ["predict", "a.onnx", directory, "--out", "onnx"]),
    ("`explain`", "one image", ["explain", model, image, "--out", "out"]),
    ("`Predictor`", "one image", ["-c", predictor_script, model, image]),
    ("`Predictor`, ONNX", "one image", ["-c", predictor_script, "a.onnx", image]),
]
rows = []
with tempfile.TemporaryDirectory() as temporary_directory:
    for name, size, arguments in jobs:
        if (args.only or "") not in f"{name} {size}":
            continue
        module = [] if arguments[0] == "-c" else ["-m", "enformer_mm"]
        rows.append([name, size])
        for index, environment in enumerate(versions.values()):
            (directory := Path(temporary_directory, str(index))).mkdir(exist_ok=True)
            start_time = time.perf_counter()
            subprocess.run(
                [sys.executable, *module, *arguments],
                cwd=directory,
                env=os.environ | environment,
                check=True,
                capture_output=True,
            )
            rows[-1].append(f"{time.perf_counter() - start_time:.1f}")
table = Table(["command", "input", *versions], rows, 2)
print(describe_hardware(), table.to_markdown().replace("\\", ""), sep="\n\n")
