"""Synthetic endoscopy frames for the demo and the tests."""

from pathlib import Path

import cv2
import numpy as np

from enformer_mm.files.images import write_image

CLASSES = ("bleeding", "dyed", "normal", "polyp")
_TINTS = {"bleeding": (120, 10, 20), "dyed": (60, 90, 190), "polyp": (250, 195, 130)}


def generate_frame(
    rng: np.random.Generator, finding: str = "polyp"
) -> tuple[np.ndarray, np.ndarray]:
    """Return a synthetic RGB frame of about 160×128 and the 0/255 mask of its `finding`."""
    width, height = int(rng.integers(144, 176)), int(rng.integers(120, 136))
    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]

    def sample_noise(grid_size: int) -> np.ndarray:
        return cv2.resize(
            rng.standard_normal((grid_size, grid_size)),
            (width, height),
            interpolation=cv2.INTER_CUBIC,
        )

    def sample_distance_map(max_offset: float) -> np.ndarray:
        return np.hypot(
            x - rng.uniform(-max_offset, max_offset), y - rng.uniform(-max_offset, max_offset)
        )

    lumen = sample_distance_map(0.6)
    illumination = (1 - 0.75 * np.exp(-6 * lumen**2)) * (
        0.9 + 0.07 * np.sin(16 * lumen + sample_noise(4))
    )
    image = illumination[..., None] * rng.normal((205, 110, 95), 8)
    mask = np.zeros((height, width), bool)
    if finding in _TINTS:
        radius = sample_distance_map(0.45) / rng.uniform(0.2, 0.45) + 0.12 * sample_noise(5)
        mask = radius < 1
        image[mask] = (1 - 0.3 * radius[mask, None] ** 2) * rng.normal(_TINTS[finding], 8)
    image += 5 * sample_noise(40)[..., None]
    image[np.abs(x) + np.abs(y) > 1.65] = 0
    return image.clip(0, 255).astype(np.uint8), mask.astype(np.uint8) * 255


def draw_polyp_set(directory: Path, count: int, seed: int = 0) -> None:
    """Write `count` synthetic images and masks to `directory`; every fifth image is a negative."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        image, mask = generate_frame(rng, "normal" if index % 5 == 4 else "polyp")
        write_image(directory / "images" / f"{index:03}.png", image)
        write_image(directory / "masks" / f"{index:03}.png", mask)


def generate_class_dataset(directory: Path, per_class: int, seed: int = 0) -> None:
    """Write `per_class` synthetic images to a subdirectory of `directory` for each of `CLASSES`."""
    rng = np.random.default_rng(seed)
    for finding in CLASSES:
        for index in range(per_class):
            write_image(directory / finding / f"{index:03}.png", generate_frame(rng, finding)[0])
