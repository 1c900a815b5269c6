"""Scoring of a directory of saved prediction maps, from any model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from enformer_mm.data.evaluation_set import read_excluded_names
from enformer_mm.data.label_statistics import LabelStatistics, MaskSummary
from enformer_mm.data.samples import Sample
from enformer_mm.data.table import SampleTable
from enformer_mm.errors import ErrorCollector, UserError, format_truncated_list
from enformer_mm.files.directories import find_subdirectory, list_images, pair_files_by_name
from enformer_mm.files.images import format_size
from enformer_mm.files.maps import infer_full_scale_level, read_map
from enformer_mm.files.parallel import map_collecting_errors
from enformer_mm.postprocessing.detection import OperatingPoint
from enformer_mm.postprocessing.lesions import ClassMask
from enformer_mm.scoring.class_maps import ClassMaps
from enformer_mm.scoring.segmentation import Curves, ImageScores, score_image

type Pairs = list[tuple[Sample, Path]]


def find_maps(directory: Path, table: SampleTable) -> dict[str, Pairs]:
    """Return the (sample, map path) pairs of `table`, keyed by test set name.

    The maps are in a subdirectory named after the set or, for a single set, in `directory`.
    """
    if not directory.is_dir():
        raise UserError(f"{directory}: no such directory of maps.")
    pairs, datasets, errors = {}, table.group_by_set(), ErrorCollector()
    for name, set_samples in datasets.items():
        set_directory = find_subdirectory(directory, [name.lower()]) or (
            directory if len(datasets) == 1 else None
        )
        excluded_names = (set_directory and read_excluded_names(set_directory)) or set()
        samples = [sample for sample in set_samples if sample.name not in excluded_names]
        maps, _ = pair_files_by_name(
            [s.name for s in samples], list_images(set_directory, errors) if set_directory else {}
        )
        if missing_names := [sample.name for sample in samples if sample.name not in maps]:
            errors.add_message(
                f"{set_directory or directory / name}: {len(missing_names)} of {name}'s "
                f"{len(samples)} maps are missing. Add them, or pass a DATA directory that has "
                f"only the images to score. Missing: {format_truncated_list(missing_names, 10)}"
            )
        pairs[name] = [(s, maps[s.name]) for s in samples if s.name in maps]
    errors.raise_if_any()
    return pairs


@dataclass
class MapScorer:
    """A scorer of saved maps at one operating point."""

    operating_point: OperatingPoint
    resize: bool = False
    encodings: dict[str, str] = field(default_factory=dict)
    """Each set's mask encoding. It is filled after the last image has been scored."""

    def score_datasets(self, datasets: dict[str, Pairs]) -> Iterator[tuple[ImageScores, Curves]]:
        """Yield the scores and curves of each image in `datasets`, then raise any errors."""
        errors, statistics = ErrorCollector(), LabelStatistics()
        class_maps = ClassMaps.detect_encoding(
            [pair for pairs in datasets.values() for pair in pairs]
        )
        for name, pairs in datasets.items():
            score_pair = partial(self._score_pair, _infer_full_scale(pairs, datasets), class_maps)
            for row, curves, summary in map_collecting_errors(
                score_pair, pairs, f"Scoring {name}", errors
            ):
                statistics.add_sample(row.sample, summary)
                yield row, curves
        self.encodings.update(statistics.describe_encodings())
        statistics.validate_labels(errors, is_full_dataset=False)
        errors.raise_if_any()

    def _score_pair(
        self, full_scale: int | None, class_maps: ClassMaps | None, pair: tuple[Sample, Path]
    ) -> tuple[ImageScores, Curves, MaskSummary]:
        """Return the scores, curves and ground-truth mask summary of the (sample, path) `pair`."""
        sample, path = pair
        mask_path = class_maps.get_mask_path(sample, path) if class_maps else None
        mask = class_maps.read_mask(mask_path) if class_maps and mask_path else None
        if mask and mask_path == path.resolve():
            levels = np.where(mask.labels, np.uint8(255), np.uint8(0))
        else:
            levels = read_map(path, full_scale)
        labels, summary = np.zeros(levels.shape, np.uint8), MaskSummary()
        if sample.annotation:
            rasterized = sample.rasterize()
            labels, summary = rasterized.labels, MaskSummary.from_rasterized(rasterized)
        if levels.shape != labels.shape:
            if not self.resize:
                raise UserError(
                    f"{path}: the map is {format_size(levels.shape)} but its mask is "
                    f"{format_size(labels.shape)}. Save maps at the masks' size, or pass --resize."
                )
            levels = cv2.resize(levels, labels.shape[::-1])
            if mask:
                size, nearest = labels.shape[::-1], cv2.INTER_NEAREST_EXACT
                mask = ClassMask(cv2.resize(mask.labels, size, interpolation=nearest), mask.names)
        row, curves = score_image(sample, levels, labels, self.operating_point, path, mask)
        return replace(row, map_full_scale=full_scale), curves, summary


def _infer_full_scale(pairs: Pairs, datasets: dict[str, Pairs]) -> int | None:
    """Return the level of probability 1 in the maps of `pairs`, or None for the dtype's maximum.

    Maps of polyp-free frames should all be near 0, so their range comes from all `datasets`.
    """
    if pairs and any(
        read_excluded_names(directory) is not None for directory in pairs[0][1].parents
    ):
        return None  # `test` wrote these maps, at the full scale of their dtype.
    level = infer_full_scale_level(path for _, path in pairs)
    if level is None or any(_has_lesion(sample) for sample, _ in pairs):
        return level
    return infer_full_scale_level(path for set_pairs in datasets.values() for _, path in set_pairs)


def _has_lesion(sample: Sample) -> bool:
    with suppress(UserError):  # Scoring reports the error later.
        return bool(sample.annotation and sample.read_labels().any())
    return False
