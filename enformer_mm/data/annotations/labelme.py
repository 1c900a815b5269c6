"""LabelMe's JSON file per image. Shapes are rasterized as in LabelMe's mask export."""

import io
from base64 import b64decode
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from enformer_mm.data.annotations import geometry
from enformer_mm.data.annotations.base import AnnotationEntry, Size, intern_label
from enformer_mm.data.annotations.identifiers import (
    extract_identifiers,
    extract_shape_identifiers,
    partition_tags,
)
from enformer_mm.data.annotations.shapes import (
    POINT_BYTES,
    Geometry,
    Polygons,
    Shape,
    ShapeAnnotation,
    create_rectangle,
    pack_floats,
    unpack_points,
)

_REGION_SHAPE_TYPES = ("polygon", "rectangle", "oriented_rectangle", "rotation", "circle", "mask")
_STANDARD_SHAPE_FIELDS = frozenset(("label", "points", "shape_type", "group_id", "mask"))


@dataclass(frozen=True, slots=True)
class LabelMeGeometry(Geometry):
    """A LabelMe polygon, rectangle, circle or mask, in pixel coordinates."""

    shape_type: str
    points: bytes
    png: bytes = b""
    """For a mask shape, the encoded patch inside the box that its two points span."""

    def to_mask(self, size: Size) -> np.ndarray:
        """Return the bool mask of shape `size`, including the boundary pixels."""
        points = unpack_points(self.points).clip(-max(size), 2 * max(size))
        canvas = Image.new("1", size[::-1])
        draw, top_left, bottom_right = (
            ImageDraw.Draw(canvas),
            points.min(axis=0),
            points.max(axis=0),
        )
        if self.shape_type == "mask":
            try:
                patch = Image.open(io.BytesIO(self.png)).convert("L")
            except OSError, Image.DecompressionBombError:
                raise ValueError("a shape's mask is not an image") from None
            canvas.paste(
                Image.fromarray(np.asarray(patch) > 0), (int(top_left[0]), int(top_left[1]))
            )
        elif self.shape_type == "circle":
            radius = np.linalg.norm(points[1] - points[0])
            if radius:
                draw.ellipse([*(points[0] - radius), *(points[0] + radius)], fill=1)
        elif self.shape_type == "rectangle":
            if (bottom_right > top_left).all():
                draw.rectangle([*top_left, *bottom_right], fill=1)
        elif geometry.has_area(points):
            draw.polygon(points.ravel().tolist(), fill=1, outline=1)
        return np.asarray(canvas.convert("L")) > 0

    def measure_rectangle(self, get_image_size: Callable[[], Size]) -> tuple[int, int] | None:
        """Return the side lengths in pixels if the shape is a rectangle, or else None."""
        if self.shape_type == "rectangle":
            return geometry.measure_rectangle(
                create_rectangle(*np.ptp(unpack_points(self.points), axis=0))
            )
        if self.shape_type in ("mask", "circle") or len(self.points) // POINT_BYTES not in (4, 5):
            return None
        return geometry.measure_rectangle(unpack_points(self.points))


def is_labelme(contents: Any) -> bool:
    """Return whether the parsed JSON `contents` are a LabelMe file."""
    shapes = contents.get("shapes") if isinstance(contents, dict) else None
    return isinstance(shapes, list) and (
        "imagePath" in contents
        or all(isinstance(shape, dict) and shape.keys() & {"label", "points"} for shape in shapes)
    )


def parse_labelme(path: Path, contents: dict[str, Any]) -> AnnotationEntry:
    """Return the `AnnotationEntry` for the LabelMe `contents`, with the enabled flags as tags."""
    size = int(contents.get("imageHeight") or 0), int(contents.get("imageWidth") or 0)
    annotation = ShapeAnnotation(
        path, tuple(map(_parse_shape, contents["shapes"])), size if all(size) else None
    )
    flags = contents.get("flags") or {}
    flag_fields = dict(extract_identifiers(flags))
    tags, tag_identifiers = partition_tags(
        name for name, is_set in flags.items() if is_set and name not in flag_fields
    )
    identifiers = [*extract_identifiers(contents), *tag_identifiers]
    for shape_record in contents["shapes"]:
        if fields := {
            key: shape_record[key] for key in shape_record if key not in _STANDARD_SHAPE_FIELDS
        }:
            identifiers += extract_shape_identifiers(fields)
    return AnnotationEntry(
        path,
        contents.get("imagePath") or path.name,
        annotation,
        tags,
        identifiers=tuple(dict.fromkeys(identifiers)),
        has_embedded_image=bool(contents.get("imageData")),
    )


def _parse_shape(shape_record: dict[str, Any]) -> Shape:
    shape_type, label = (
        shape_record.get("shape_type") or "polygon",
        intern_label(str(shape_record["label"])),
    )
    if shape_type not in _REGION_SHAPE_TYPES:
        return Shape(label, str(shape_type))
    if len(shape_record["points"]) < (3 if shape_type == "polygon" else 2):
        return Shape(label, Polygons(()))
    png = b64decode(shape_record["mask"]) if shape_type == "mask" else b""
    return Shape(
        label,
        LabelMeGeometry(shape_type, pack_floats(chain.from_iterable(shape_record["points"])), png),
    )
