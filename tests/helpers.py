"""Helpers that many tests share."""

import csv
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from enformer_mm.cli import main

REPOSITORY_ROOT = Path(__file__).parent.parent
FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/format1"
CLI_COMMAND = [sys.executable, "-m", "enformer_mm"]
SMALL_CPU_OPTIONS = ["--size", "64", "--device", "cpu"]


def run_cli(*arguments):
    main([str(argument) for argument in arguments])


def get_cli_error(*arguments):
    """Run the CLI with `arguments`, assert that it fails, and return the error message."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments)
    assert str(exit_info.value).startswith("Error: ")
    return str(exit_info.value)


def to_strings(*arguments):
    return [str(argument) for argument in arguments]


def read_scores(directory):
    return json.loads((directory / "scores.json").read_text())


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def load_checkpoint(path):
    import torch  # Here, so that tests of the lower layers start quickly.

    return torch.load(path, weights_only=True)


def have_equal_weights(first, second, prefix=""):
    a, b = load_checkpoint(first)["state_dict"], load_checkpoint(second)["state_dict"]
    keys = [key for key in a if key.startswith(prefix)]
    assert keys
    return all(a[key].equal(b[key]) for key in keys)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def make_noise_image(seed, height=24, width=32):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def make_rectangle_mask(height=24, width=32):
    mask = np.zeros((height, width), np.uint8)
    mask[height // 3 : 2 * height // 3, width // 4 : 3 * width // 4] = 255
    return mask


def write_mask_dataset(directory, names, seed=0, images="images", masks="masks"):
    for index, name in enumerate(names):
        save_image(directory / images / f"{name}.png", make_noise_image([seed, index]))
        save_image(directory / masks / f"{name}.png", make_rectangle_mask())
    return directory


def make_subprocess_environment(**variables):
    return {**os.environ, "OMP_NUM_THREADS": "1", **{k: str(v) for k, v in variables.items()}}
