"""Reading prediction maps in any image format as integer probability levels."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from enformer_mm.errors import UserError
from enformer_mm.files.images import open_image
from enformer_mm.files.masks import MAX_LABELS, read_mask, split_levels_and_colours
from enformer_mm.files.soft_masks import NOISE_LEVEL


def read_map(path: Path, full_scale: int | None = None) -> np.ndarray:
    """Return the prediction map at `path` as an (H, W) array of uint8 or uint16 levels.

    `full_scale` is the stored level that denotes probability 1, or None for the dtype's maximum.
    """
    with open_image(path) as image:
        levels = _extract_levels(path, image)
    if full_scale is None:
        return levels
    if full_scale <= 255:
        return (np.minimum(levels, full_scale).astype(np.uint16) * 255 // full_scale).astype(
            np.uint8
        )
    return np.rint(levels * (65535 / full_scale)).astype(np.uint16)


def infer_full_scale_level(paths: Iterable[Path]) -> int | None:
    """Return the `full_scale` for `read_map` inferred from `paths`, or None for the default.

    Low levels in a single map may indicate low confidence, so levels are collected across `paths`.
    The scan returns None at the first map with a level above half of its dtype's maximum.
    """
    used_levels: set[int] = set()
    for path in paths:
        with suppress(UserError):  # Scoring will report it.
            levels = read_map(path)
            if levels.max() > np.iinfo(levels.dtype).max // 2:
                return None
            used_levels.update(np.flatnonzero(np.bincount(levels.ravel())).tolist())
    labels = sorted(used_levels - {0})
    if not labels:
        return None
    if 0 in used_levels and (len(labels) == 1 or labels[-1] < MAX_LABELS):
        return labels[0]  # Masks: of 0 and one other value, or of class indices.
    if levels.dtype == np.uint16 and 127 < labels[-1] <= 255:
        return 255
    return labels[-1] if labels[-1] in (1023, 4095) else None


def _extract_levels(path: Path, image: Image.Image) -> np.ndarray:
    """Return the (H, W) levels of `image`, or raise a `UserError` if it holds no probabilities."""
    if image.mode == "F":
        raise UserError(f"{path}: a float image. Save maps as 8-bit or 16-bit grey PNG.")
    if image.mode.startswith("I"):
        return np.asarray(image).astype(np.uint16, copy=False)
    if image.mode in ("RGBA", "LA"):
        ranges: Any = image.getextrema()
        *colour_ranges, alpha_range = ranges
        if all(low == high for low, high in colour_ranges) and alpha_range[0] < alpha_range[1]:
            return np.asarray(image.getchannel("A"))
    levels, colours = split_levels_and_colours(image, NOISE_LEVEL if image.format == "JPEG" else 0)
    if image.mode == "P" and not levels.any() and len(image.getcolors() or ()) > 1:
        return np.asarray(image)  # The palette is all black, so use the indices.
    if colours is None:
        return levels
    has_black_background = levels.min() <= NOISE_LEVEL
    if "A" not in image.mode and image.getcolors(MAX_LABELS // 2):
        mask = read_mask(path)
        if mask.regions.min() == 0 and all(mask_value.is_exact for mask_value in mask.values):
            return np.where(mask.regions, np.uint8(255), np.uint8(0))
    if not (has_black_background and _has_single_hue(levels, colours)):
        raise UserError(
            f"{path}: a colour picture, such as a heat map, whose colours are not probabilities. "
            "Save maps in grey, with black for 0."
        )
    return levels


def _has_single_hue(levels: np.ndarray, colours: np.ndarray) -> bool:
    """Return whether over 95% of `colours` at high `levels` share one hue, unlike a heat map."""
    is_bright = levels > 2 * NOISE_LEVEL
    if not is_bright.any():
        return True
    hues = colours[is_bright] / levels[is_bright, None]
    return bool(np.mean(np.abs(hues - np.median(hues, axis=0)).max(axis=1) > 0.3) < 0.05)
