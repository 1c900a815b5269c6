"""Checks that stored results share their protocol, their data and their operating point."""

from collections.abc import Sequence

from enformer_mm.errors import UserError
from enformer_mm.report.results import StoredResult

_SHARED_PROTOCOL_KEYS = (
    "task",
    "definitions",
    "resolution",
    "benchmark_columns",
    "lesion_iou",
    "box_iou",
)
_ANNOTATION_COUNTS = ("frames", "polyps", "polyp_frames", "clean_frames")


def validate_comparability(results: Sequence[StoredResult]) -> None:
    """Raise `UserError` unless `results` share their protocol, images, ground truth and groups."""

    def validate_protocol_value(key: str, subset: Sequence[StoredResult]) -> None:
        for other in subset[1:]:
            if (first_value := subset[0].protocol.get(key)) != (
                other_value := other.protocol.get(key)
            ):
                raise UserError(
                    f"{subset[0].directory} and {other.directory} follow different protocols: "
                    f"{key} is {first_value} in one and {other_value} in the other. Score both in "
                    "the same way."
                )

    for key in _SHARED_PROTOCOL_KEYS:
        validate_protocol_value(key, results)
    multiclass_results = [result for result in results if "classes" in result.protocol]
    validate_protocol_value("classes", multiclass_results)
    reference_column = "class_reference" if len(multiclass_results) == len(results) else "reference"
    video_columns = ["group", *_ANNOTATION_COUNTS]
    if all(row.get("reference") for result in results for row in result.video_rows):
        video_columns.append("reference")  # Older results do not record it.
    first_by_set: dict[str, tuple[StoredResult, set[tuple[str, ...]]]] = {}
    for result in results:
        if not result.sets.keys() & results[0].sets.keys():
            raise UserError(
                f"{results[0].directory} and {result.directory} have no test set in common."
            )
        for name in result.sets:
            images: set[tuple[str, ...]] = {
                (
                    image,
                    row.get(reference_column, row["reference"]),
                    row["group"],
                    row.get("label", ""),
                )
                for image, row in result.get_image_rows(name).items()
            }
            images |= {
                (video_name, *(row[column] for column in video_columns))
                for video_name, row in result.get_video_rows(name).items()
            }
            first, expected = first_by_set.setdefault(name, (result, images))
            if mismatches := sorted({image for image, *_ in images ^ expected}):
                inputs = "videos, boxes" if result.get_video_rows(name) else "images, masks, labels"
                raise UserError(
                    f"{first.directory} and {result.directory} scored different {inputs} or "
                    f"groups in {name} ({len(mismatches)} differ, such as {mismatches[0]}), so "
                    "they cannot be paired. Test both on the same data."
                )


def validate_operating_points(results: Sequence[StoredResult], *, affects_scores: bool) -> None:
    """Raise `UserError` if the uncalibrated operating points in `results` differ.

    Calibrated operating points are model-specific, so they may differ.

    Args:
        affects_scores: Whether a compared score depends on the operating point. If false, the
            operating points stored with the models may differ.
    """
    uncalibrated = [result for result in results if not result.protocol.get("calibrated")]
    if not (
        affects_scores or any(result.protocol.get("point_overridden") for result in uncalibrated)
    ):
        return
    for other in uncalibrated[1:]:
        first = uncalibrated[0]
        expected = {
            key: first.protocol.get(key) for key in ("threshold", "min_area", "min_confidence")
        }
        if keys := [key for key, value in expected.items() if other.protocol.get(key) != value]:
            actual = ", ".join(
                f"{key} is {expected[key]} in one and {other.protocol.get(key)} in the other"
                for key in keys
            )
            options = " ".join(f"--{key.replace('_', '-')} {expected[key]}" for key in keys)
            raise UserError(
                f"{first.directory} and {other.directory} have different operating points that "
                f"validation did not choose: {actual}. Score the second again with {options}."
            )
