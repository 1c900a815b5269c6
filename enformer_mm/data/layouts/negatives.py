"""The `--negatives` directory: frames with no polyp and no mask."""

from collections.abc import Iterator
from pathlib import Path

from enformer_mm.data.layouts.listing import Listing, find_split_directories
from enformer_mm.data.layouts.negative_annotations import check_negative_annotations
from enformer_mm.data.naming import IMAGES, parse_directory_role, select_group_directory
from enformer_mm.data.samples import POLYP_FREE, Sample
from enformer_mm.errors import ErrorCollector, UserError, format_truncated_list
from enformer_mm.files.directories import (
    IMAGE_SUFFIXES,
    list_files,
    list_images,
    list_subdirectories,
    walk_files,
)
from enformer_mm.files.inputs import is_video


def read_negatives(listing: Listing) -> Iterator[Sample]:
    """Yield a polyp-free sample per image in the directory `listing.source.negatives`.

    Add an error to `listing` for each annotation in that directory that marks a lesion.
    """
    root = Path(str(listing.source.negatives)).expanduser().absolute()
    if not root.is_dir():
        raise UserError(f"--negatives {root}: no such directory.")
    if videos := [
        path for path in walk_files(root) if path.suffix not in IMAGE_SUFFIXES and is_video(path)
    ]:
        listing.warnings.append(
            f"Not using the videos in --negatives, which are used only to test on videos: "
            f"{format_truncated_list(videos)}"
        )
    masks = check_negative_annotations(root, listing)
    if splits := find_split_directories(root):
        other_directories = [
            path for path in list_subdirectories(root) if path not in splits.values()
        ]
        listing.errors.add_messages(
            f"{path}: is outside the split directories of --negatives. Move it into one of them."
            for path in [*other_directories, *list_files(root, IMAGE_SUFFIXES)]
            if set([path] if path.is_file() else list_images(path, ErrorCollector()).values())
            - masks
        )
    for split, directory in splits.items() or [(None, root)]:
        set_name = POLYP_FREE if split in (None, "test") else f"{POLYP_FREE} {split}"
        images = {
            stem: image
            for stem, image in list_images(directory, listing.errors).items()
            if image not in masks
        }
        if not images:
            listing.errors.add_message(f"--negatives {directory}: found no images.")
        for stem, image in images.items():
            # Beside masks/, images/ is not a patient.
            *directories, _ = stem.split("/")
            group_directories = [
                component
                for component in directories
                if not (masks and parse_directory_role(component) == (IMAGES, ""))
            ]
            yield Sample(
                stem, set_name, image, group=select_group_directory(group_directories), split=split
            )
