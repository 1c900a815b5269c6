"""Label Studio's JSON and JSON-MIN exports: polygons, brush strokes, ellipses and choices."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from enformer_mm.data.annotations.base import AnnotationEntry, Size, intern_label
from enformer_mm.data.annotations.identifiers import extract_identifiers
from enformer_mm.data.annotations.shapes import (
    Geometry,
    Polygons,
    Shape,
    ShapeAnnotation,
    create_box,
    pack_floats,
    sample_ellipse,
    transform_polygon,
)
from enformer_mm.data.group_headings import is_group_heading
from enformer_mm.data.label_map import POLYP
from enformer_mm.errors import UserError
from enformer_mm.files.directories import IMAGE_SUFFIXES

type Region = dict[str, Any]

_GEOMETRY_KEYS = ("points", "rle", "x", "y", "width", "height", "radiusX", "radiusY")
_METADATA_KEYS = frozenset(
    ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement")
)
"""What JSON-MIN adds to a task's data and to its controls' values."""
_FREE_TEXT_CONTROL = re.compile(r"comment|note|remark|caption|transcription|^text", re.IGNORECASE)
_CLASS_CONTROLS = ("choice", "choices", "label", "class", "diagnosis", "finding", "category")


@dataclass(frozen=True, slots=True)
class _BrushMask(Geometry):
    """A brush mask as bit-packed RGBA values: a header, then repeated or literal blocks."""

    encoded: bytes

    def to_mask(self, size: Size) -> np.ndarray:
        """Return the decoded (H, W) bool mask; raise `ValueError` if it does not match `size`."""
        bits, bit_offset = "".join(f"{byte:08b}" for byte in self.encoded), 0

        def read_bits(bit_count: int) -> int:
            nonlocal bit_offset
            bit_offset += bit_count
            return int(bits[bit_offset - bit_count : bit_offset], 2)

        if (value_count := read_bits(32)) != 4 * size[0] * size[1]:
            raise ValueError("a brush mask does not fit its image")
        value_bits, length_bits = read_bits(5) + 1, [read_bits(4) + 1 for _ in range(4)]
        values, start = np.zeros(value_count, np.uint8), 0
        while start < value_count:
            is_repeated, length = read_bits(1), read_bits(length_bits[read_bits(2)]) + 1
            block = [read_bits(value_bits) for _ in range(1 if is_repeated else length)]
            values[start : start + length] = block
            start += length
        opacity = values[3::4].reshape(size)
        return opacity > opacity.max() // 2


def is_label_studio(contents: Any) -> bool:
    """Return whether the parsed JSON `contents` are a Label Studio task or list of tasks."""
    if isinstance(contents, dict):
        return _is_full_json_task(contents)
    return isinstance(contents, list) and any(
        isinstance(task, dict) and (_is_full_json_task(task) or "annotation_id" in task)
        for task in contents
    )


def parse_label_studio(path: Path, tasks: list[dict[str, Any]]) -> Iterator[AnnotationEntry]:
    """Yield an entry for each of `tasks` that has a completed annotation."""
    for task in tasks:
        is_full_json = _is_full_json_task(task)
        if not (is_full_json or task.get("annotation_id")):
            continue
        task_data = task["data"] if is_full_json else task
        image = _find_image_reference(task_data)
        regions = (
            _parse_full_json_regions(path, image, task)
            if is_full_json
            else _parse_json_min_regions(task, image)
        )
        if regions is None:
            continue
        shape_regions = [region for region in regions if _is_shape(region)]
        sizes = (
            (int(region["original_height"]), int(region["original_width"]))
            for region in shape_regions
            if region.get("original_width")
        )
        annotation = ShapeAnnotation(
            path, tuple(map(_parse_shape, shape_regions)), next(sizes, None), image
        )
        controls = [region for region in regions if not _is_shape(region)]
        fields = {key: value for key, value in task_data.items() if value != image}
        fields |= {"meta": task["meta"]} if is_full_json and task.get("meta") else {}
        fields |= {region.get("from_name", ""): _get_control_value(region) for region in controls}
        yield AnnotationEntry(
            path,
            image,
            annotation,
            _select_choices(controls),
            identifiers=extract_identifiers(fields),
        )


def _is_full_json_task(task: dict[str, Any]) -> bool:
    """Return whether `task` is in full JSON format. In JSON-MIN, any key may be a control name."""
    return (
        isinstance(task.get("data"), dict)
        and isinstance(task.get("annotations"), list)
        and "annotation_id" not in task
    )


def _find_image_reference(task_data: dict[str, Any]) -> str:
    """Return the image path or URL in `task_data`, ranking paths above free-text values."""

    def rank_field(key: str) -> tuple[bool, bool, bool]:
        text = task_data[key].lower()
        is_path = any(component.endswith(tuple(IMAGE_SUFFIXES)) for component in text.split("?"))
        return is_path, key == "image", text.startswith("/data/") or "://" in text

    keys = [
        key
        for key, value in task_data.items()
        if isinstance(value, str) and any(suffix in value.lower() for suffix in IMAGE_SUFFIXES)
    ]
    return task_data[max(keys, key=rank_field, default="image")]


def _parse_full_json_regions(path: Path, image: str, task: dict[str, Any]) -> list[Region] | None:
    """Return the regions of the completed annotation of `task`, or None if there is none."""
    completed = [item for item in task["annotations"] if not item.get("was_cancelled")]
    completed = [item for item in completed if item.get("ground_truth")] or completed
    if len(completed) > 1:
        raise UserError(
            f"{path}: {image} has {len(completed)} annotations, so its ground truth is ambiguous. "
            "In Label Studio, keep one for each image or mark it as ground truth."
        )
    # A geometry and its labels may be two results with one id.
    regions: dict[object, Region] = defaultdict(dict)
    for index, result in enumerate(completed[0]["result"] if completed else ()):
        regions[result.get("id", index)].update(result | result.get("value", {}))
    return list(regions.values()) if completed else None


def _parse_json_min_regions(task: dict[str, Any], image: str) -> list[Region]:
    """Return the shape and control regions of the JSON-MIN `task`, whose keys are control names."""
    # A geometry and its labels may be two controls, each with a copy of the geometry.
    shapes: dict[object, Region] = defaultdict(dict)
    controls = []
    for key, value in task.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict) and _is_shape(item):
                geometry = repr([item.get(name) for name in _GEOMETRY_KEYS])
                shapes[geometry].update(item)
            elif isinstance(item, dict) and "choices" in item:
                controls.append(item | {"from_name": key})
    # The task's data precede `id`, and the controls follow it.
    keys = list(task)
    id_index = keys.index("id") if "id" in task else -1
    is_ordered = 0 < id_index < keys.index("annotation_id")
    controls += [
        {"from_name": key, "choices": [task[key]]}
        for key in keys[id_index + 1 if is_ordered else 0 :]
        if isinstance(task[key], str)
        and task[key] != image
        and key not in _METADATA_KEYS
        and not _FREE_TEXT_CONTROL.search(key)
        and (is_ordered or key in _CLASS_CONTROLS)
    ]
    return [*shapes.values(), *controls]


def _is_shape(region: Region) -> bool:
    has_geometry = bool(region.keys() & {"points", "rle"}) or {"x", "y"} <= region.keys()
    return has_geometry or ("original_width" in region and bool(_get_label_names(region)))


def _get_control_value(region: Region) -> object:
    """Return the value of `region`, an image-level Choices, TextArea or Number control."""
    value = region.get("choices") or region.get("text") or region.get("number")
    return value[0] if isinstance(value, list) else value


def _select_choices(controls: list[Region]) -> tuple[str, ...]:
    """Return the choices in `controls`; controls named in `_CLASS_CONTROLS` take precedence."""
    controls = [
        control
        for control in controls
        if "choices" in control and not is_group_heading(control.get("from_name", ""))
    ]
    class_controls = [
        control for control in controls if control.get("from_name", "").lower() in _CLASS_CONTROLS
    ]
    return tuple(choice for region in class_controls or controls for choice in region["choices"])


def _get_label_names(region: Region) -> list[str]:
    return [name for key, names in region.items() if key.endswith("labels") for name in names]


def _parse_shape(region: Region) -> Shape:
    return Shape(intern_label(next(iter(_get_label_names(region)), POLYP)), _parse_geometry(region))


def _parse_geometry(region: Region) -> Geometry | str:
    """Return the geometry of `region`, or its type name if the type is unsupported.

    Label Studio's coordinates are percentages of the image size.
    """
    if "rle" in region:
        return _BrushMask(bytes(region["rle"])) if region["rle"] else Polygons(())
    if "points" in region:
        return Polygons((pack_floats(np.ravel(region["points"]) / 100),), relative=True)
    if "x" not in region:
        return "bitmask or vector"
    if "radiusX" not in region:
        if "height" not in region:
            return "point"
        left, top, width, height = (region[key] / 100 for key in ("x", "y", "width", "height"))
        return create_box(left, top, width, height, relative=True)
    scale_x, scale_y = region["original_width"] / 100, region["original_height"] / 100
    points = sample_ellipse((region["radiusX"] * scale_x, region["radiusY"] * scale_y))
    return transform_polygon(
        points, region.get("rotation", 0), (region["x"] * scale_x, region["y"] * scale_y)
    )
