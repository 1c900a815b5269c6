"""Vector shapes and run-length masks from annotation tools, and their rasterization."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from enformer_mm.data.annotations.base import RasterizedAnnotation, Size
from enformer_mm.data.annotations.geometry import (
    compute_bounds,
    compute_overlap,
    has_area,
    measure_rectangle,
)
from enformer_mm.data.label_map import BACKGROUND, IGNORED, Label, LabelMap
from enformer_mm.errors import UserError
from enformer_mm.files.images import require_size_within_limit
from enformer_mm.files.text import wrap_parse_errors

POINT_BYTES = 16
"""The length of one point from `pack_floats`."""
_MIN_IOU_SAME_CLASS, _MIN_IOU_OTHER_CLASS = 0.2, 0.9
"""For a box to accompany an outline. Annotators edit a polygon and leave its imported box."""


class Geometry(ABC):
    """A region of an image that can be rasterized."""

    __slots__ = ()

    @abstractmethod
    def to_mask(self, size: Size) -> np.ndarray:
        """Return the (H, W) Boolean mask of the region in an image of `size`."""

    def measure_rectangle(self, get_image_size: Callable[[], Size]) -> tuple[int, int] | None:
        """Return the side lengths in pixels if the geometry is a rectangle, or else None."""
        return None


@dataclass(frozen=True, slots=True)
class Shape:
    """One labelled object of an annotation."""

    label: Label
    geometry: Geometry | str
    """For a shape that outlines no region, the name of its type: 'polyline', 'point'."""
    is_predicted: bool = False
    """Whether the file says that a model predicted it, by a confidence or a source."""


@dataclass(frozen=True, slots=True)
class ShapeAnnotation:
    """An annotation made of shapes, in which later shapes occlude earlier ones."""

    path: Path
    shapes: tuple[Shape, ...]
    size: Size | None = None
    """The image size, if the file states it."""
    image_name: str = field(default="", compare=False)
    """For error messages, where one file annotates many images."""

    @property
    def names(self) -> Iterable[str]:
        """The label name of each shape."""
        return (shape.label.name for shape in self.shapes if shape.label.name is not None)

    def rasterize_labels(
        self, label_map: LabelMap, get_image_size: Callable[[], Size]
    ) -> RasterizedAnnotation:
        """Return the (H, W) class indices of the shapes under `label_map`.

        Raises:
            UserError: If a selected shape is a bounding box or has an unsupported type, or if all
                shapes of a lesion class rasterize to empty masks.
        """
        size = self.size or get_image_size()
        require_size_within_limit(self.path, *size)
        class_has_pixels: dict[str, bool] = {}
        with wrap_geometry_errors(self.path):  # The file may state a negative size.
            labels = np.zeros(size, np.uint8)
        for shape in self.select_shapes(label_map, lambda: size):
            if isinstance(shape.geometry, str | BoundingBox):
                raise self._create_unsupported_shape_error(shape)
            with wrap_geometry_errors(self.path):
                mask = shape.geometry.to_mask(size)
            labels[mask] = label_map.get_index(shape.label)
            if name := get_lesion_class(shape, label_map):
                class_has_pixels[name] = class_has_pixels.get(name) or bool(mask.any())
        if empty_classes := [
            name for name, has_pixels in class_has_pixels.items() if not has_pixels
        ]:
            raise UserError(
                f"{self.path}: the outline of {empty_classes[0]}{self._format_image_name()} "
                "encloses no pixel: it has too few points, no area, or lies outside the image. "
                "Redraw it, or delete it if the image shows no lesion."
            )
        return RasterizedAnnotation(labels, frozenset(shape.label for shape in self.shapes))

    def select_shapes(self, label_map: LabelMap, get_image_size: Callable[[], Size]) -> list[Shape]:
        """Return the shapes that `label_map` maps, except boxes that duplicate an outline."""
        # An unused shape over a polyp, such as a highlight, must not erase the polyp's pixels.
        shapes = [shape for shape in self.shapes if label_map.get_class(shape.label) is not None]
        if len(shapes) < 2:
            return shapes
        boxes: list[tuple[int, str, Geometry]] = []
        outlines: list[tuple[int, str, Geometry]] = []
        for index, shape in enumerate(shapes):
            if isinstance(geometry := shape.geometry, Geometry) and (
                name := get_lesion_class(shape, label_map)
            ):
                with wrap_geometry_errors(self.path):
                    rectangle_size = geometry.measure_rectangle(get_image_size)
                is_box = isinstance(geometry, BoundingBox) or rectangle_size
                (boxes if is_box else outlines).append((index, name, geometry))
        if not (boxes and outlines):
            return shapes
        size = get_image_size()
        require_size_within_limit(self.path, *size)
        with wrap_geometry_errors(self.path):
            bounds = {
                index: compute_bounds(geometry.to_mask(size))
                for index, _, geometry in (*boxes, *outlines)
            }
        redundant_indices = {
            box_index
            for box_index, box_class, _ in boxes
            for outline_index, outline_class, _ in outlines
            if compute_overlap(bounds[box_index], bounds[outline_index])
            >= (_MIN_IOU_SAME_CLASS if box_class == outline_class else _MIN_IOU_OTHER_CLASS)
        }
        return [shape for index, shape in enumerate(shapes) if index not in redundant_indices]

    def _create_unsupported_shape_error(self, shape: Shape) -> UserError:
        shape_type = shape.geometry if isinstance(shape.geometry, str) else "box"
        return UserError(
            f"{self.path}: marks {shape.label.name}{self._format_image_name()} with a "
            f"{shape_type}, and not an outline. Export polygons or masks, delete the {shape_type} "
            "if it marks no lesion, or select other labels with --classes."
        )

    def _format_image_name(self) -> str:
        return f" ({self.image_name})" if self.image_name else ""


def wrap_geometry_errors(path: Path) -> AbstractContextManager[None]:
    """Return a context manager that converts geometry errors in `path` to `UserError`.

    A `Geometry` stores only packed numbers, so a type, key or attribute error is a bug.
    """
    return wrap_parse_errors(
        path, "as an annotation", bug_types=(AttributeError, KeyError, TypeError)
    )


def get_lesion_class(shape: Shape, label_map: LabelMap) -> str | None:
    """Return the class of `shape`, or None if it is background, ignored or unused."""
    name = label_map.get_class(shape.label)
    return None if name in (BACKGROUND, IGNORED) else name


@dataclass(frozen=True, slots=True)
class Polygons(Geometry):
    """Polygons with pixel centres at .5, as in COCO, YOLO, CVAT and Label Studio."""

    rings: tuple[bytes, ...]
    """Each is the result of `pack_floats` on x, y, x, y and so on."""
    relative: bool = False
    """Whether 1 is the image's width or height."""

    def to_mask(self, size: Size) -> np.ndarray:
        """Return the (H, W) Boolean mask of the union of the rings."""
        from pycocotools import mask as coco_mask

        extent = np.array(size[::-1])
        rings = [unpack_points(ring) * (extent if self.relative else 1) for ring in self.rings]
        # pycocotools visits every pixel of an edge, however far outside the image.
        clipped = (ring.clip(-extent, 2 * extent) for ring in rings)
        valid_rings = [ring.ravel().tolist() for ring in clipped if has_area(ring)]
        if not valid_rings:
            return np.zeros(size, bool)
        rle = coco_mask.merge(coco_mask.frPyObjects(valid_rings, *size))
        return coco_mask.decode(rle).view(bool)

    def measure_rectangle(self, get_image_size: Callable[[], Size]) -> tuple[int, int] | None:
        """Return the side lengths in pixels if the only ring is a rectangle, or else None."""
        # Roboflow repeats the first corner at the end.
        if len(self.rings) != 1 or len(self.rings[0]) // POINT_BYTES not in (4, 5):
            return None
        scale = get_image_size()[::-1] if self.relative else 1
        return measure_rectangle(unpack_points(self.rings[0]) * scale)

    @property
    def has_too_few_points(self) -> bool:
        """Whether no ring has three points."""
        return all(len(ring) < 3 * POINT_BYTES for ring in self.rings)


@dataclass(frozen=True, slots=True)
class BoundingBox(Geometry):
    """A bounding box, which is skipped if it duplicates an outline and is otherwise rejected."""

    corners: Polygons

    def to_mask(self, size: Size) -> np.ndarray:
        """Return the (H, W) Boolean mask of the box."""
        return self.corners.to_mask(size)


def create_box(
    left: float, top: float, width: float, height: float, *, relative: bool = False
) -> BoundingBox:
    """Return an axis-aligned `BoundingBox`. If `relative`, coordinates are normalized to [0, 1]."""
    right, bottom = left + width, top + height
    return BoundingBox(
        Polygons((pack_floats((left, top, right, top, right, bottom, left, bottom)),), relative)
    )


@dataclass(frozen=True, slots=True)
class RunLengthMask(Geometry):
    """Alternating run lengths of background and foreground within a box."""

    lengths: bytes
    box: tuple[int, int, int, int]
    """Left, top, width and height."""
    by_column: bool = False

    def to_mask(self, size: Size) -> np.ndarray:
        """Return the (H, W) Boolean mask that the runs encode."""
        left, top, width, height = self.box
        lengths = np.frombuffer(self.lengths).astype(np.int64)
        if lengths.sum() != width * height:
            raise ValueError(
                f"a run-length mask has {lengths.sum()} pixels, but its size is {width}×{height}"
            )
        if top + height > size[0] or left + width > size[1]:
            raise ValueError("a run-length mask does not fit its image")
        mask = np.zeros(size, bool)
        runs = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
        patch = runs.reshape((height, width), order="F" if self.by_column else "C")
        mask[top : top + height, left : left + width] = patch
        return mask


def pack_floats(numbers: Iterable[float]) -> bytes:
    """Return `numbers` as float64 bytes, which are hashable and a quarter of a list's size."""
    return array("d", numbers).tobytes()


def unpack_points(ring: bytes) -> np.ndarray:
    """Return the (N, 2) points of the packed `ring`; raise `ValueError` if any is non-finite."""
    points = np.frombuffer(ring).reshape(-1, 2)
    if not np.isfinite(points).all():
        raise ValueError("a point is not a number")
    return points


def sample_ellipse(radii: tuple[float, float]) -> np.ndarray:
    """Return (90, 2) points on the ellipse with these `radii` around the origin."""
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1) * radii


def create_rectangle(width: float, height: float) -> np.ndarray:
    """Return the (4, 2) corners of an axis-aligned `width` × `height` rectangle at the origin."""
    return np.array([(0, 0), (width, 0), (width, height), (0, height)], float)


def transform_polygon(points: np.ndarray, degrees: float, origin: tuple[float, float]) -> Polygons:
    """Return (N, 2) `points` rotated clockwise by `degrees`, then translated to `origin`."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return Polygons((pack_floats((points @ [[cos, sin], [-sin, cos]] + origin).ravel()),))
