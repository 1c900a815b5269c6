"""The base class of `PolypMetric` and `GastroMetric`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from enformer_mm.data.samples import Sample
from enformer_mm.report.results import Scores


class ReportingMetric(BaseMetric):
    """A metric that can save its results.

    Args:
        output_dir: The directory for scores.json, per_image.csv and report.html. If None, no files
            are written.
        protocol: Additional metadata to record with the scores.
        keep_results: Ignored. Accepted because mmseg's `test.py --out` passes it.
        collect_device: How distributed ranks gather results: 'gpu' through the process group, or
            'cpu' through a shared directory.
        prefix: The prefix of the metric names. None uses `default_prefix`.
    """

    def __init__(
        self,
        output_dir: str | None = None,
        protocol: Mapping[str, Any] | None = None,
        keep_results: bool = False,
        collect_device: str = "gpu",
        prefix: str | None = None,
    ) -> None:
        super().__init__(collect_device, prefix)
        self.output_dir = Path(output_dir) if output_dir else None
        self.protocol = dict(protocol or {})

    def publish_scores(self, scores: Scores) -> None:
        """Log `scores` and save them to `output_dir`, if it is set.

        An upstream runner only logs the scalar values that a metric returns.
        """
        if self.output_dir:
            scores.save_results(self.output_dir)
            scores.directory = self.output_dir
        print_log(f"\n{scores}", "current")

    @staticmethod
    def get_sample(data_sample: Mapping[str, Any]) -> Sample:
        """Return the `Sample` that `TableDataset` stored in `data_sample`, or a placeholder."""
        path = Path(data_sample.get("img_path") or "image")
        return data_sample.get("sample") or Sample(path.stem, "test", path)

    @staticmethod
    def flatten_scores(
        scores_by_dataset: Mapping[str, Mapping[str, Any]], keys: tuple[str, ...]
    ) -> dict[str, float]:
        """Return a flat dict of the scores in `scores_by_dataset` that `keys` selects.

        The dict is keyed by 'key' for one dataset, or else by 'dataset/key'.
        """
        return {
            f"{name}/{key}" if len(scores_by_dataset) > 1 else key: scores[key]
            for name, scores in scores_by_dataset.items()
            for key in keys
            if key in scores
        }
