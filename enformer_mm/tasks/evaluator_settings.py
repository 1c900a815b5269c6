"""The operating point settings in a config's evaluators."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

from enformer_mm.errors import UserError
from enformer_mm.nested import iter_preorder
from enformer_mm.postprocessing.detection import OperatingPoint

_METRIC_TYPE = "PolypMetric"
"""The registered name, as configs store it. This layer cannot import the registry."""

_OPERATING_POINT_KEYS = tuple(field.name for field in fields(OperatingPoint))


def iter_polyp_metrics(evaluator: Any) -> Iterator[dict[str, Any]]:
    """Yield each `PolypMetric` config in `evaluator`: a metric, a list, or `dict(metrics=...)`."""
    for node in iter_preorder(evaluator, _list_child_metrics):
        is_metric = isinstance(node, dict) and "metrics" not in node
        if is_metric and _METRIC_TYPE in str(node.get("type", _METRIC_TYPE)):
            yield node


def _list_child_metrics(node: Any) -> Sequence[Any]:
    if isinstance(node, dict):
        return [node["metrics"]] if "metrics" in node else ()
    return node if isinstance(node, list | tuple) else ()


def get_configured_operating_point(test_evaluator: Any) -> dict[str, float]:
    """Return the operating point in `test_evaluator` as a dict; raise `UserError` on a conflict."""
    operating_point: dict[str, float] = {}
    for metric in iter_polyp_metrics(test_evaluator):
        for key in _OPERATING_POINT_KEYS:
            if key in metric and operating_point.setdefault(key, metric[key]) != metric[key]:
                raise UserError(
                    f"test_evaluator sets both {key}={operating_point[key]} and "
                    f"{key}={metric[key]}, but a model has one operating point. "
                    "Keep one PolypMetric in the config."
                )
    return operating_point


def is_calibration_enabled(val_evaluator: Any) -> bool:
    """Return whether any `PolypMetric` in `val_evaluator` has `calibrate` enabled."""
    return any(metric.get("calibrate") for metric in iter_polyp_metrics(val_evaluator))


def infer_calibrated_flag(stored_operating_point: Mapping[str, Any], val_evaluator: Any) -> bool:
    """Return whether `stored_operating_point` was calibrated on the validation set.

    Older files have no `calibrated` flag. Their operating point is treated as calibrated if their
    config enables calibration and the point is a calibration candidate.
    """
    if "calibrated" in stored_operating_point:
        return stored_operating_point["calibrated"] in (True, "true")
    if not (
        is_calibration_enabled(val_evaluator)
        and all(key in stored_operating_point for key in _OPERATING_POINT_KEYS)
    ):
        return False
    from enformer_mm.scoring.calibration import (
        CANDIDATE_OPERATING_POINTS,  # Imports SciPy, which is slow.
    )

    return (
        OperatingPoint(*(float(stored_operating_point[key]) for key in _OPERATING_POINT_KEYS))
        in CANDIDATE_OPERATING_POINTS
    )
