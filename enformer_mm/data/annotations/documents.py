"""Format detection and parsing of JSON and XML annotation files."""

import re
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from enformer_mm.data.annotations.base import AnnotationEntry
from enformer_mm.data.annotations.coco import compact_annotation, is_coco, parse_coco
from enformer_mm.data.annotations.cvat import parse_cvat
from enformer_mm.data.annotations.label_studio import is_label_studio, parse_label_studio
from enformer_mm.data.annotations.labelme import is_labelme, parse_labelme
from enformer_mm.errors import UserError
from enformer_mm.files.text import read_bytes, read_json, wrap_parse_errors

SUFFIXES = (".json", ".xml")
_ANNOTATION_MARKER = re.compile(
    rb'"(shapes|images|annotations|categories)"\s*:\s*\[\s*([{\]]|$)'
    rb'|"(annotation_id|imagePath)"\s*:|<annotations?[\s>]'
)


def read_document(path: Path) -> list[AnnotationEntry] | None:
    """Return the entries of the annotation file at `path`, or None if its format is unknown."""
    if path.suffix.lower() == ".xml":
        xml = read_bytes(path)
        with wrap_parse_errors(path, "as CVAT's XML"):
            root = ElementTree.fromstring(xml)
            return list(parse_cvat(path, root)) if root.tag == "annotations" else None
    contents = read_json(path, compact_annotation)
    if is_labelme(contents):
        with wrap_parse_errors(path, "as LabelMe's JSON"):
            return [parse_labelme(path, contents)]
    if is_coco(contents):
        with wrap_parse_errors(path, "as COCO's JSON"):
            return list(parse_coco(path, contents))
    if is_label_studio(contents):
        with wrap_parse_errors(path, "as Label Studio's JSON"):
            tasks = contents if isinstance(contents, list) else [contents]
            return list(parse_label_studio(path, tasks))
    return None


def has_annotation_marker(path: Path) -> bool:
    """Return whether the file at `path` matches `_ANNOTATION_MARKER` or is unreadable.

    This distinguishes a corrupt annotation file from an unrelated file, such as a log.
    """
    with suppress(UserError):
        return bool(_ANNOTATION_MARKER.search(read_bytes(path)))
    return True
