"""Writers of outlines in the formats of annotation tools. They never overwrite annotations."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

import cv2
import numpy as np

from enformer_mm.data.annotations import yolo
from enformer_mm.data.annotations.documents import read_document
from enformer_mm.data.provenance import (
    CHECKSUM_KEY,
    CHECKSUM_LIST,
    CREDIT,
    append_checksum,
    compute_coco_checksum,
    has_legacy_yolo_layout,
    serialize_labelme,
)
from enformer_mm.errors import UserError
from enformer_mm.files.atomic import write_text
from enformer_mm.files.outputs import OutputDirectory, iter_numbered_paths
from enformer_mm.files.text import read_json
from enformer_mm.postprocessing.outlines import trace_polygons

ANNOTATION_DIRECTORY = "annotations"
_SUBSET = "default"
"""CVAT's importers require a subset in the path. This one is not the name of a split."""


@dataclass(frozen=True)
class Proposal:
    """A predicted mask for one image, to be written as an annotation."""

    name: str
    suffix: str
    """The file extension of the saved image."""
    labels: np.ndarray
    """(H, W) class indices: 0 for background, and from 1 for the classes."""


class AnnotationWriter(ABC):
    """The base class of the writers in `FORMATS`."""

    on_edges: ClassVar[bool] = True
    has_file_per_image: ClassVar[bool] = True
    image_directory: str = ANNOTATION_DIRECTORY

    def __init__(self, outputs: OutputDirectory, classes: Sequence[str]) -> None:
        self.outputs, self.classes = outputs, tuple(classes)

    @abstractmethod
    def has_annotation(self, name: str) -> bool:
        """Return whether the image `name` already has an annotation."""

    @abstractmethod
    def write_annotation(self, staging_directory: Path, proposal: Proposal) -> None:
        """Write `proposal` to `staging_directory`, or buffer it for a shared file."""

    def write_shared_files(self) -> None:
        """Write the dataset-level annotation files. The default implementation is a no-op."""
        return

    def _iter_polygons(self, proposal: Proposal) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the 0-based class index and (N, 2) polygon of each lesion in `proposal`."""
        for index in range(len(self.classes)):
            for points in trace_polygons(proposal.labels == index + 1, on_edges=self.on_edges):
                yield index, points


class LabelMeWriter(AnnotationWriter):
    """A writer of one LabelMe JSON file per image."""

    on_edges = False

    def has_annotation(self, name: str) -> bool:
        """Return whether the image `name` has a JSON file."""
        return (self.outputs.directory / ANNOTATION_DIRECTORY / f"{name}.json").exists()

    def write_annotation(self, staging_directory: Path, proposal: Proposal) -> None:
        """Write `proposal` to `staging_directory` as JSON, with one polygon shape per lesion."""
        shape_defaults: dict[str, Any] = {
            "group_id": None,
            "shape_type": "polygon",
            "description": CREDIT,
            "flags": {},
        }
        contents = {
            "version": "5.0.0",
            "flags": {},
            "shapes": [
                {"label": self.classes[index], "points": points.tolist(), **shape_defaults}
                for index, points in self._iter_polygons(proposal)
            ],
            "imagePath": PurePosixPath(proposal.name).name + proposal.suffix,
            "imageData": None,
            "imageHeight": proposal.labels.shape[0],
            "imageWidth": proposal.labels.shape[1],
        }
        write_text(
            staging_directory / ANNOTATION_DIRECTORY / f"{proposal.name}.json",
            serialize_labelme(contents),
        )


class YoloWriter(AnnotationWriter):
    """A writer of the Ultralytics layout. It omits `val`, which CVAT would import twice."""

    def __init__(self, outputs: OutputDirectory, classes: Sequence[str]) -> None:
        super().__init__(outputs, classes)
        path = outputs.directory / ANNOTATION_DIRECTORY / "data.yaml"
        subset = "" if has_legacy_yolo_layout(path.parent) else f"/{_SUBSET}"
        self.image_directory, self._label_directory = (
            f"{ANNOTATION_DIRECTORY}/images{subset}",
            f"{ANNOTATION_DIRECTORY}/labels{subset}",
        )
        if not path.exists():
            with outputs.stage_files(self.classes) as staging_directory:
                names = json.dumps(self.classes, ensure_ascii=False)
                text = f"# {CREDIT}\ntrain: images/{_SUBSET}\nnames: {names}\n"
                write_text(staging_directory / ANNOTATION_DIRECTORY / path.name, text)
        elif yolo.find_class_names(path.parent)[: len(classes)] != self.classes:
            raise UserError(f"{path}: its classes differ from the model's. Choose another --out.")

    def has_annotation(self, name: str) -> bool:
        """Return whether the image `name` has a label file."""
        return (self.outputs.directory / self._label_directory / f"{name}.txt").exists()

    def write_annotation(self, staging_directory: Path, proposal: Proposal) -> None:
        """Write `proposal` to `staging_directory` as a YOLO label file, and record its checksum."""
        image_size = proposal.labels.shape[::-1]
        # Tools export 6 decimals, so their export of an unchanged outline has another checksum.
        lines = (
            " ".join([str(index), *(f"{value:.7f}" for value in (points / image_size).ravel())])
            + "\n"
            for index, points in self._iter_polygons(proposal)
        )
        write_text(
            path := staging_directory / self._label_directory / f"{proposal.name}.txt",
            "".join(lines),
        )
        append_checksum(
            self.outputs.directory / ANNOTATION_DIRECTORY / "labels" / CHECKSUM_LIST, path
        )


class CocoWriter(AnnotationWriter):
    """A writer of one COCO file for all images, or of a new file if that one was edited."""

    has_file_per_image = False

    def __init__(self, outputs: OutputDirectory, classes: Sequence[str]) -> None:
        super().__init__(outputs, classes)
        self._annotated_names = {
            entry.image.replace("\\", "/").rpartition(".")[0]
            for path in (outputs.directory / ANNOTATION_DIRECTORY).rglob("*.json")
            for entry in read_document(path) or ()
        }
        self._pending: dict[str, tuple[dict[str, Any], list[dict[str, Any]]]] = {}

    def has_annotation(self, name: str) -> bool:
        """Return whether any JSON file in the annotation directory lists the image `name`."""
        return name in self._annotated_names

    def write_annotation(self, staging_directory: Path, proposal: Proposal) -> None:
        """Buffer the COCO image and annotation entries of `proposal` in memory."""
        height, width = proposal.labels.shape
        image = {"file_name": proposal.name + proposal.suffix, "width": width, "height": height}
        coco_annotations = [
            {
                "category_id": index + 1,
                "segmentation": [points.ravel().round(2).tolist()],
                "bbox": np.round([*points.min(axis=0), *np.ptp(points, axis=0)], 2).tolist(),
                "area": round(cv2.contourArea(points.astype(np.float32)), 1),
                "iscrowd": 0,
            }
            for index, points in self._iter_polygons(proposal)
        ]
        self._pending[proposal.name] = (
            image | {CHECKSUM_KEY: compute_coco_checksum(coco_annotations)},
            coco_annotations,
        )

    def write_shared_files(self) -> None:
        """Append the buffered entries to the first COCO file that has not been edited."""
        if not self._pending:
            return
        name = find_available_filename(
            self.outputs, self.classes, f"{ANNOTATION_DIRECTORY}/instances_{_SUBSET}", ".json"
        )
        categories = [{"id": i, "name": label} for i, label in enumerate(self.classes, start=1)]
        contents: dict[str, Any] = {
            **{"info": {"description": CREDIT}, "licenses": [], "categories": categories},
            **{"images": [], "annotations": []},
        }
        if (path := self.outputs.directory / name).exists():
            contents = read_json(path)
        images, annotations = contents["images"], contents["annotations"]
        for image, coco_annotations in self._pending.values():
            images.append({"id": len(images) + 1, **image})
            for annotation in coco_annotations:
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": len(images), **annotation}
                )
        with self.outputs.stage_files(self.classes) as staging_directory:
            write_text(staging_directory / name, json.dumps(contents))
        self._annotated_names.update(self._pending)


FORMATS: dict[str, type[AnnotationWriter]] = {
    "coco": CocoWriter,
    "labelme": LabelMeWriter,
    "yolo": YoloWriter,
}


def find_available_filename(
    outputs: OutputDirectory, source: object, stem: str, suffix: str
) -> str:
    """Return the first file name of `stem`, `stem`-2, ... plus `suffix` without a conflict."""
    names = (f"{path.as_posix()}{suffix}" for path in iter_numbered_paths(Path(stem)))
    return next(name for name in names if not outputs.find_conflicts(source, [name]))
