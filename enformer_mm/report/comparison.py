"""Comparison of stored results, with paired differences from the first."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from enformer_mm.errors import UserError
from enformer_mm.files.atomic import write_text
from enformer_mm.files.text import read_text
from enformer_mm.report.comparability import validate_comparability, validate_operating_points
from enformer_mm.report.display import Block, Displayable
from enformer_mm.report.results import StoredResult
from enformer_mm.report.tables import Table, format_score, write_csv
from enformer_mm.scoring import segmentation, video
from enformer_mm.scoring.intervals import (
    DISTANCE_KEYS,
    Interval,
    apply_holm_correction,
    compare_ratios,
    compute_paired_p_value,
    estimate_mean,
    sum_by_group,
)
from enformer_mm.scoring.small_samples import PROPORTION_DIFFERENCE, SIGNED_FRACTION, UNBOUNDED

_BINARY_KEYS = ("accuracy", "false_alarm_rate")


@dataclass(frozen=True)
class Row:
    """One model's scores on one test set, either measured or published."""

    set_name: str
    model: str
    source: str
    values: Mapping[str, Sequence[float]]
    """One value per seed."""


@dataclass(frozen=True)
class Difference:
    """A model's mean paired difference from the baseline, in one score on one test set."""

    set_name: str
    model: str
    key: str
    mean: float
    interval: Interval
    p_value: float


class Comparison(Displayable):
    """The result of `compare`: each model's scores in `rows`, and paired tests in `differences`.

    `models` maps each name to its results, one per seed. The first model is the baseline.
    """

    directory: Path | None = None

    def __init__(
        self,
        models: Mapping[str, Sequence[StoredResult]],
        keys: Sequence[str] = (),
        published: Sequence[str] | None = None,
    ) -> None:
        self.models, self.baseline = models, next(iter(models))
        results = [result for seed_results in models.values() for result in seed_results]
        validate_comparability(results)
        # If any model has a single class, multi-class models are compared with classes merged.
        columns = min((result.columns for result in results), key=lambda c: len(c.pairable))
        self.columns, keys, pairable = (
            columns.displayed,
            keys or columns.tested,
            set(columns.pairable),
        )
        available_keys = {
            key for result in results for scores in result.sets.values() for key in scores
        }
        if not set(keys) <= pairable or not available_keys & set(keys):
            raise UserError(
                f"--metrics: choose from {', '.join(sorted(pairable & available_keys))}."
            )
        self.columns += tuple(
            key for key in keys if key in available_keys and key not in self.columns
        )
        compared_keys = available_keys.intersection(self.columns)
        validate_operating_points(
            results, affects_scores=not compared_keys <= set(segmentation.BENCHMARK_KEYS)
        )
        image_counts = {
            name: scores.get("images", 0)
            for result in results
            for name, scores in result.sets.items()
        }
        self.rows = [
            row
            for name, image_count in image_counts.items()
            for row in (
                *self._iter_measured_rows(name),
                *_iter_published_rows(name, image_count, published),
            )
        ]
        uncorrected = [
            difference
            for name in image_counts
            for key in keys
            for difference in self._compute_differences(name, key)
        ]
        corrected = apply_holm_correction([difference.p_value for difference in uncorrected])
        self.differences = [
            replace(difference, p_value=p_value)
            for difference, p_value in zip(uncorrected, corrected, strict=True)
        ]

    def get_blocks(self) -> list[Block]:
        """Return the score table, the difference table if any, and the output location."""
        blocks: list[Block] = [self.build_score_table()]
        if self.differences:
            blocks.append(self.build_difference_table())
        if self.directory:
            blocks.append(f"Saved the tables as Markdown, CSV and LaTeX in {self.directory}")
        return blocks

    def build_score_table(self) -> Table:
        """Build the table of scores, with the mean and standard deviation over seeds."""

        def format_cell(values: Sequence[float], key: str) -> str:
            mean, deviation = _compute_mean_and_std(values)
            return format_score(mean, key) + (
                "" if deviation is None else f" ± {format_score(deviation, key)}"
            )

        rows = [
            [
                row.set_name,
                row.model,
                row.source,
                *(format_cell(row.values.get(k, ()), k) for k in self.columns),
            ]
            for row in self.rows
        ]
        return Table(["set", "model", "source", *self.columns], rows, label_column_count=3)

    def build_difference_table(self) -> Table:
        """Build the table of paired differences, with intervals and Holm-corrected p-values."""
        rows = [
            [
                *(d.set_name, d.model, d.key, f"{d.mean:+.3f}"),
                "{:+.3f} to {:+.3f}".format(*d.interval) if d.interval else "",
                f"{d.p_value:.4f}",
            ]
            for d in self.differences
        ]
        return Table(
            ["set", "model", "score", f"minus {self.baseline}", "95% CI", "p (Holm)"],
            rows,
            label_column_count=3,
        )

    def save_tables(self, directory: Path) -> None:
        """Write the score and difference tables to `directory` as Markdown, LaTeX and CSV."""
        for name, table in (
            ("scores", self.build_score_table()),
            ("differences", self.build_difference_table()),
        ):
            write_text(directory / f"{name}.md", table.to_markdown())
            write_text(directory / f"{name}.tex", table.to_latex())
        write_csv(
            directory / "scores.csv",
            [
                "set",
                "model",
                "source",
                *(name for key in self.columns for name in (key, f"{key}_sd")),
            ],
            (
                [row.set_name, row.model, row.source]
                + [
                    value
                    for key in self.columns
                    for value in _compute_mean_and_std(row.values.get(key, ()))
                ]
                for row in self.rows
            ),
        )
        write_csv(
            directory / "differences.csv",
            ["set", "model", "baseline", "score", "difference", "low", "high", "p_holm"],
            (
                [
                    d.set_name,
                    d.model,
                    self.baseline,
                    d.key,
                    d.mean,
                    *(d.interval or (None, None)),
                    d.p_value,
                ]
                for d in self.differences
            ),
        )

    def _iter_measured_rows(self, set_name: str) -> Iterator[Row]:
        """Yield a row for each model that has a result on the set `set_name`."""
        for model, results in self.models.items():
            if seed_results := [
                result.sets[set_name] for result in results if set_name in result.sets
            ]:
                values = {
                    key: [seed[key] for seed in seed_results if key in seed] for key in self.columns
                }
                yield Row(
                    set_name,
                    model,
                    f"{len(seed_results)} seeds" if len(seed_results) > 1 else "measured",
                    values,
                )

    def _compute_differences(self, set_name: str, key: str) -> Iterator[Difference]:
        """Yield each model's difference from the baseline in `key`, paired by image or video."""
        if self.models[self.baseline][0].get_video_rows(set_name):
            yield from self._compute_video_differences(set_name, key)
            return
        score_range = PROPORTION_DIFFERENCE if key in _BINARY_KEYS else SIGNED_FRACTION
        score_range = UNBOUNDED if key in DISTANCE_KEYS else score_range
        rows = self.models[self.baseline][0].get_image_rows(set_name)
        names = [name for name, row in rows.items() if row.get(key)]
        groups = [rows[name]["group"] or None for name in names]
        means = {}
        for model, results in self.models.items():
            if names and (
                seed_results := [r.get_image_rows(set_name) for r in results if set_name in r.sets]
            ):
                means[model] = np.mean(
                    [[float(seed[name][key]) for name in names] for seed in seed_results], axis=0
                )
        for model in list(means)[1:]:
            differences = means[model] - means[self.baseline]
            yield Difference(
                set_name,
                model,
                key,
                *estimate_mean(differences, groups, score_range=score_range),
                compute_paired_p_value(differences, groups),
            )

    def _compute_video_differences(self, set_name: str, key: str) -> Iterator[Difference]:
        """Yield each model's difference from the baseline in the ratio `key`, paired by video."""
        if key not in video.RATIOS:
            return
        rows = self.models[self.baseline][0].get_video_rows(set_name)
        counts = {}
        for model, results in self.models.items():
            seed_results = [
                [[float(videos[name][column]) for column in video.RATIOS[key]] for name in rows]
                for result in results
                if (videos := result.get_video_rows(set_name))
            ]
            if seed_results and (mean := np.mean(seed_results, axis=0))[:, 1].any():
                counts[model] = mean
        if (baseline := counts.pop(self.baseline, None)) is None:
            return
        groups = [row["group"] or None for row in rows.values()]
        for model, model_counts in counts.items():
            totals = sum_by_group(np.hstack([baseline, model_counts]), groups)
            yield Difference(set_name, model, key, *compare_ratios(totals, video.SCORE_RANGES[key]))


def _compute_mean_and_std(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Return the mean and sample standard deviation of `values`, each None if undefined."""
    mean = float(np.mean(values)) if values else None
    return mean, float(np.std(values, ddof=1)) if len(values) > 1 else None


def _iter_published_rows(
    set_name: str, image_count: int, models: Sequence[str] | None
) -> Iterator[Row]:
    """Yield the rows of the EnFormer paper's Tables 3–7 matching `set_name` and `image_count`."""
    if models is None:
        return
    rows = list(csv.DictReader(read_text(Path(__file__).with_name("published.csv")).splitlines()))
    known_models = list(dict.fromkeys(row["model"] for row in rows))
    if unknown_models := set(models) - set(known_models):
        raise UserError(
            f"--published {', '.join(sorted(unknown_models))}: the paper has "
            f"{', '.join(known_models)}."
        )
    for row in rows:
        if (row["set"], int(row["images"])) == (set_name, image_count) and row["model"] in (
            models or known_models
        ):
            values = {key: [float(row[key])] for key in segmentation.BENCHMARK_KEYS}
            yield Row(set_name, row["model"], "EnFormer paper", values)
