"""Compositing augmentations that remove spurious cues to the presence of a polyp."""

from collections.abc import Sequence

import cv2
import numpy as np

from enformer_mm.postprocessing.boxes import Box
from enformer_mm.postprocessing.resize import resize_mask


def sample_polyp_free_window(
    mask: np.ndarray, min_fraction: float, rng: np.random.Generator
) -> Box | None:
    """Return a random `Box` with no polyp pixels of `mask`, or None if no candidate qualifies.

    Each side is at least `min_fraction` of the frame's side.
    """
    size = len(mask)
    margin = size // 16 | 1
    integral_image = cv2.integral(cv2.dilate(mask, np.ones((margin, margin), np.uint8)))
    width, height = rng.integers(int(min_fraction * size), size, (2, 200))
    left, top = rng.integers(size - width + 1), rng.integers(size - height + 1)
    right, bottom = left + width, top + height
    polyp_pixel_counts = (
        integral_image[bottom, right]
        - integral_image[top, right]
        - integral_image[bottom, left]
        + integral_image[top, left]
    )
    scores = (polyp_pixel_counts == 0) * np.minimum(width, height)
    best_index = scores.argmax()
    return (
        Box(*(int(edge[best_index]) for edge in (left, top, right, bottom)))
        if scores[best_index]
        else None
    )


def blend_region(target: np.ndarray, source: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Return `target` with the dilated `region` of `source` blended in, at matched illumination."""
    size, region = len(target), np.minimum(region, 1)
    dilated_region = cv2.dilate(region, np.ones((size // 24 | 1,) * 2, np.uint8)).astype(np.float32)
    alpha = cv2.GaussianBlur(dilated_region, (0, 0), size / 80)[..., None]
    surrounding_mask = cv2.resize(1 - region.astype(np.float32), (40, 40))

    def estimate_lighting(image: np.ndarray) -> np.ndarray:
        """Return a 40×40 RGB map of the local mean tissue colour of `image` outside `region`.

        Only red-dominant pixels are averaged, which excludes borders and banners.
        """
        downsampled = cv2.resize(image, (40, 40), interpolation=cv2.INTER_AREA) + np.float32(8)
        weights = surrounding_mask * (downsampled[..., 0] > downsampled[..., 2] + 4) + np.float32(
            1e-3
        )
        sums = cv2.GaussianBlur(np.dstack([downsampled * weights[..., None], weights]), (0, 0), 7)
        return sums[..., :3] / sums[..., 3:]

    gain = cv2.resize(
        np.clip(estimate_lighting(target) / estimate_lighting(source), 0.35, 1.8), (size, size)
    )
    return np.clip(target + alpha * (source * gain - target), 0, 255).astype(np.uint8)


def make_mosaic(
    frames: Sequence[tuple[np.ndarray, np.ndarray]], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a 2×2 mosaic (image, mask) of the four pairs in `frames`, split at a random point."""
    image, mask = (np.empty_like(array) for array in frames[0])
    size = len(mask)
    x, y = (rng.uniform(0.35, 0.65, 2) * size).astype(int).tolist()
    tiles = Box(0, 0, x, y), Box(x, 0, size, y), Box(0, y, x, size), Box(x, y, size, size)
    for tile, (source_image, source_mask) in zip(
        rng.permutation(tiles).tolist(), frames, strict=True
    ):
        box = Box(*tile)
        shape = (box.right - box.left, box.bottom - box.top)
        image[box.slices] = cv2.resize(source_image, shape)
        mask[box.slices] = cv2.resize(source_mask, shape, interpolation=cv2.INTER_NEAREST_EXACT)
    return image, mask


def sample_paste_position(
    image: np.ndarray, mask: np.ndarray, radius: float, rng: np.random.Generator
) -> tuple[float, float] | None:
    """Return a random (x, y) in `image` with only bright non-polyp tissue in `radius`, or None.

    Coordinates and `radius` are normalised as in `make_affine_matrix`.
    """
    grid_size = 48
    is_available = (cv2.resize(image, (grid_size, grid_size))[..., 0] > 56) & (
        cv2.resize(mask, (grid_size, grid_size)) == 0
    )
    distances = cv2.distanceTransform(np.pad(is_available, 1).view(np.uint8), cv2.DIST_L2, 3)[
        1:-1, 1:-1
    ]
    if not len(candidates := np.argwhere(distances > radius * grid_size + 1)):
        return None
    y, x = ((rng.choice(candidates) + 0.5) / grid_size - 0.5).tolist()
    return x, y


def add_debris(image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `image` with synthetic stool and mucus patches on bright tissue outside `mask`."""
    size = len(image)

    def sample_smooth_noise(grid_size: int) -> np.ndarray:
        coarse_noise = rng.standard_normal((grid_size, grid_size), np.float32)
        return cv2.resize(coarse_noise, (size, size), interpolation=cv2.INTER_CUBIC)

    grid_size = int(rng.integers(4, 14))
    thickness = (
        sample_smooth_noise(grid_size)
        + 0.25 * sample_smooth_noise(4 * grid_size)
        - rng.uniform(1, 1.8)
    )
    is_polyp_free = cv2.dilate(mask, np.ones((size // 32 | 1,) * 2, np.uint8)) == 0
    alpha = (
        (thickness * rng.uniform(3, 12)).clip(0, rng.uniform(0.7, 1))
        * is_polyp_free
        * (image[..., 0] > 40)
    )
    illumination = cv2.blur(image[..., 0], (size // 24 | 1,) * 2) * (
        1 + 0.05 * sample_smooth_noise(size // 6)
    )
    colour = rng.uniform(0.8, 1.15) * rng.uniform([1, 0.72, 0.2], [1, 0.95, 0.65])
    debris = cv2.merge([cv2.convertScaleAbs(illumination, alpha=gain) for gain in colour])
    return cv2.blendLinear(debris, image, alpha, 1 - alpha)


def add_borders(
    image: np.ndarray, mask: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return `image` and `mask` downscaled inside a dark border, with a side panel at random."""
    size = len(image)
    left, right, top, bottom = (rng.uniform(0, [0.14, 0.14, 0.08, 0.08]) * size).astype(int)
    if has_panel := rng.random() < 0.4:
        left, right = rng.permutation([int(rng.uniform(0.2, 0.38) * size), right // 3])
    box = Box(left, top, size - right, size - bottom)
    shape = (box.right - box.left, box.bottom - box.top)
    bordered_image, bordered_mask = np.full_like(image, rng.integers(24)), np.zeros_like(mask)
    if has_panel and rng.random() < 0.6:
        corner = (0 if left > right else size, size)
        opposite_corner = (
            int(left if left > right else size - right),
            int(rng.uniform(0.5, 0.8) * size),
        )
        cv2.rectangle(
            bordered_image,
            corner,
            opposite_corner,
            rng.integers([80, 220, 200]).tolist(),
            cv2.FILLED,
        )
    bordered_image[box.slices] = cv2.resize(image, shape)
    bordered_mask[box.slices] = resize_mask(mask, shape)
    return bordered_image, bordered_mask


def add_caption(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a copy of `image` with one to three lines of random text, on a banner at random."""
    image, size = image.copy(), len(image)
    x, y = (rng.uniform(0, [0.5, 0.85]) * size).astype(int).tolist()
    line_height, line_count = max(size // 28, 4), int(rng.integers(1, 4))
    if rng.random() < 0.5:
        corner = (x + int(rng.uniform(0.2, 0.55) * size), y + line_height * min(line_count, 2) + 2)
        cv2.rectangle(image, (x, y), corner, rng.integers([60, 120, 220]).tolist(), cv2.FILLED)
    for row in range(1, line_count + 1):
        text = "".join(map(chr, rng.integers(48, 91, rng.integers(4, 14))))
        origin = (x, y + row * line_height)
        cv2.putText(
            image, text, origin, cv2.FONT_HERSHEY_SIMPLEX, line_height / 32, (235, 235, 235)
        )
    return image
