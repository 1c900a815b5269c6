"""An operating point is recorded as calibrated only if validation chose it."""

import pytest

from enformer_mm.checkpoints.model import open_model
from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.errors import UserError
from enformer_mm.postprocessing.detection import OperatingPoint
from enformer_mm.tasks.evaluator_settings import (
    get_configured_operating_point,
    infer_calibrated_flag,
)
from enformer_mm.tasks.model_info import ModelInfo
from enformer_mm.tasks.segmentation import SegmentationTask

METRIC = {"type": "PolypMetric", "threshold": 0.8}
OTHER_METRIC = {"type": "IoUMetric", "threshold": 0.1}


def build_model_info(*, calibrated):
    task = SegmentationTask(("polyp",), OperatingPoint(0.7), calibrated=calibrated)
    return ModelInfo("model", task, 64, TrainingImageIndex())


@pytest.mark.parametrize(
    "evaluator",
    [METRIC, [OTHER_METRIC, METRIC], {"type": "Evaluator", "metrics": [METRIC, METRIC]}],
)
def test_configured_operating_point_is_read_from_every_evaluator_format(evaluator):
    assert get_configured_operating_point(evaluator) == {"threshold": 0.8}


def test_configured_operating_point_rejects_conflicting_thresholds():
    with pytest.raises(UserError, match=r"threshold=0\.8 and threshold=0\.6"):
        get_configured_operating_point([METRIC, METRIC | {"threshold": 0.6}])


@pytest.mark.parametrize(
    ("threshold", "calibrate", "expected"),
    [(0.7, True, True), (0.7, False, False), (0.61, True, False)],
)
def test_calibrated_flag_is_inferred_from_legacy_config_and_operating_point(
    threshold, calibrate, expected
):
    operating_point = {"threshold": threshold, "min_area": 0.0, "min_confidence": 0.0}
    assert (
        infer_calibrated_flag(operating_point, [{"type": "PolypMetric", "calibrate": calibrate}])
        is expected
    )


@pytest.mark.parametrize("calibrated", [False, True])
def test_exported_metadata_preserves_calibrated_flag(calibrated):
    metadata = build_model_info(calibrated=calibrated).to_metadata()
    assert ModelInfo.from_metadata(metadata).task.calibrated is calibrated


@pytest.mark.parametrize("calibrated", [False, True])
def test_ensemble_is_calibrated_only_if_all_members_are(calibrated):
    members = [build_model_info(calibrated=True), build_model_info(calibrated=calibrated)]
    assert ModelInfo.from_ensemble(members).task.calibrated is calibrated


def test_polyp_v1_is_not_calibrated():
    task = open_model("polyp-v1").info.task
    assert (task.point.min_area, task.calibrated) == (0.001, False)
