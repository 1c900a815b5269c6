"""Polyp scores, as an mmseg metric."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from mmseg.registry import METRICS

from enformer_mm.components.metric import ReportingMetric
from enformer_mm.data.samples import IGNORE_INDEX
from enformer_mm.errors import UserError
from enformer_mm.postprocessing.detection import ConnectedRegions, OperatingPoint
from enformer_mm.postprocessing.lesions import ClassMask, classify_regions, get_lesion_mask
from enformer_mm.postprocessing.resize import quantize_probabilities
from enformer_mm.report.segmentation import SegmentationScores, save_and_score_map
from enformer_mm.scoring.calibration import (
    CANDIDATE_OPERATING_POINTS,
    blend_class_scores,
    choose_operating_point,
    compute_class_scores,
    compute_validation_scores,
)
from enformer_mm.scoring.classes import DATASET_KEYS
from enformer_mm.scoring.segmentation import KEYS


@METRICS.register_module()
class PolypMetric(ReportingMetric):
    """A per-dataset segmentation metric for any number of classes, at the original image size.

    The metrics always include `polyp/score`, which selects the best checkpoint: the mean Dice,
    where a polyp-free frame scores 1 if it has no detection and 0 otherwise. With several classes,
    the per-class Dice has weight 0.5 in that score.

    Args:
        threshold: The lesion probability at which masks are binarized.
        min_area: The minimum area of a predicted lesion, as a fraction of the image.
        min_confidence: The minimum peak probability of a predicted lesion.
        quick: Whether to compute only `polyp/score`, for validation.
        calibrate: With `quick`, whether to search for the operating point that maximizes the score,
            instead of using `threshold`, `min_area` and `min_confidence`.
        **options: `output_dir`, `protocol`, `keep_results`, `collect_device` and `prefix`, as
            documented in `ReportingMetric`.
    """

    default_prefix = "polyp"

    def __init__(
        self,
        threshold: float = 0.5,
        min_area: float = 0.0,
        min_confidence: float = 0.0,
        quick: bool = False,
        calibrate: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if calibrate and not quick:
            raise UserError(
                "calibrate=True is for validation, with quick=True. Never tune on a test set."
            )
        self.quick = quick
        self.operating_points = (
            CANDIDATE_OPERATING_POINTS
            if calibrate
            else (OperatingPoint(threshold, min_area, min_confidence),)
        )

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        """Score each of `data_samples` at every candidate operating point."""
        for data_sample in data_samples:
            lesion_probabilities, class_probabilities = _extract_probabilities(data_sample)
            quantized_map, labels = (
                quantize_probabilities(lesion_probabilities),
                _extract_labels(data_sample, is_multiclass=class_probabilities is not None),
            )
            if quantized_map.shape != labels.shape:
                raise UserError(
                    "Scores need masks at their original size: put LoadAnnotations after resizing."
                )
            sample, sample_scores, operating_point = (
                self.get_sample(data_sample),
                None,
                self.operating_points[0],
            )
            if not self.quick:
                class_mask = (
                    None
                    if class_probabilities is None
                    else self._classify_lesions(quantized_map, class_probabilities)
                )
                sample_scores = save_and_score_map(
                    sample, quantized_map, labels, operating_point, self.output_dir, class_mask
                )
            quantized_map, mask = quantized_map * (labels != IGNORE_INDEX), get_lesion_mask(labels)
            binary_scores, class_scores = (
                compute_validation_scores(quantized_map, mask, self.operating_points),
                None,
            )
            if class_probabilities is not None:
                class_scores = compute_class_scores(
                    quantized_map, class_probabilities, labels, self.operating_points
                )
            self.results.append(
                (binary_scores, class_scores, mask.any(), sample.group, sample_scores)
            )

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        """Return a dict of metrics for `results` at the best operating point.

        Unless `quick` is set, also compute all test scores and pass them to `publish_scores`.
        """
        binary_scores, class_scores, has_polyp, groups, sample_scores = zip(*results, strict=True)
        score_matrix, class_score_array = (
            np.array(binary_scores),
            None if class_scores[0] is None else np.array(class_scores),
        )
        if class_score_array is not None:
            score_matrix = blend_class_scores(score_matrix, class_score_array)
        best_index = choose_operating_point(
            score_matrix, np.array(has_polyp), groups, class_score_array
        )
        operating_point, metrics = (
            self.operating_points[best_index],
            {"score": float(score_matrix.mean(axis=0)[best_index])},
        )
        if class_score_array is not None:
            metrics["any_class"] = float(np.mean(binary_scores, axis=0)[best_index])
        if self.quick:
            return metrics | (
                asdict(operating_point) if self.operating_points != (OperatingPoint(),) else {}
            )
        report = SegmentationScores(sample_scores, operating_point, self.protocol)
        self.publish_scores(report)
        return metrics | self.flatten_scores(report.sets, KEYS + DATASET_KEYS)

    def _classify_lesions(
        self, quantized_map: np.ndarray, class_probabilities: np.ndarray
    ) -> ClassMask:
        """Return a `ClassMask` of the accepted lesions in `quantized_map`.

        Each lesion is labelled with the class predicted from `class_probabilities`.
        """
        class_names = tuple((self.dataset_meta or {}).get("classes", ()))[1:]
        if len(class_names) != len(class_probabilities):
            raise UserError(
                f"The model has {len(class_probabilities)} classes and a background, but the "
                f"dataset names {len(class_names)}. List them all in its metainfo, the background "
                "first."
            )
        regions = ConnectedRegions(quantized_map, self.operating_points[0].threshold)
        return ClassMask(
            classify_regions(
                regions,
                regions.select_accepted_regions(self.operating_points[0]),
                class_probabilities,
            ),
            class_names,
        )


def _extract_probabilities(data_sample: dict[str, Any]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the (H, W) lesion and (K, H, W) class probabilities of `data_sample`.

    The class probabilities are None unless K > 1.
    """
    scores = data_sample["seg_logits"]["data"].float()
    if not scores.isfinite().all():
        raise UserError(
            f"{data_sample.get('img_path')}: the model's output is not finite. "
            "Training has diverged."
        )
    # With one channel, mmseg has already applied the sigmoid.
    probabilities = (scores if len(scores) == 1 else scores.softmax(dim=0)).cpu().numpy()
    return (
        (probabilities[-1], None)
        if len(probabilities) <= 2
        else (1 - probabilities[0], probabilities[1:])
    )


def _extract_labels(data_sample: dict[str, Any], *, is_multiclass: bool) -> np.ndarray:
    """Return the ground truth of `data_sample` as (H, W) uint8 class indices."""
    labels = data_sample["gt_sem_seg"]["data"][0].cpu().numpy()
    if is_multiclass or "sample" in data_sample:
        return labels.astype(np.uint8)
    mask = labels > 0  # Other datasets may use any single positive label for polyps.
    if (labels[mask] != labels.max()).any():
        raise UserError(
            f"{data_sample.get('img_path')}: its mask has several labels. "
            "Load it with PolypDataset."
        )
    return mask.view(np.uint8)
