"""A mask file, with the label names that its dataset assigns to pixel values or colours."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from enformer_mm.data.annotations.base import RasterizedAnnotation, Size
from enformer_mm.data.label_map import IGNORED, Label, LabelMap
from enformer_mm.files.mask_values import VOC_VOID, MaskValue
from enformer_mm.files.masks import read_mask, remap_labels

type ValueNames = tuple[tuple[str, str], ...]
"""Pairs of a pixel value or a colour, and its label name."""
VOID = ("255", IGNORED)
"""As in VOC and mmseg. It applies only to masks of class indices: alone, 255 is a white lesion."""
_CLASS_INDEX_LIMIT = 32


@dataclass(frozen=True, slots=True)
class MaskFile:
    """An annotation that is stored as a mask image."""

    path: Path
    value_names: ValueNames = ()

    @property
    def names(self) -> Iterable[str]:
        """The label names in `value_names`."""
        return (name for _, name in self.value_names)

    def rasterize_labels(
        self, label_map: LabelMap, get_image_size: Callable[[], Size]
    ) -> RasterizedAnnotation:
        """Read the mask and return its (H, W) class indices under `label_map`."""
        mask = read_mask(self.path, literal=bool(self.value_names or label_map.rules))
        labels = [
            Label(self._find_label_name(mask_value, mask.values), mask_value)
            for mask_value in mask.values
        ]
        indices = dict(enumerate(map(label_map.get_index, labels), start=1))
        if any(key in ("0", "black", "#000000") for key, _ in label_map.rules):
            indices[0] = label_map.get_index(
                background := Label("background", MaskValue.from_grey(0))
            )
            labels.append(background)
        return RasterizedAnnotation(
            remap_labels(mask.regions, indices), frozenset(labels), mask.orientation
        )

    def _find_label_name(
        self, mask_value: MaskValue, mask_values: tuple[MaskValue, ...]
    ) -> str | None:
        """Return the label name of `mask_value`, an element of `mask_values`, or None."""
        key, name = max(
            self.value_names, key=lambda entry: mask_value.score_match(entry[0]), default=("", "")
        )
        has_class_indices = (
            any(other.value < _CLASS_INDEX_LIMIT for other in mask_values) and len(mask_values) > 1
        )
        if key and mask_value.score_match(key) and ((key, name) != VOID or has_class_indices):
            return name
        if mask_value.colour == VOC_VOID:
            return IGNORED
        classes = {name for name in self.names if Label(name).is_class}
        return (
            classes.pop() if len(classes) == len(mask_values) == 1 and mask_value.is_white else None
        )
