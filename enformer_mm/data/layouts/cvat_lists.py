"""Frames that CVAT's "Segmentation mask" export lists without writing a mask for them."""

from pathlib import Path

from enformer_mm.files.directories import list_files
from enformer_mm.files.text import normalize_unicode, read_bytes, read_lines


def list_cvat_empty_frames(mask_directory: Path) -> set[str]:
    """Return the stems that are polyp-free if `mask_directory` has no mask for them.

    CVAT lists every frame in ImageSets/Segmentation and writes no mask for a frame without shapes.
    The file `labelmap.txt` distinguishes a CVAT export from Pascal VOC, where a missing mask is an
    error.
    """
    root = mask_directory.parent
    list_directory = root / "ImageSets/Segmentation"
    if not ((root / "labelmap.txt").is_file() and list_directory.is_dir()):
        return set()
    lines = (line for path in list_files(list_directory, [".txt"]) for line in read_lines(path))
    stems = {normalize_unicode(line.strip('"')) for line in lines}
    # CVAT's Pascal VOC export writes no mask for a frame that has only boxes, either.
    box_files = {stem: root / "Annotations" / f"{stem}.xml" for stem in stems}
    return {
        stem
        for stem, path in box_files.items()
        if not (path.is_file() and b"<object>" in read_bytes(path))
    }
