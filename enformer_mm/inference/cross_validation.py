"""Pooled scoring of the folds of a cross-validation study."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enformer_mm.checkpoints.study import StudyDirectory
from enformer_mm.data.evaluation_set import EvaluationSet
from enformer_mm.data.folds import Fold
from enformer_mm.inference.evaluation import score_samples
from enformer_mm.inference.predictor import Predictor
from enformer_mm.report.folds import compute_fold_statistics, write_fold_scores
from enformer_mm.report.results import Scores
from enformer_mm.tasks.model_info import ModelInfo


def score_folds(
    study: StudyDirectory,
    folds: Sequence[Fold],
    evaluation_set: EvaluationSet,
    output_directory: Path,
    device: str | None,
) -> Scores:
    """Score each sample of `evaluation_set` with the model of the fold that held it out.

    Save the pooled scores in `output_directory`, and return them.
    """
    sample_ids = set(map(id, evaluation_set.samples))
    rows, summary_by_fold, info_by_fold = [], {}, {}
    for fold_number, fold in enumerate(folds, start=1):
        predictor = Predictor(study.get_run(fold_number).path, device)
        samples = [sample for sample in fold.held_out if id(sample) in sample_ids]
        if fold_rows := score_samples(predictor, samples, output_directory):
            summary_by_fold[fold.name] = predictor.task.summarise_scores(fold_rows, {}).sets
        rows += fold_rows
        info_by_fold[fold.name] = predictor.info
    info = ModelInfo.from_ensemble(list(info_by_fold.values()))
    protocol: dict[str, Any] = {"model": info.name, "input_size": info.input_size, "tta": False}
    protocol |= evaluation_set.get_protocol() | {"training_images_known": True, "folds": len(folds)}
    scores = info.task.summarise_scores(
        rows, protocol | {"between_folds": compute_fold_statistics(summary_by_fold)}
    )
    scores.save_results(output_directory)
    evaluation_set.save_excluded_names(output_directory / "maps")
    settings_by_fold = {name: fold_info.task.settings for name, fold_info in info_by_fold.items()}
    write_fold_scores(output_directory, summary_by_fold, settings_by_fold)
    return scores
