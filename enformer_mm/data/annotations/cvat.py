"""CVAT's native export format, "CVAT for images": one XML file."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from enformer_mm.data.annotations.base import AnnotationEntry, intern_label
from enformer_mm.data.annotations.identifiers import (
    Identifiers,
    extract_identifiers,
    extract_shape_identifiers,
    partition_tags,
)
from enformer_mm.data.annotations.shapes import (
    Geometry,
    Polygons,
    RunLengthMask,
    Shape,
    ShapeAnnotation,
    create_box,
    pack_floats,
    sample_ellipse,
    transform_polygon,
)
from enformer_mm.data.group_headings import is_group_heading
from enformer_mm.data.naming import is_group_name
from enformer_mm.errors import UserError


def parse_cvat(path: Path, root: Element) -> Iterator[AnnotationEntry]:
    """Yield an entry per `image` element of `root`, with its shapes in z-order."""
    if root.find("track") is not None:
        raise UserError(f'{path}: contains tracks. Export the task as "CVAT for images".')
    tasks = {
        task.findtext("id"): _extract_task_identifiers(task) for task in root.iterfind("meta//task")
    }
    # The export of one task gives its images no `task_id`.
    default_task_id = next(iter(tasks)) if len(tasks) == 1 else ""
    for image in root.iterfind("image"):
        elements = sorted(image, key=lambda element: int(element.get("z_order", 0)))
        elements = [element for element in elements if element.tag != "attribute"]
        # A tag such as `patient` only carries the attribute that names the patient.
        tags, tag_identifiers = partition_tags(
            element.attrib["label"]
            for element in elements
            if element.tag == "tag" and not is_group_heading(element.attrib["label"])
        )
        shapes = tuple(
            Shape(
                intern_label(element.attrib["label"]),
                _parse_geometry(element),
                element.get("source") == "auto",
            )
            for element in elements
            if element.tag != "tag"
        )
        name, size = image.attrib["name"], (int(image.attrib["height"]), int(image.attrib["width"]))
        identifiers = (
            *extract_identifiers(image.attrib),
            *tag_identifiers,
            *_iter_attribute_identifiers(image),
            *tasks.get(image.get("task_id", default_task_id), ()),
        )
        yield AnnotationEntry(
            path,
            name,
            ShapeAnnotation(path, shapes, size, name),
            tags,
            image.get("subset", ""),
            tuple(dict.fromkeys(identifiers)),
        )


def _extract_task_identifiers(task: Element) -> Identifiers:
    """Return the group identifiers in the name of `task`, and its source if it is a video task."""
    name, source = (task.findtext(key, "").strip() for key in ("name", "source"))
    identifiers = partition_tags([name])[1] or ((("case", name),) if is_group_name(name) else ())
    is_video = task.findtext("mode") == "interpolation"
    return (*identifiers, ("video", source or name)) if is_video else identifiers


def _iter_attribute_identifiers(image: Element) -> Iterator[tuple[str, str]]:
    for element in (image, *image):
        label = element.get("label", "")
        fields = {field.get("name", ""): field.text for field in element.iterfind("attribute")}
        yield from extract_shape_identifiers(fields)
        if element.tag == "tag" and is_group_heading(label):
            yield from extract_shape_identifiers({label: fields})


def _parse_geometry(element: Element) -> Geometry | str:
    """Return the geometry of `element`, or its XML tag if the shape type is unsupported."""

    def parse_numbers(*keys: str) -> list[float]:
        text = ",".join(element.attrib[key] for key in keys).replace(";", ",")
        return [float(number) for number in text.split(",")] if text.strip() else []

    if element.tag == "polygon":
        return Polygons((pack_floats(parse_numbers("points")),))
    if element.tag == "mask":
        left, top, width, height = map(int, parse_numbers("left", "top", "width", "height"))
        return RunLengthMask(pack_floats(parse_numbers("rle")), (left, top, width, height))
    if element.tag == "ellipse":
        x, y, radius_x, radius_y = parse_numbers("cx", "cy", "rx", "ry")
        return transform_polygon(
            sample_ellipse((radius_x, radius_y)), float(element.get("rotation", 0)), (x, y)
        )
    if element.tag == "box":
        xtl, ytl, xbr, ybr = parse_numbers("xtl", "ytl", "xbr", "ybr")
        return create_box(xtl, ytl, xbr - xtl, ybr - ytl)
    return element.tag
