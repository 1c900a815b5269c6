"""Classification scores, as an mmpretrain metric."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmpretrain.registry import METRICS

from enformer_mm.components.metric import ReportingMetric
from enformer_mm.report.classification import ClassificationScores
from enformer_mm.scoring.classification import KEYS, ClassifiedSample


@METRICS.register_module()
class GastroMetric(ReportingMetric):
    """A metric of accuracy and per-class and averaged precision, recall, F1, specificity and MCC.

    All scores are fractions, not percentages.

    Args:
        quick: Whether to compute only accuracy and the loss, for validation.
        **options: `output_dir`, `protocol`, `keep_results`, `collect_device` and `prefix`, as
            documented in `ReportingMetric`.
    """

    default_prefix = "gastro"

    def __init__(self, quick: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.quick = quick

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        """Record the ground-truth label and predicted probabilities of each of `data_samples`."""
        self.results.extend(
            ClassifiedSample(
                self.get_sample(data_sample),
                int(data_sample["gt_label"]),
                data_sample["pred_score"].float().cpu().numpy(),
            )
            for data_sample in data_samples
        )

    def compute_metrics(self, results: list[ClassifiedSample]) -> dict[str, float]:
        """Return a dict of metrics for `results` and, unless `quick`, publish the full scores."""
        if self.quick:
            likelihoods = np.array([result.probabilities[result.truth] for result in results])
            accuracy = np.mean([result.predicted == result.truth for result in results])
            return {
                "accuracy": float(accuracy),
                "loss": float(-np.log(likelihoods.clip(1e-12)).mean()),
            }
        default_names = [str(index) for index in range(len(results[0].probabilities))]
        report = ClassificationScores(
            results, (self.dataset_meta or {}).get("classes") or default_names, self.protocol
        )
        self.publish_scores(report)
        return self.flatten_scores(report.sets, KEYS)
