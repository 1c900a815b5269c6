"""The checksums that identify a model's annotations for as long as they are unchanged.

They are stored with the annotations, so they survive a move or a copy: inside the file for LabelMe
and COCO, and in a checksum list for YOLO labels and masks, which have no field for one.
"""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from enformer_mm.files.text import normalize_unicode, read_json

CREDIT = "model-labelled"
CHECKSUM_KEY = "proposal_checksum"
CHECKSUM_LIST = f"{CREDIT}.checksums"
HIDDEN_CHECKSUM_LIST = f".{CHECKSUM_LIST}"
"""For masks/, where scripts expect every visible file to be an image."""
LEGACY_YOLO_HEADER = f"# {CREDIT}\ntrain: images\nval: images\n"
"""Earlier versions stored no checksums. Their files are recognised by their exact formatting."""

_LABELME_CHECKSUM = re.compile(rf'(.*), "{CHECKSUM_KEY}": "(\w+)"\}}'.encode())
_LEGACY_LABELME = re.compile(
    rb'\{"version": "5\.0\.0", "flags": \{\}, "shapes": \[(.*)\], "imagePath": "[^"]*", '
    rb'"imageData": null, "imageHeight": \d+, "imageWidth": \d+\}'
)
_LEGACY_COCO_HEADER = f'{{"info": {{"description": "{CREDIT}"}}, "licenses": [], '.encode()
_LEGACY_YOLO_LABELS = re.compile(rb"(\d+( \d\.\d{6})+\r?\n)*")


def compute_checksum(contents: bytes) -> str:
    """Return a truncated SHA-256 hex digest of `contents`, with CRLF normalized to LF.

    The normalization makes the digest invariant to Git's line-ending conversion.
    """
    return hashlib.sha256(contents.replace(b"\r\n", b"\n")).hexdigest()[:16]


def serialize_labelme(document: dict[str, Any]) -> str:
    """Return `document` as JSON with a trailing checksum field, which any rewrite invalidates."""
    checksum = compute_checksum(json.dumps(document).encode())
    return json.dumps({**document, CHECKSUM_KEY: checksum})


def compute_coco_checksum(annotations: Iterable[dict[str, Any]]) -> str:
    """Return the checksum of one image's COCO `annotations`, regardless of their ids."""
    outlines = [[item.get("category_id"), item.get("segmentation")] for item in annotations]
    return compute_checksum(json.dumps(outlines).encode())


def append_checksum(checksum_list: Path, annotation_file: Path) -> None:
    """Append the checksum of `annotation_file` to `checksum_list`, marking it as model output."""
    checksum_list.parent.mkdir(parents=True, exist_ok=True)
    with checksum_list.open("a") as file:
        file.write(f"\n{_compute_file_checksum(annotation_file)}")


class ProposalDetector:
    """A detector of unedited model output that caches checksum lists per directory."""

    def __init__(self) -> None:
        self._get_checksums = cache(self._read_checksums)
        self._is_legacy_yolo = cache(self._has_legacy_yolo_header)

    def find_proposed_images(self, pairs: Iterable[tuple[Path, Path]]) -> set[Path]:
        """Return the image paths in `pairs` whose annotations are unedited model output.

        Each of `pairs` is (annotation file, image path).
        """
        images_by_file = defaultdict(list)
        for annotation_file, image in pairs:
            images_by_file[annotation_file].append(image)
        proposed: set[Path] = set()
        legacy_labelme: dict[Path, bytes] = {}
        for path, images in images_by_file.items():
            try:
                if not path.name.lower().endswith(".json"):
                    proposed.update(images if self._is_listed_proposal(path) else ())
                elif not path.is_file():  # Reading a FIFO would block.
                    continue
                elif _is_labelme_proposal(contents := path.read_bytes()):
                    proposed.update(images)
                elif match := _LEGACY_LABELME.fullmatch(contents):
                    legacy_labelme[path] = match[1]
                else:
                    proposed.update(_find_coco_proposals(path, contents, images))
            except OSError:
                continue  # Reading the annotation reports this error with its cause.
        # A legacy file without shapes carries no credit, so it is judged by the files around it.
        if any(CREDIT.encode() in shapes for shapes in legacy_labelme.values()):
            for path, shapes in legacy_labelme.items():
                if shapes.count(CREDIT.encode()) == shapes.count(b'"points"'):
                    proposed.update(images_by_file[path])
        return proposed

    def _is_listed_proposal(self, path: Path) -> bool:
        directory = os.fspath(path).rpartition(os.sep)[0]
        checksums = self._get_checksums(directory)
        if checksums and path.is_file() and _compute_file_checksum(path) in checksums:
            return True
        return (
            path.name.endswith(".txt")
            and self._is_legacy_yolo(directory)
            and path.is_file()
            and _LEGACY_YOLO_LABELS.fullmatch(path.read_bytes()) is not None
        )

    def _read_checksums(self, directory: str) -> frozenset[str]:
        """Return the entries of the checksum lists in `directory` and its ancestors."""
        path = Path(directory).absolute()
        inherited = self._get_checksums(str(path.parent)) if path.parent != path else frozenset()
        for name in (CHECKSUM_LIST, HIDDEN_CHECKSUM_LIST):
            if (path / name).is_file():
                inherited |= frozenset((path / name).read_text("ascii", "replace").split())
        return inherited

    def _has_legacy_yolo_header(self, directory: str) -> bool:
        path = Path(directory).absolute()
        if path.name == "labels":
            return has_legacy_yolo_layout(path.parent)
        return path.parent != path and self._is_legacy_yolo(str(path.parent))


def has_legacy_yolo_layout(directory: Path) -> bool:
    """Return whether `directory` has the data.yaml that earlier versions of `predict` wrote."""
    path = directory / "data.yaml"
    return path.is_file() and path.read_text("utf-8", "replace").startswith(LEGACY_YOLO_HEADER)


def _compute_file_checksum(path: Path) -> str:
    """Return the checksum of the file name and contents of `path`.

    The file name is included so that empty files have distinct checksums.
    """
    return compute_checksum(os.fsencode(normalize_unicode(path.name)) + b"\0" + path.read_bytes())


def _is_labelme_proposal(contents: bytes) -> bool:
    match = CHECKSUM_KEY.encode() in contents[-64:] and _LABELME_CHECKSUM.fullmatch(contents)
    return bool(match and compute_checksum(match[1] + b"}") == match[2].decode())


def _find_coco_proposals(path: Path, contents: bytes, images: Sequence[Path]) -> list[Path]:
    """Return the `images` whose annotations in the COCO file `path` match their checksums."""
    if CHECKSUM_KEY.encode() not in contents:
        return list(images) if contents.startswith(_LEGACY_COCO_HEADER) else []
    document = read_json(path)
    if not isinstance(document, dict) or "images" not in document:
        return []
    annotations = defaultdict(list)
    for item in document["annotations"]:
        annotations[str(item["image_id"])].append(item)
    is_unchanged = {
        normalize_unicode(entry["file_name"]): entry.get(CHECKSUM_KEY)
        == compute_coco_checksum(annotations[str(entry["id"])])
        for entry in document["images"]
    }
    unchanged_stems = {Path(name).stem for name, unchanged in is_unchanged.items() if unchanged}
    # An image that was moved or converted is matched by its stem.
    return [
        image
        for image in images
        if is_unchanged.get(
            normalize_unicode(Path(os.path.relpath(image, path.parent)).as_posix()),
            normalize_unicode(image.stem) in unchanged_stems,
        )
    ]
