"""COCO instance annotations: polygons, and run-length encoding (RLE) as a list or a string."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from enformer_mm.data.annotations.base import AnnotationEntry, Size, intern_label
from enformer_mm.data.annotations.identifiers import (
    Identifiers,
    extract_identifiers,
    extract_shape_identifiers,
)
from enformer_mm.data.annotations.shapes import (
    Geometry,
    Polygons,
    RunLengthMask,
    Shape,
    ShapeAnnotation,
    create_box,
    pack_floats,
)

_REQUIRED_LISTS = ("images", "annotations", "categories")
_STANDARD_FIELDS = frozenset(
    ("id", "image_id", "category_id", "segmentation", "bbox", "area", "iscrowd", "score")
)


@dataclass(frozen=True, slots=True)
class _CocoRunLengthMask(Geometry):
    """Run lengths over the whole image: COCO's compressed string, or a `pack_floats` list."""

    counts: str | bytes
    size: Size

    def to_mask(self, size: Size) -> np.ndarray:
        """Return the decoded (H, W) bool mask; raise `ValueError` unless its shape is `size`."""
        if self.size != size:
            raise ValueError("a run-length mask does not fit its image")
        counts = self.counts
        lengths = pack_floats(_decode_counts(counts)) if isinstance(counts, str) else counts
        return RunLengthMask(lengths, (0, 0, size[1], size[0]), by_column=True).to_mask(size)


def is_coco(contents: Any) -> bool:
    """Return whether the parsed JSON `contents` have the lists of a COCO file."""
    return isinstance(contents, dict) and all(
        isinstance(contents.get(key), list) for key in _REQUIRED_LISTS
    )


def compact_annotation(json_object: dict[str, Any]) -> dict[str, Any]:
    """Return `json_object` with packed points if it is a COCO annotation, else unchanged.

    This is a JSON `object_hook`. To limit peak memory, each point list is packed as soon as its
    annotation is parsed.
    """
    if "category_id" not in json_object or "image_id" not in json_object:
        return json_object
    compacted = {key: json_object.get(key) for key in ("category_id", "image_id", "area", "score")}
    extra_fields = {key: value for key, value in json_object.items() if key not in _STANDARD_FIELDS}
    return compacted | {
        "geometry": _parse_geometry(json_object.get("segmentation"), json_object.get("bbox")),
        "identifiers": extract_shape_identifiers(extra_fields),
    }


def parse_coco(path: Path, contents: dict[str, Any]) -> Iterator[AnnotationEntry]:
    """Yield an entry per image in `contents`. An image without annotations is a negative."""
    labels = {str(item["id"]): intern_label(str(item["name"])) for item in contents["categories"]}
    shapes = defaultdict(list)
    shape_identifiers: dict[str, Identifiers] = {}
    # COCO has no z-order, so small objects are rasterized last and stay visible.
    for item in sorted(contents["annotations"], key=lambda item: -(item.get("area") or 0)):
        if (category := str(item["category_id"])) not in labels:
            raise ValueError(f"category {category} is used but not listed")
        image_id = str(item["image_id"])
        is_predicted = item["score"] not in (None, 1)
        shapes[image_id].append(Shape(labels[category], item["geometry"], is_predicted))
        if item["identifiers"]:
            shape_identifiers[image_id] = shape_identifiers.get(image_id, ()) + item["identifiers"]
    image_ids = {str(image["id"]) for image in contents["images"]}
    if len(image_ids) < len(contents["images"]):
        raise ValueError("two images have one id")
    if unlisted_ids := shapes.keys() - image_ids:
        raise ValueError(f"image {min(unlisted_ids)} is annotated but not listed")
    videos = _index_videos(contents)
    for image in contents["images"]:
        image_id, name = str(image["id"]), image["file_name"]
        size = int(image.get("height") or 0), int(image.get("width") or 0)
        annotation = ShapeAnnotation(
            path, tuple(shapes[image_id]), size if all(size) else None, name
        )
        fields = image | videos.get(str(image.get("video_id")), {})
        identifiers = extract_identifiers(fields) + shape_identifiers.get(image_id, ())
        yield AnnotationEntry(path, name, annotation, identifiers=tuple(dict.fromkeys(identifiers)))


def _index_videos(contents: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the identifier fields of each video in `contents`, in a dict keyed by video id.

    Each file numbers its videos from 1, so `video_id` is set to the video's name, which identifies
    it across files.
    """
    videos = contents.get("videos")
    return {
        str(video["id"]): dict(extract_identifiers(video))
        | {"video_id": video.get("name") or video.get("file_name") or video["id"]}
        for video in (videos if isinstance(videos, list) else ())
        if isinstance(video, dict) and "id" in video
    }


def _parse_geometry(segmentation: Any, bbox: Any) -> Geometry | str:
    """Return the geometry of `segmentation`, else of `bbox`, or 'box' if both are missing."""
    if isinstance(segmentation, dict):
        (height, width), counts = segmentation["size"], segmentation["counts"]
        if not counts:
            return Polygons(())
        return _CocoRunLengthMask(
            counts if isinstance(counts, str) else pack_floats(counts), (height, width)
        )
    if not segmentation or segmentation == [[]]:
        return create_box(*map(float, bbox)) if bbox and len(bbox) == 4 else "box"
    rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return Polygons(tuple(map(pack_floats, rings)))


def _decode_counts(text: str) -> list[int]:
    """Return the run lengths of the compressed RLE `text`, so that their sum can be validated.

    pycocotools does not expose the run lengths, and leaves the pixels past the last run
    uninitialized. Each character holds five bits and a continuation bit; for run index i > 2, the
    stored value is the signed difference from run i - 2.
    """
    lengths: list[int] = []
    value = bit_count = 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or bit_count > 32:
            raise ValueError("the counts of a run-length mask are not in COCO's encoding")
        value |= (code & 0b11111) << bit_count
        bit_count += 5
        if not code & 0b100000:
            value -= (1 << bit_count) if code & 0b10000 else 0
            lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
            value = bit_count = 0
    return lengths
