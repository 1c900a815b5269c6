"""YOLO polygons: a label file per image, and a file of class names in an ancestor directory."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from enformer_mm.data.annotations.base import RasterizedAnnotation, Size
from enformer_mm.data.annotations.shapes import (
    Polygons,
    Shape,
    ShapeAnnotation,
    create_box,
    pack_floats,
    unpack_points,
)
from enformer_mm.data.label_map import POLYP, Label, LabelMap
from enformer_mm.errors import BUG_TYPES, UserError, wrap_errors
from enformer_mm.files.directories import list_files
from enformer_mm.files.mask_values import MaskValue
from enformer_mm.files.text import (
    normalize_unicode,
    read_lines,
    read_text,
    wrap_parse_errors,
)

NAME_LISTS = ("classes.txt", "obj.names")
_SEARCH_DEPTH = 5
_MAX_RECTANGLE_FIELDS = 11
"""A class index and five points, since Roboflow repeats the first corner at the end."""
_NAMES_KEY = re.compile(r"^names\s*:", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class YoloFile:
    """An annotation that is stored as a YOLO label file, with the dataset's class names."""

    path: Path
    names: tuple[str, ...]

    def rasterize_labels(
        self, label_map: LabelMap, get_image_size: Callable[[], Size]
    ) -> RasterizedAnnotation:
        """Read the file and return its (H, W) class indices under `label_map`.

        Shapes are rasterized in descending order of area, as in Ultralytics.
        """
        shapes = list(self.read_shapes().shapes)
        with wrap_parse_errors(self.path, "as YOLO labels", bug_types=BUG_TYPES):
            shapes.sort(key=_compute_area, reverse=True)
        return ShapeAnnotation(self.path, tuple(shapes)).rasterize_labels(label_map, get_image_size)

    def read_shapes(self) -> ShapeAnnotation:
        """Parse the label file and return a `ShapeAnnotation` with the shapes in line order."""
        shapes = []
        for line_number, line in enumerate(read_text(self.path, "error").splitlines(), start=1):
            with wrap_errors(
                (ValueError, OverflowError),
                f"{self.path}: line {line_number} is not a class index followed by pairs of x and "
                "y, each from 0 to 1, and an optional confidence. Correct or delete the line.",
            ):
                if row := list(map(float, line.split())):
                    shapes.append(self._parse_shape(row))
        return ShapeAnnotation(self.path, tuple(shapes))

    def has_only_many_vertex_polygons(self) -> bool:
        """Return whether every line's field count implies over five points and no confidence.

        A line with such a field count cannot encode a box, a rectangle, a prediction or a polygon
        with too few points.
        """
        field_counts = (len(line.split()) for line in read_text(self.path, "error").splitlines())
        return all(count > _MAX_RECTANGLE_FIELDS and count % 2 for count in field_counts if count)

    def _parse_shape(self, row: list[float]) -> Shape:
        class_index, *points = row
        if class_index != int(class_index) or not 0 <= class_index < len(self.names):
            raise UserError(
                f"{self.path}: has class {class_index:g}, which has no name. List all classes "
                "under `names` in a data.yaml beside images/ and labels/."
            )
        label = _create_label(self.names[int(class_index)], int(class_index))
        has_confidence = len(points) % 2 == 1
        if has_confidence and not 0 <= points.pop() <= 1:
            raise ValueError("the confidence is outside 0 to 1")
        if len(points) == 4:
            x, y, width, height = points
            box = create_box(x - width / 2, y - height / 2, width, height, relative=True)
            return Shape(label, box, has_confidence)
        if max(points, default=0) > 1.5:
            raise ValueError("the coordinates are not normalized")
        return Shape(label, Polygons((pack_floats(points),), relative=True), has_confidence)


@cache
def _create_label(name: str, class_index: int) -> Label:
    return Label(name, MaskValue.from_grey(class_index))


def find_dataset_yaml(directory: Path) -> tuple[Path, dict[str, Any]] | None:
    """Return the path and contents of the dataset YAML in `directory`, or None if absent."""
    paths = sorted(list_files(directory, (".yaml", ".yml")), key=lambda path: path.stem != "data")
    return next(((path, config) for path in paths if (config := load_dataset_yaml(path))), None)


def load_dataset_yaml(path: Path) -> dict[str, Any] | None:
    """Return the parsed YAML at `path`, or None unless it has a YOLO `names` list or dict."""
    import yaml

    if "names" not in (text := read_text(path)):
        return None
    try:
        with wrap_errors(
            (yaml.YAMLError, RecursionError),
            lambda error: f"{path}: not valid YAML ({' '.join(str(error).split())}).",
        ):
            contents = yaml.load(text, yaml.BaseLoader)  # Strings only: a class may be named "no".
    except UserError:
        if _NAMES_KEY.search(text):
            raise
        return None  # Another program's file, such as a template.
    is_yolo = isinstance(contents, dict) and isinstance(contents.get("names"), list | dict)
    return contents if is_yolo else None


def parse_class_names(path: Path, config: dict[str, Any]) -> tuple[str, ...]:
    """Return the class names in `config`, the parsed YAML at `path`, ordered by class index."""
    with wrap_parse_errors(path, "as a data.yaml"):
        names = config["names"]
        if isinstance(names, dict):
            names_by_index = {int(class_index): name for class_index, name in names.items()}
            names = [
                names_by_index.get(index, str(index))
                for index in range(min(max(names_by_index) + 1, 10_000))
            ]
        return tuple(normalize_unicode(name.strip()) for name in names)


def find_class_names(directory: Path) -> tuple[str, ...]:
    """Return the class names for the label files in `directory`, or `(POLYP,)` by default."""
    return create_class_name_resolver()(directory)


def create_class_name_resolver() -> Callable[[Path], tuple[str, ...]]:
    """Return a memoized `find_class_names` that lists each shared ancestor directory only once."""
    read_class_names = cache(_read_class_names)

    @cache
    def resolve_class_names(directory: Path) -> tuple[str, ...]:
        candidates = map(read_class_names, [directory, *directory.parents][:_SEARCH_DEPTH])
        return next((names for names in candidates if names is not None), (POLYP,))

    return resolve_class_names


def _read_class_names(directory: Path) -> tuple[str, ...] | None:
    if config := find_dataset_yaml(directory):
        return parse_class_names(*config)
    paths = (directory / name for name in NAME_LISTS)
    return next(
        (tuple(map(normalize_unicode, read_lines(path))) for path in paths if path.is_file()), None
    )


def _compute_area(shape: Shape) -> float:
    """Return the area of the polygon of `shape`, or 0 if it has none."""
    if not isinstance(shape.geometry, Polygons) or shape.geometry.has_too_few_points:
        return 0
    return cv2.contourArea(unpack_points(shape.geometry.rings[0]).astype(np.float32))
