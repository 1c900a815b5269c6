"""Warnings about the images below DATA that are in no sample."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from enformer_mm.data.layouts.listing import Listing
from enformer_mm.data.samples import Sample
from enformer_mm.errors import format_truncated_list
from enformer_mm.files.directories import IMAGE_SUFFIXES


def warn_about_unused_images(samples: Sequence[Sample], listing: Listing) -> None:
    """Add warnings to `listing` for the images that are not referenced by `samples`.

    Unreferenced images are common (bounding box overlays, unlabelled frames), so they are not an
    error.
    """
    files = [sample.image for sample in samples] + [
        sample.annotation.path for sample in samples if sample.annotation
    ]
    used_paths = set(map(os.fspath, files))
    used_directories = {
        Path(directory) for directory in {path.rpartition(os.sep)[0] for path in used_paths}
    }
    used_paths.update(map(os.fspath, listing.handled_files))
    used_ancestors = (
        {parent for directory in used_directories for parent in directory.parents}
        | used_directories
        | {listing.root}
    )
    suffixes = tuple(IMAGE_SUFFIXES)
    unannotated_paths: list[str] = []
    unused_counts: Counter[Path] = Counter()
    for directory, names in listing.tree.items():
        paths = (f"{directory}{os.sep}{name}" for name in names if name.lower().endswith(suffixes))
        unused_paths = [path for path in paths if path not in used_paths]
        if directory in used_directories:
            unannotated_paths += unused_paths
        elif unused_paths:
            unused_ancestors = [
                ancestor
                for ancestor in (directory, *directory.parents)
                if ancestor not in used_ancestors and listing.root in ancestor.parents
            ]
            unused_counts[unused_ancestors[-1] if unused_ancestors else directory] += len(
                unused_paths
            )
    if unannotated_paths and not listing.errors.messages:
        listing.warnings.append(
            f"Not using {len(unannotated_paths)} images with no annotation, since nothing marks "
            f"them as negatives: {format_truncated_list(unannotated_paths)}"
        )
    if unused_counts:
        listing.warnings.append(
            f"Not using {unused_counts.total()} images in "
            f"{format_truncated_list(list(unused_counts), 6)}: they have no annotation, or are "
            "outside this layout."
        )
