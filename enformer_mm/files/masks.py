"""Reading masks in any image format as regions, each with its stored value or colour."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from enformer_mm.errors import UserError
from enformer_mm.files.images import open_image
from enformer_mm.files.mask_values import NEARLY_WHITE, MaskValue
from enformer_mm.files.soft_masks import GREY_THRESHOLD, NOISE_LEVEL, erode_mask, segment_soft_mask

MAX_LABELS = 16
DARK_ARTEFACT_LEVELS = range(5, NOISE_LEVEL + 1)
"""Levels ignored in a mask with white: CVC-ClinicDB's masks include parts of the dark border."""


@dataclass(frozen=True)
class Mask:
    """A decoded mask: a region index for each pixel, and the stored value of each region."""

    regions: np.ndarray
    """(H, W) uint8: 0 on the background, and n where the file has `values[n - 1]`."""
    values: tuple[MaskValue, ...]
    orientation: int = 1
    """The EXIF orientation that was applied."""


def read_mask(path: Path, *, literal: bool = False) -> Mask:
    """Decode the mask at `path`. With `literal`, thin or dark regions are labels, not artefacts."""
    with open_image(path) as image:
        is_lossy = image.format in ("JPEG", "MPO")
        mask = _decode_stored_values(image, literal)
        if mask is None:
            levels, colours = split_levels_and_colours(image, NOISE_LEVEL if is_lossy else 0)
            if is_lossy and levels.max() <= NOISE_LEVEL:
                mask = _decode_dark_jpeg(path, levels)
            elif not is_lossy:
                mask = (
                    _decode_grey_mask(levels, literal)
                    if colours is None
                    else _decode_colour_mask(colours, literal)
                )
            mask = mask or Mask(*segment_soft_mask(levels, colours, is_lossy=is_lossy))
        return replace(mask, orientation=image.info["exif_orientation"])


def split_levels_and_colours(
    image: Image.Image, noise_level: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the channel maximum and RGB arrays of `image`, composited over black.

    The colours are None if every pixel is grey to within `noise_level`.
    """
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if image.mode == "F" and values.max() <= 1:
            values = values * 255
        return (values // 256 if values.max() > 255 else values).astype(np.uint8), None
    if image.mode in ("1", "L"):
        return np.asarray(image if image.mode == "L" else image.convert("L")), None
    # Only a real alpha channel is composited: a palette's transparency is a viewing aid.
    mode = "RGBA" if "A" in image.mode else "RGB"
    channels = cv2.split(np.asarray(image if image.mode == mode else image.convert(mode)))
    if mode == "RGBA":
        alpha = channels[3]
        channels = [cv2.multiply(channel, alpha, scale=1 / 255) for channel in channels[:3]]
        if not any(map(cv2.countNonZero, channels)) and alpha.min() < alpha.max():
            return alpha, None  # Black regions on a transparent background.
    red, green, blue = channels
    brightest = cv2.max(cv2.max(red, green), blue)
    is_grey = cv2.norm(brightest, cv2.min(cv2.min(red, green), blue), cv2.NORM_INF) <= noise_level
    return brightest, None if is_grey else cv2.merge(channels)


def remap_labels(values: np.ndarray, mapping: Mapping[int, int]) -> np.ndarray:
    """Return a uint8 array of `values` mapped through `mapping`, with 0 for missing keys."""
    if list(mapping.values()) == [1]:  # The common case, which is several times faster.
        return (values == next(iter(mapping))).view(np.uint8)
    lookup_table = np.zeros(256, np.uint8)
    lookup_table[list(mapping)] = list(mapping.values())
    return cv2.LUT(values, lookup_table)


def _decode_stored_values(image: Image.Image, literal: bool) -> Mask | None:
    """Return the `Mask` of a palette or 16-bit `image`, or None if it must be decoded by colour."""
    if image.mode.startswith("I"):
        values = np.asarray(image)
        if values.max() <= 255 or len(unique_values := np.unique(values[values > 0])) > MAX_LABELS:
            return None
        regions = np.searchsorted(unique_values, values, side="right").astype(np.uint8)
        return Mask(
            regions,
            tuple(MaskValue((min(value, 255),) * 3, value) for value in unique_values.tolist()),
        )
    if image.mode != "P":
        return None
    indices = np.asarray(image)
    palette = [*(image.getpalette() or []), *[0] * 768]
    mask_values = [
        MaskValue((palette[3 * index], palette[3 * index + 1], palette[3 * index + 2]), index)
        for index in _list_unique_values(indices)
    ]
    if len({mask_value.colour for mask_value in mask_values}) < len(
        mask_values
    ):  # Duplicate colours.
        return _decode_grey_mask(indices, literal)
    if not literal and (
        all(mask_value.is_grey for mask_value in mask_values) or _has_soft_edges(indices)
    ):
        return None
    # A colour map starts with a dark colour, and not with black.
    has_black = not all(any(mask_value.colour) for mask_value in mask_values)
    background_index = 0 if max(palette[:3]) <= GREY_THRESHOLD and not has_black else None
    foreground = {
        mask_value.value: mask_value
        for mask_value in mask_values
        if mask_value.value != background_index and any(mask_value.colour)
    }
    return _build_mask(indices, foreground)


def _decode_grey_mask(levels: np.ndarray, literal: bool) -> Mask | None:
    """Return the `Mask` of greyscale `levels`, or None for soft edges or JPEG artefacts."""
    unique_levels = [level for level in _list_unique_values(levels) if level]
    if len(unique_levels) > 1:
        if _has_soft_edges(levels) or (not literal and unique_levels[-2] >= NEARLY_WHITE):
            return None
        if not literal and unique_levels[-1] > GREY_THRESHOLD:
            unique_levels = sorted(
                {unique_levels[-1], *_find_uniform_region_values(levels)}
                - {0, *DARK_ARTEFACT_LEVELS}
            )
            if len(unique_levels) == 1:
                return Mask(
                    (levels > GREY_THRESHOLD).view(np.uint8),
                    (MaskValue.from_grey(unique_levels[0]),),
                )
    return _build_mask(levels, {level: MaskValue.from_grey(level) for level in unique_levels})


def _decode_colour_mask(colours: np.ndarray, literal: bool) -> Mask | None:
    """Return the `Mask` of RGB `colours`, or None for over 255 colours or thin blended regions."""
    colour_counts: Any = Image.fromarray(colours).getcolors(255)
    if colour_counts is None:
        return None
    mask_values = sorted(
        MaskValue(colour, max(colour)) for _, colour in colour_counts if any(colour)
    )
    regions = np.zeros(colours.shape[:2], np.uint8)
    for region_index, mask_value in enumerate(mask_values, start=1):
        regions[cv2.inRange(colours, mask_value.colour, mask_value.colour) > 0] = region_index
    if len(mask_values) > 1:
        thin_region_count = len(mask_values) - len(_find_uniform_region_values(regions) - {0})
        if thin_region_count > (len(mask_values) / 2 if literal else 0):
            return None
    return Mask(regions, tuple(mask_values))


def _decode_dark_jpeg(path: Path, levels: np.ndarray) -> Mask:
    """Return an empty `Mask` if the near-zero `levels` are only compression noise.

    Raise a `UserError` if `levels` contain a contiguous nonzero region on a zero background, since
    JPEG compression does not preserve near-zero label values.
    """
    if erode_mask(levels > 0, 7).any() and erode_mask(levels == 0, 7).mean() > 0.2:
        raise UserError(
            f"{path}: its regions have values near 0, such as 1, which JPEG does not keep. "
            "Export the masks again, as PNG or with 0 and 255."
        )
    return Mask(np.zeros_like(levels), ())


def _build_mask(values: np.ndarray, mask_values: dict[int, MaskValue]) -> Mask:
    """Return a `Mask` with a region for each key of `mask_values`, where `values` equals it."""
    region_indices = {value: index for index, value in enumerate(mask_values, start=1)}
    return Mask(remap_labels(values, region_indices), tuple(mask_values.values()))


def _list_unique_values(values: np.ndarray) -> list[int]:
    """Return the sorted unique elements of `values`, with a fast path for binary masks."""
    maximum = int(values.max())
    if 0 < np.count_nonzero(values) == np.count_nonzero(values == maximum) < values.size:
        return [0, maximum]
    return np.flatnonzero(cv2.calcHist([values], [0], None, [256], [0, 256])).tolist()


def _find_uniform_region_values(values: np.ndarray) -> set[int]:
    """Return the set of elements of `values` that fill at least one 3×3 neighbourhood."""
    is_uniform = cv2.morphologyEx(values, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
    counts = cv2.calcHist([values], [0], is_uniform.view(np.uint8), [256], [0, 256])
    return set(np.flatnonzero(counts).tolist())


def _has_soft_edges(values: np.ndarray) -> bool:
    """Return whether `values` has over `MAX_LABELS` unique values, mostly only along edges."""
    value_count = len(_list_unique_values(values))
    return value_count > MAX_LABELS and value_count > 2 * len(_find_uniform_region_values(values))
