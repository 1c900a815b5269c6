"""The `test` command."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from enformer_mm.checkpoints.model import ModelName, open_model
from enformer_mm.configuration.options import (
    ConfigOptions,
    PathName,
    parse_config_options,
    parse_dataset_options,
)
from enformer_mm.engine.launch import launch_job
from enformer_mm.engine.process_group import LaunchOptions
from enformer_mm.inference.evaluation_job import EvaluationRequest, run_evaluation
from enformer_mm.process import suppress_library_side_effects
from enformer_mm.report.results import Scores
from enformer_mm.validation import drop_none_values


@suppress_library_side_effects()
def test(
    model: ModelName | Sequence[ModelName],
    checkpoint: PathName | None = None,
    *,
    data: PathName | None = None,
    out: PathName | None = None,
    tta: bool = False,
    threshold: float | None = None,
    min_area: float | None = None,
    min_confidence: float | None = None,
    size: int | None = None,
    cfg_options: ConfigOptions | None = None,
    device: str | None = None,
    processes: int = 1,
    launcher: str = "none",
    **data_options: Any,
) -> Scores:
    """Score `model` on every test set of `data`, excluding its training and validation data.

    Args:
        model: A MODEL; or, with `checkpoint`, a config.
        data: The dataset directory or manifest. By default that of the run or the study.
        out: The directory for the scores and the report. By default `test` in a run or a study,
            `NAME_test` beside an exported file, and `polyp-v1_test` in the current directory.
        tta: Use test-time augmentation, which averages the predictions of four flips.
        **data_options: The dataset options of `train`.

    Returns:
        The scores of each test set. They are also saved in their `directory`.
    """
    operating_point = drop_none_values(
        threshold=threshold, min_area=min_area, min_confidence=min_confidence
    )
    request = EvaluationRequest(
        open_model(model, checkpoint),
        out,
        parse_dataset_options(data, data_options),
        {"tta": tta, **operating_point},
        size,
        parse_config_options(cfg_options),
        LaunchOptions(device, processes, launcher),
    )
    return launch_job(partial(run_evaluation, request), request.launch_options)


# Otherwise pytest collects it from every module that imports it.
test.__test__ = False  # type: ignore[attr-defined]
