"""Set-wide checks of shapes: boxes stored as outlines, predictions and degenerate polygons."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np

from enformer_mm.data.annotations import geometry
from enformer_mm.data.annotations.shapes import (
    Geometry,
    Polygons,
    Shape,
    ShapeAnnotation,
    get_lesion_class,
    wrap_geometry_errors,
)
from enformer_mm.data.annotations.yolo import YoloFile
from enformer_mm.data.label_map import LabelMap
from enformer_mm.data.layouts.listing import Listing
from enformer_mm.data.samples import Sample
from enformer_mm.errors import UserError, format_truncated_list
from enformer_mm.files.images import read_image_size

type _SetAndClass = tuple[str, str]
type _RectangleSize = tuple[int, int]

_MAX_SAMPLED_MASKS = 16
_MIN_DISTINCT_BOX_SIZES = 5


def check_shapes(samples: Sequence[Sample], listing: Listing) -> None:
    """Report bounding boxes, predictions and degenerate polygons in `samples` to `listing`."""
    label_map = LabelMap()
    if listing.source.classes:
        labels = {
            name for sample in samples if sample.annotation for name in sample.annotation.names
        }
        label_map = LabelMap.from_option(listing.source.classes, labels)
    shape_counts: Counter[_SetAndClass] = Counter()
    rectangles: dict[_SetAndClass, list[tuple[Sample, _RectangleSize]]] = defaultdict(list)
    predicted_images: dict[Path, None] = {}
    degenerate_images: dict[Path, None] = {}
    deferred_samples = []
    for sample in samples:
        if _can_defer_parsing(sample):
            deferred_samples.append(sample)
            continue
        for shape, class_name, rectangle_size in _measure_shapes(sample, label_map):
            shape_counts[sample.set_name, class_name] += 1
            if rectangle_size:
                rectangles[sample.set_name, class_name].append((sample, rectangle_size))
            if shape.is_predicted:
                predicted_images[sample.image] = None
            if isinstance(shape.geometry, Polygons) and shape.geometry.has_too_few_points:
                degenerate_images[sample.image] = None
    for sample in deferred_samples if rectangles else ():
        for _, class_name, _ in _measure_shapes(sample, label_map):
            shape_counts[sample.set_name, class_name] += 1
    for key, matches in rectangles.items():
        _report_rectangles(key, matches, shape_counts[key], listing)
    if not rectangles:
        listing.warnings += _iter_filled_box_warnings(samples, label_map)
    if predicted_images:
        listing.warnings.append(
            f"{len(predicted_images)} images have outlines with a model's confidence or source. "
            "They are not ground truth until somebody has reviewed them: "
            f"{format_truncated_list(list(predicted_images))}"
        )
    if degenerate_images:
        listing.warnings.append(
            f"Not using the shapes with fewer than three points on {len(degenerate_images)} "
            f"images: {format_truncated_list(list(degenerate_images))}"
        )


def _can_defer_parsing(sample: Sample) -> bool:
    """Return whether `sample` has a YOLO file that affects only the shape count.

    The count is needed only if there are rectangles, and parsing dominates the listing time.
    """
    if isinstance(sample.annotation, YoloFile):
        with suppress(UserError):
            return sample.annotation.has_only_many_vertex_polygons()
    return False


def _measure_shapes(
    sample: Sample, label_map: LabelMap
) -> list[tuple[Shape, str, _RectangleSize | None]]:
    """Return (shape, class name, rectangle size) for each lesion shape of `sample`.

    The size is the pair of side lengths, or None if the shape is not a rectangle.
    """
    annotation = sample.annotation
    if not isinstance(annotation, ShapeAnnotation | YoloFile):
        return []
    with suppress(UserError):  # `scan_samples` reports an unreadable file.
        if isinstance(annotation, YoloFile):
            annotation = annotation.read_shapes()
        get_size = partial(_get_image_size, annotation, sample.image)
        lesions = [
            (shape, class_name.casefold(), shape.geometry)
            for shape in annotation.select_shapes(label_map, get_size)
            if isinstance(shape.geometry, Geometry)
            and (class_name := get_lesion_class(shape, label_map))
        ]
        with wrap_geometry_errors(annotation.path):
            return [
                (shape, name, outline.measure_rectangle(get_size))
                for shape, name, outline in lesions
            ]
    return []


def _get_image_size(annotation: ShapeAnnotation, image: Path) -> tuple[int, int]:
    return annotation.size or read_image_size(image)


def _iter_filled_box_warnings(samples: Sequence[Sample], label_map: LabelMap) -> Iterator[str]:
    """Yield a warning message per set in `samples` whose sampled masks are filled rectangles."""
    samples_by_set = defaultdict(list)
    for sample in samples:
        if sample.annotation:
            samples_by_set[sample.set_name].append(sample)
    for set_name, annotated_samples in samples_by_set.items():
        sampled_subset = annotated_samples[
            :: math.ceil(len(annotated_samples) / _MAX_SAMPLED_MASKS)
        ]
        # Lazy, so that an ordinary set costs one mask.
        sizes = list(
            takewhile(bool, (_measure_filled_box(sample, label_map) for sample in sampled_subset))
        )
        if (
            len(sizes) == len(sampled_subset)
            and len(set(sizes) - {(0, 0)}) >= _MIN_DISTINCT_BOX_SIZES
        ):
            yield (
                f"{set_name}: each of {len(sampled_subset)} sampled masks is a filled rectangle or "
                "empty. If they were made from bounding boxes, they are not outlines, and Dice "
                "against "
                "them does not measure segmentation."
            )


def _measure_filled_box(sample: Sample, label_map: LabelMap) -> _RectangleSize | None:
    """Return the (width, height) in pixels of the filled rectangle in the mask of `sample`.

    Return (0, 0) for an empty mask, and None for a non-rectangular or unreadable mask.
    """
    with suppress(UserError):
        if sample.annotation and not label_map.rules:
            label_map = LabelMap.from_names(sample.annotation.names)
        mask = replace(sample, label_map=label_map).read_labels() > 0
        left, top, right, bottom = geometry.compute_bounds(mask)
        width, height = right - left, bottom - top
        return (width, height) if np.count_nonzero(mask) == width * height else None
    return None


def _report_rectangles(
    key: _SetAndClass,
    rectangles: list[tuple[Sample, _RectangleSize]],
    shape_count: int,
    listing: Listing,
) -> None:
    """Add an error or a warning to `listing` for the `rectangles` of the set and class `key`.

    An error is added if `rectangles` vary in size and their count exceeds half of `shape_count`.
    """
    set_name, class_name = key
    images = format_truncated_list(list(dict.fromkeys(sample.image for sample, _ in rectangles)))
    summary = f"{len(rectangles)} of the {shape_count} shapes of {class_name} in {set_name}"
    # Bounding boxes vary in size. A constant rectangle is a fixed region, such as a text panel.
    is_constant = len({size for _, size in rectangles}) == 1
    if 2 * len(rectangles) > shape_count and not is_constant:
        listing.errors.add_message(
            f"{listing.document or listing.root}: {summary} are rectangles ({images}), so they are "
            "boxes and not outlines. Draw polygons or masks, or select other labels with "
            "--classes. If the regions really are rectangular, export them as mask images."
        )
    else:
        listing.warnings.append(
            f"{summary} are rectangles, which are read as filled outlines. Redraw any that is a "
            f"bounding box: {images}"
        )
