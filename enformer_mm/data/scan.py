"""Decoding and validation of every file, once, before any long computation."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from enformer_mm.data.annotations.base import RasterizedAnnotation
from enformer_mm.data.duplicates import compute_descriptor
from enformer_mm.data.fingerprints import compute_fingerprint, make_thumbnail
from enformer_mm.data.label_statistics import LabelStatistics, MaskSummary
from enformer_mm.data.samples import Sample
from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files.images import format_size, hash_pixels, read_image_and_orientation
from enformer_mm.files.parallel import map_collecting_errors


def scan_samples(
    samples: Sequence[Sample], statistics: LabelStatistics, errors: ErrorCollector
) -> list[Sample]:
    """Decode `samples` and return them with all fields set. Failures are added to `errors`."""

    def scan_sample(sample: Sample) -> tuple[Sample, MaskSummary]:
        image, orientation = read_image_and_orientation(sample.image)
        size, thumbnail = (image.shape[0], image.shape[1]), make_thumbnail(image)
        sample = replace(
            sample,
            digest=hash_pixels(image),
            fingerprint=compute_fingerprint(thumbnail, size),
            descriptor=compute_descriptor(thumbnail),
            size=size,
        )
        if sample.label is not None:
            return replace(sample, label_digest=_hash_labels([sample.label])), MaskSummary()
        rasterized = sample.rasterize()
        _require_alignment(sample, rasterized, orientation)
        return _measure_labels(sample, rasterized.labels), MaskSummary.from_rasterized(rasterized)

    scanned = []
    for sample, summary in map_collecting_errors(scan_sample, samples, "Reading the data", errors):
        statistics.add_sample(sample, summary)
        scanned.append(sample)
    return scanned


def _require_alignment(sample: Sample, rasterized: RasterizedAnnotation, orientation: int) -> None:
    """Raise `UserError` if `rasterized` conflicts with the size or `orientation` of `sample`."""
    is_transposed = rasterized.labels.shape == sample.size[::-1] != sample.size
    if sample.annotation and is_transposed and orientation in (5, 6, 7, 8):
        raise UserError(
            f"{sample.image}: its EXIF orientation ({orientation}) rotates it to "
            f"{format_size(sample.size)}, but {sample.annotation.path} has the stored size, "
            f"{format_size(rasterized.labels.shape)}, so the annotation may fit either "
            "orientation. If it was drawn on the rotated image, swap width and height in the "
            "annotation file; otherwise remove the EXIF tag."
        )
    if sample.annotation and rasterized.labels.shape != sample.size:
        raise UserError(
            f"{sample.annotation.path}: the mask is {format_size(rasterized.labels.shape)} but its "
            f"image is {format_size(sample.size)}. Save both at one size."
        )
    keeps_shape = orientation in (2, 3, 4) or (
        orientation in (5, 6, 7, 8) and sample.size[0] == sample.size[1]
    )
    if (
        keeps_shape
        and rasterized.orientation not in (None, orientation)
        and rasterized.present_labels
    ):
        raise UserError(
            f"{sample.image}: has an EXIF tag that rotates it, and its mask has none, so the mask "
            "may fit either orientation. Remove the tag, or save the image as it is shown."
        )


def _measure_labels(sample: Sample, labels: np.ndarray) -> Sample:
    """Return a copy of `sample` with `class_areas` and `label_digest` computed from `labels`."""
    box = left, top, width, height = cv2.boundingRect(labels)
    window = labels[top : top + height, left : left + width]
    classes = sample.label_map.classes
    counts = [int(np.count_nonzero(window == n)) for n in range(1, len(classes) + 1)]
    # By name, so that it does not depend on the classes' order, or on those that are absent.
    regions = {
        name: hash_pixels(np.packbits(window == n))
        for n, (name, count) in enumerate(zip(classes, counts, strict=True), start=1)
        if count
    }
    digest = _hash_labels([box, int(np.count_nonzero(window)), sorted(regions.items())])
    return replace(
        sample, class_areas=tuple(count / labels.size for count in counts), label_digest=digest
    )


def _hash_labels(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
