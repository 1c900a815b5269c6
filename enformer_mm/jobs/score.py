"""The `score` command's Python API."""

import logging
from pathlib import Path
from typing import Any

from enformer_mm.configuration.options import PathName, parse_dataset_options
from enformer_mm.data.source import DataSource
from enformer_mm.data.table import list_table
from enformer_mm.files.outputs import OutputDirectory
from enformer_mm.postprocessing.detection import OperatingPoint
from enformer_mm.process import (
    disable_opencv_threads,
    suppress_library_side_effects,
    tune_allocator,
)
from enformer_mm.report.results import FILES, Scores
from enformer_mm.report.segmentation import SegmentationScores
from enformer_mm.scoring.maps import MapScorer, find_maps
from enformer_mm.tasks.segmentation import SegmentationTask
from enformer_mm.validation import drop_none_values

_log = logging.getLogger(__name__)


@suppress_library_side_effects()
def score(
    maps: PathName,
    data: PathName,
    *,
    out: PathName | None = None,
    resize: bool = False,
    threshold: float | None = None,
    min_area: float | None = None,
    min_confidence: float | None = None,
    **data_options: Any,
) -> Scores:
    """Score any model's saved prediction maps against the ground-truth masks.

    Args:
        maps: The directory of maps, with a subdirectory per test set if there are several.
        data: The dataset with the ground-truth masks.
        out: The output directory for the scores and the report.
        resize: Resize maps whose size differs from their mask's.
        threshold: The operating point's probability threshold.
        min_area: The minimum area of a detection, as a fraction of the frame.
        min_confidence: The minimum confidence of a detection.
        **data_options: The dataset options of `train`.

    Returns:
        `Scores`, with each test set's scores and confidence intervals in `sets`.
    """
    tune_allocator()
    maps = Path(maps).expanduser()
    source = DataSource.from_options(parse_dataset_options(data, data_options))
    operating_point = OperatingPoint(
        **drop_none_values(threshold=threshold, min_area=min_area, min_confidence=min_confidence)
    )
    outputs = OutputDirectory(out, maps, source.data_root, source.negatives) if out else None
    input_key, file_names = (str(maps.resolve()), str(source.root.resolve())), FILES[:3]
    if outputs:
        outputs.require_replaceable(input_key, file_names)
    table = list_table(source, SegmentationTask.type_name, test_only=True)
    for warning in table.warnings:
        _log.warning(warning)
    pairs_by_set, scorer = find_maps(maps, table), MapScorer(operating_point, resize)
    excluded_counts = {
        name: len(samples) - len(pairs_by_set[name])
        for name, samples in table.group_by_set().items()
    }
    protocol = {
        "model": maps.resolve().name,
        "left_out": {name: count for name, count in excluded_counts.items() if count},
        "masks": scorer.encodings,
        "resized_maps": resize,
    }
    with disable_opencv_threads():
        scores = SegmentationScores(scorer.score_datasets(pairs_by_set), operating_point, protocol)
    if outputs:
        with outputs, outputs.stage_files(input_key) as staging_directory:
            scores.save_results(staging_directory)
        scores.directory = outputs.directory
    return scores
