"""One row of the sample table: an image, its metadata, and access to its labels."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from enformer_mm.data.annotations.base import Annotation, RasterizedAnnotation, Size
from enformer_mm.data.annotations.identifiers import Identifiers
from enformer_mm.data.label_map import IGNORE_INDEX, LabelMap
from enformer_mm.files.images import read_image_size

__all__ = ["IGNORE_INDEX", "POLYP_FREE", "SPLIT_NAMES", "Sample"]

SPLIT_NAMES = ("train", "val", "test")
POLYP_FREE = "polyp-free"
_DEFAULT_LABEL_MAP = LabelMap()


@dataclass(frozen=True, slots=True)
class Sample:
    """One image of DATA, with its annotation or class."""

    name: str
    """The path inside its set, without the suffix."""
    set_name: str
    image: Path
    annotation: Annotation | None = None
    """None for a frame with no polyp, and for classification."""
    label: str | None = None
    group: str | None = None
    split: str | None = None
    """One of `SPLIT_NAMES`, if the user's directories or lists specify it."""
    finding: str | None = None
    """The class of an image that is read for segmentation, kept for the manifest."""
    label_map: LabelMap = field(default=_DEFAULT_LABEL_MAP, repr=False)
    # `scan_samples` fills in the remaining fields.
    digest: str = ""
    fingerprint: str = field(default="", repr=False)
    """Empty for an image whose contrast is too low to match."""
    descriptor: bytes = field(default=b"", repr=False)
    """The quantized texture vector that `duplicates.compute_descriptor` returns."""
    size: Size = (0, 0)
    class_areas: tuple[float, ...] = ()
    """The fraction of the image that each class covers."""
    label_digest: str = ""
    """A digest of its labels, or of its class's name."""
    identifiers: Identifiers = field(default=(), repr=False, compare=False)
    """(source, value) for each column, field or name that identifies its patient, exam or video."""

    @property
    def polyp_area(self) -> float:
        """The total area fraction of all classes in the image."""
        return sum(self.class_areas, 0.0)

    @property
    def stratum(self) -> str:
        """The stratification key: the label, the class with the largest area, or `POLYP_FREE`."""
        if self.label is not None:
            return self.label
        if not self.polyp_area:
            return POLYP_FREE
        return max(zip(self.class_areas, self.label_map.classes, strict=True))[1]

    def read_labels(self) -> np.ndarray:
        """Return (H, W) uint8 labels: 0 for background, a class index from 1, or `IGNORE_INDEX`."""
        return self.rasterize().labels

    def rasterize(self) -> RasterizedAnnotation:
        """Return the `RasterizedAnnotation`, which is all background if `annotation` is None."""
        if self.annotation is None:
            return RasterizedAnnotation(np.zeros(self._get_size(), np.uint8))
        return self.annotation.rasterize_labels(self.label_map, self._get_size)

    def _get_size(self) -> Size:
        return self.size if any(self.size) else read_image_size(self.image)
