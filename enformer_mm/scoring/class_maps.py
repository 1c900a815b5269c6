"""Decoding of the classes in saved predictions, for multi-class datasets."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from enformer_mm.data.annotations.mask_file import MaskFile
from enformer_mm.data.label_map import LabelMap
from enformer_mm.data.samples import Sample
from enformer_mm.errors import UserError
from enformer_mm.files.class_masks import read_class_mask
from enformer_mm.files.images import open_image, read_image_size
from enformer_mm.files.mask_values import MaskValue, get_distinct_values
from enformer_mm.files.masks import read_mask
from enformer_mm.postprocessing.lesions import ClassMask, get_lesion_mask

CLASS_MASK_DIRECTORY = "classes"
"""The directory in which `test` saves class masks, a sibling of its `maps` directory."""


@dataclass(frozen=True)
class ClassMaps:
    """The class encoding of a directory of predictions, and a reader for it."""

    label_map: LabelMap
    reference_mask: MaskFile | None = None
    """A ground-truth mask whose encoding the predictions share. None if they use class indices."""

    @classmethod
    def detect_encoding(cls, pairs: Sequence[tuple[Sample, Path]]) -> ClassMaps | None:
        """Return the class encoding of the predictions in `pairs`, or None if they have no classes.

        A single file can be ambiguous, so the values of all files are collected first.
        """
        if not pairs or len((label_map := pairs[0][0].label_map).classes) < 2:
            return None
        mask_values: set[MaskValue] = set()
        for sample, path in pairs:
            with suppress(UserError):  # Scoring reports the error later.
                if read_class_mask(cls.get_mask_path(sample, path)):
                    return cls(label_map)
                if _is_probability_map(path, len(label_map.classes)):
                    return None
                mask_values.update(read_mask(path, literal=True).values)
        masks = (
            annotation
            for sample, _ in pairs
            if isinstance(annotation := sample.annotation, MaskFile)
        )
        reference_mask = next(masks, MaskFile(Path()))
        if all(
            _has_class_name(mask_value, reference_mask, label_map) for mask_value in mask_values
        ):
            return cls(label_map, reference_mask)
        if all(
            mask_value.is_exact and mask_value.value <= len(label_map.classes)
            for mask_value in mask_values
        ):
            return cls(label_map)
        if len(distinct_values := get_distinct_values(mask_values)) == 1:
            return None
        raise UserError(
            f"{pairs[0][1].parent}: these masks use {', '.join(distinct_values)}. Encode classes "
            "as the ground-truth masks do, or number them from 1 in this order: "
            f"{', '.join(label_map.classes)}."
        )

    @staticmethod
    def get_mask_path(sample: Sample, map_path: Path) -> Path:
        """Return the path of the class mask saved with `map_path`, or `map_path` if none exists."""
        relative_path = Path(sample.set_name, f"{sample.name}.png")
        if len((map_path := map_path.resolve()).parents) > len(relative_path.parts):
            mask_path = (
                map_path.parents[len(relative_path.parts)] / CLASS_MASK_DIRECTORY / relative_path
            )
            if (
                mask_path.is_file()
                and map_path.parents[len(relative_path.parts) - 1].name == "maps"
            ):
                return mask_path
        return map_path

    def read_mask(self, path: Path) -> ClassMask:
        """Read the predicted mask at `path`, with its classes indexed as in `label_map`."""
        names = self.label_map.classes
        if stored_mask := read_class_mask(path):
            if unknown_classes := [name for name in stored_mask[1] if name not in names]:
                raise UserError(
                    f"{path}: predicts {', '.join(unknown_classes)}, but the data's classes are "
                    f"{', '.join(names)}. Map them to the same names with --classes."
                )
            labels = _remap_labels(
                stored_mask[0], (names.index(name) + 1 for name in stored_mask[1])
            )
        elif self.reference_mask:
            rasterized = MaskFile(path, self.reference_mask.value_names).rasterize_labels(
                self.label_map, lambda: read_image_size(path)
            )
            labels = rasterized.labels * get_lesion_mask(rasterized.labels)
        else:
            mask = read_mask(path, literal=True)
            labels = _remap_labels(mask.regions, (mask_value.value for mask_value in mask.values))
        return ClassMask(labels, names)


def _is_probability_map(path: Path, class_count: int) -> bool:
    """Return whether the image at `path` is greyscale with more than `class_count` + 1 levels."""
    with open_image(path) as image:
        if image.mode in ("RGB", "RGBA", "P"):
            pixels = np.asarray(image.convert("RGB"))
            if (pixels != pixels[..., :1]).any():
                return False
        return len(np.unique(np.asarray(image.convert("F")))) > class_count + 1


def _has_class_name(mask_value: MaskValue, reference_mask: MaskFile, label_map: LabelMap) -> bool:
    """Return whether `mask_value` matches a rule of `label_map` or a name in `reference_mask`."""
    return any(
        mask_value.score_match(value_name)
        for value_name, _ in (*label_map.rules, *reference_mask.value_names)
    )


def _remap_labels(values: np.ndarray, new_indices: Iterable[int]) -> np.ndarray:
    """Return uint8 `values` with 1, 2, ... replaced by the entries of `new_indices`."""
    return cv2.LUT(values, np.array([0, *new_indices, *[0] * 255][:256], np.uint8))
