"""Error messages for DATA that is missing or matches no layout."""

from collections import Counter
from pathlib import Path

from enformer_mm.data.layouts.listing import CLASSIFICATION, Listing
from enformer_mm.errors import UserError

_SEGMENTATION_HELP = """\
A set is a directory with images/ and masks/ (--images and --masks name others). DATA is one
set; or train/, val/ and test/, each a set; or the benchmark: TrainDataset/ and TestDataset/<name>/;
or an export in COCO, LabelMe, YOLO, VOC, CVAT, Roboflow, Label Studio or nnU-Net form."""
_CLASSIFICATION_HELP = (
    "To classify, DATA has a directory of images per class; or train/, val/ and test/ of those."
)
_MANIFEST_HELP = """\
For anything else, write a manifest and pass it as DATA: a CSV file with a row per image, and the
columns image and either mask (a file, or none) or label; and group and split if you have them."""
_BENCHMARK_LINKS = """\
The benchmark's two archives, to extract into data/polyp:
  https://drive.google.com/file/d/1YiGHLw4iTvKdvbT6MgwO9zcCv8zJ_Bnb/view
  https://drive.google.com/file/d/1Y2z7FD5p5y31vkZwQQomXFRB0HutHyao/view"""
_KVASIR_LINK = (
    "Kvasir's eight classes, to extract into data/kvasir: https://datasets.simula.no/kvasir/"
)
_MAX_LISTED_DIRECTORIES = 8


def make_missing_data_error(root: Path, task: str | None) -> UserError:
    """Return a `UserError` for a missing `root`, with layout help and URLs for `task`."""
    help_texts = (
        (_CLASSIFICATION_HELP, _KVASIR_LINK)
        if task == CLASSIFICATION
        else (_SEGMENTATION_HELP, _BENCHMARK_LINKS)
    )
    return UserError(
        "\n".join([f"{root}: no such file or directory. Pass your data with --data.", *help_texts])
    )


def make_unknown_layout_error(listing: Listing) -> UserError:
    """Return a `UserError` that lists the directories of `listing` and the supported layouts."""
    summaries = [
        f"  {directory.relative_to(listing.root).as_posix()}/: {_format_suffix_counts(names)}"
        for directory, names in listing.tree.items()
        if names
    ]
    truncation_lines = (
        [f"  and {len(summaries) - _MAX_LISTED_DIRECTORIES} more directories"]
        if len(summaries) > _MAX_LISTED_DIRECTORIES
        else []
    )
    return UserError(
        "\n".join(
            [
                f"{listing.document or listing.root}: not a known layout of images with masks, "
                "outlines or classes. Found:",
                *(summaries[:_MAX_LISTED_DIRECTORIES] or ["  no files"]),
                *truncation_lines,
                *listing.warnings,
                *([] if listing.task == CLASSIFICATION else [_SEGMENTATION_HELP]),
                _CLASSIFICATION_HELP,
                _MANIFEST_HELP,
            ]
        )
    )


def _format_suffix_counts(names: list[str]) -> str:
    counts = Counter(Path(name).suffix.lower() or "files with no suffix" for name in names)
    return ", ".join(f"{count} {suffix}" for suffix, count in counts.most_common(4))
