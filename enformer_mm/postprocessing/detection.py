"""Conversion of a probability map to a mask and a list of polyps at an operating point."""

import math
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from enformer_mm.postprocessing.boxes import Box
from enformer_mm.validation import require_fraction


@dataclass(frozen=True)
class OperatingPoint:
    """The thresholds that decide which regions of a probability map are polyps."""

    threshold: float = 0.5
    """The minimum probability of a polyp pixel."""
    min_area: float = 0.0
    """The minimum area of an 8-connected region, as a fraction of the frame."""
    min_confidence: float = 0.0
    """The minimum peak probability of a region."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_fraction(name, value)


class Finding(Protocol):
    """The protocol of a detected polyp or a frame-level classification."""

    @property
    def label(self) -> str:
        """The class name."""

    @property
    def confidence(self) -> float:
        """The probability, from 0 to 1."""

    @property
    def box(self) -> Box | None:
        """The bounding box, or None for a whole frame."""

    @property
    def area(self) -> int | None:
        """The area in pixels, or None for a whole frame."""

    @property
    def id(self) -> int | None:
        """The track ID, or None if the finding is not tracked."""


@dataclass(frozen=True)
class Polyp:
    """A detected lesion: its bounding box, area, confidence and class."""

    box: Box
    area: int
    """The area in pixels."""
    confidence: float
    """The maximum lesion probability over its pixels."""
    label: str = "polyp"
    id: int | None = None
    """The track ID in a video, or None if the polyp is not tracked."""
    class_confidence: float = 1.0
    """The probability of `label` summed over the lesion, as a fraction of that of all classes."""


class ConnectedRegions:
    """The connected regions of an 8-bit or 16-bit map that reach a threshold."""

    def __init__(self, levels: np.ndarray, threshold: float, frame_area: int = 0) -> None:
        """Label the connected components of `levels` at the probability `threshold`.

        Pass `frame_area` if `levels` covers only a crop of the frame.
        """
        self.shape, self.frame_area = levels.shape, frame_area or levels.size
        mask = threshold_levels(levels, threshold)
        self.window = compute_bounding_box(mask, margin=1)
        cropped_mask = mask[self.window.slices]
        count, labels, stats, _ = cv2.connectedComponentsWithStats(cropped_mask.view(np.uint8))
        self.labels: np.ndarray = labels
        self.boxes, self.areas = stats[1:, :4], stats[1:, 4]
        peak_levels = np.zeros(count, levels.dtype)
        np.maximum.at(
            peak_levels, self.labels[cropped_mask], levels[self.window.slices][cropped_mask]
        )
        self.confidences = peak_levels[1:] / np.iinfo(levels.dtype).max

    def select_accepted_regions(self, operating_point: OperatingPoint) -> np.ndarray:
        """Return a bool array of whether each region meets the minima of `operating_point`."""
        is_large = self.areas >= operating_point.min_area * self.frame_area
        return is_large & (self.confidences >= operating_point.min_confidence)

    def compute_mask(self, operating_point: OperatingPoint) -> np.ndarray:
        """Return the (H, W) boolean mask of the regions accepted at `operating_point`."""
        mask = np.zeros(self.shape, bool)
        mask[self.window.slices] = np.concatenate(
            [[False], self.select_accepted_regions(operating_point)]
        ).take(self.labels)
        return mask

    def list_polyps(self, operating_point: OperatingPoint) -> tuple[Polyp, ...]:
        """Return a `Polyp` per region accepted at `operating_point`, by descending confidence."""
        polyps = []
        for index in np.flatnonzero(self.select_accepted_regions(operating_point)):
            x, y, width, height = self.boxes[index].tolist()
            x, y = x + self.window.left, y + self.window.top
            box = Box(x, y, x + width, y + height)
            polyps.append(Polyp(box, int(self.areas[index]), float(self.confidences[index])))
        return tuple(sorted(polyps, key=lambda polyp: -polyp.confidence))


def compute_polyp_mask(levels: np.ndarray, operating_point: OperatingPoint) -> np.ndarray:
    """Return the (H, W) bool polyp mask of uint8 or uint16 `levels` at `operating_point`."""
    if operating_point.min_area or operating_point.min_confidence:
        return ConnectedRegions(levels, operating_point.threshold).compute_mask(operating_point)
    return threshold_levels(levels, operating_point.threshold)


def threshold_levels(levels: np.ndarray, threshold: float) -> np.ndarray:
    """Return a bool mask of the uint8 or uint16 `levels` with probability at least `threshold`."""
    return levels >= math.ceil(threshold * np.iinfo(levels.dtype).max)


def compute_bounding_box(mask: np.ndarray, margin: int = 0) -> Box:
    """Return the bounding box of a boolean `mask`, padded by `margin` and clipped to the frame."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return Box(
        max(x - margin, 0),
        max(y - margin, 0),
        min(x + width + margin, mask.shape[1]),
        min(y + height + margin, mask.shape[0]),
    )
