"""The interface that every annotation format implements."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np

from enformer_mm.data.annotations.identifiers import Identifiers
from enformer_mm.data.label_map import Label, LabelMap
from enformer_mm.files.text import normalize_unicode

type Size = tuple[int, int]
"""Height and width."""


@dataclass(frozen=True)
class RasterizedAnnotation:
    """An annotation as an array of class indices, with the labels that it contains."""

    labels: np.ndarray
    """(H, W) uint8: 0 for background, a class index from 1, or `IGNORE_INDEX`."""
    present_labels: frozenset[Label] = frozenset()
    orientation: int | None = None
    """For a mask file, the EXIF orientation that was undone."""


class Annotation(Protocol):
    """The ground truth of one image, rasterized on demand."""

    @property
    def path(self) -> Path:
        """The file that contains the annotation."""

    @property
    def names(self) -> Iterable[str]:
        """The possible label names, determined without decoding pixels."""

    def rasterize_labels(
        self, label_map: LabelMap, get_image_size: Callable[[], Size]
    ) -> RasterizedAnnotation:
        """Return the (H, W) class indices under `label_map`.

        `get_image_size` is called only if the annotation does not store the image size.
        """


@dataclass(frozen=True, slots=True)
class AnnotationEntry:
    """One image's record in an annotation file."""

    file: Path
    image: str
    """The image reference as the tool wrote it, often a path on another machine."""
    annotation: Annotation | None = None
    tags: tuple[str, ...] = ()
    """Image-level labels: CVAT tags, LabelMe flags or Label Studio choices."""
    subset: str = ""
    identifiers: Identifiers = ()
    has_embedded_image: bool = False
    """Whether `file` contains the image itself."""

    @property
    def label(self) -> str | None:
        """The image's class, if it has exactly one tag."""
        return intern_label(self.tags[0]).name if len(self.tags) == 1 else None


@cache
def intern_label(name: str) -> Label:
    """Return the cached `Label` instance for `name`."""
    return Label(normalize_unicode(name.strip()))
