"""Excluding model-labelled annotations that nobody has reviewed from the ground truth."""

import os
import shlex
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from enformer_mm.data.provenance import ProposalDetector
from enformer_mm.data.samples import Sample
from enformer_mm.errors import UserError, format_truncated_list
from enformer_mm.files.text import normalize_unicode, read_text

REVIEWED_LIST = "reviewed.txt"
"""The user's list of images whose unchanged proposals are correct, one relative path a line."""


def exclude_unreviewed_samples(
    samples: list[Sample], warnings: list[str], *, report_only: bool = False
) -> list[Sample]:
    """Return `samples` without unreviewed model output; append a message to `warnings` if any.

    Args:
        report_only: If True, append the warning but return all `samples` and raise no error. Used
            by callers that neither train nor evaluate.

    Raises:
        UserError: If every annotated sample is unreviewed and `report_only` is False.
    """
    unreviewed = _find_unreviewed_samples(samples)
    if not unreviewed:
        return samples
    images = [sample.image for sample in unreviewed]
    directory = os.path.commonpath({image.absolute().parent for image in images})
    annotated_count = sum(sample.annotation is not None for sample in samples)
    message = (
        f"{len(unreviewed)} of {annotated_count} annotations are model-labelled and unchanged "
        f"since `predict` wrote them ({format_truncated_list(images)}). They are not ground truth, "
        "so training and scoring exclude them. Save or export each in the annotation tool, or "
        f"list the images that you have reviewed in {Path(directory, REVIEWED_LIST)}. To list them "
        f"all: (cd {shlex.quote(directory)} && find . -type f >> {REVIEWED_LIST})"
    )
    if len(unreviewed) == annotated_count and not report_only:
        raise UserError(message)
    warnings.append(message)
    excluded = set() if report_only else set(map(id, unreviewed))
    return [sample for sample in samples if id(sample) not in excluded]


def _find_unreviewed_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return the `samples` whose annotation is unedited model output and not listed as reviewed.

    The `REVIEWED_LIST` of each ancestor directory of the image is checked.
    """
    pairs = [(sample.annotation.path, sample.image) for sample in samples if sample.annotation]
    proposed_images = ProposalDetector().find_proposed_images(pairs)
    read_list = cache(_read_reviewed_list)
    return [
        sample
        for sample in samples
        if sample.annotation
        and sample.image in proposed_images
        and not _is_in_reviewed_list(sample.image.absolute(), read_list)
    ]


def _is_in_reviewed_list(image: Path, read_list: Callable[[Path], frozenset[str]]) -> bool:
    key = normalize_unicode(os.path.normpath(image))
    return any(key in read_list(directory) for directory in image.parents)


def _read_reviewed_list(directory: Path) -> frozenset[str]:
    """Return the absolute paths in the `REVIEWED_LIST` of `directory`; empty if it is absent."""
    if not (path := directory / REVIEWED_LIST).is_file():
        return frozenset()
    lines = read_text(path, "escape").replace("\\", "/").splitlines()
    return frozenset(
        normalize_unicode(os.path.normpath(directory / line.strip())) for line in lines
    )
