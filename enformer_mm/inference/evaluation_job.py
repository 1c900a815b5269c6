"""The implementation of `test`, which runs in each process of a process group."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from enformer_mm.checkpoints.model import Model
from enformer_mm.configuration.options import PathName
from enformer_mm.data.evaluation_set import EvaluationSet, select_unseen_samples
from enformer_mm.data.leakage import require_unseen_groups
from enformer_mm.data.source import DataSource
from enformer_mm.data.tracks.videos import AnnotatedVideo, separate_videos
from enformer_mm.engine.launch import init_process_group
from enformer_mm.engine.process_group import LaunchOptions, ProcessGroup
from enformer_mm.errors import UserError
from enformer_mm.files.outputs import OutputDirectory, iter_numbered_paths
from enformer_mm.inference.evaluation import score_samples
from enformer_mm.inference.evaluation_data import (
    index_unrecorded_training_images,
    resolve_test_data,
)
from enformer_mm.inference.legacy_keys import build_legacy_settings_key
from enformer_mm.inference.predictor import Predictor
from enformer_mm.process import tune_allocator
from enformer_mm.report.results import FILES, Scores

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationRequest:
    """The parsed arguments of `test`."""

    model: Model
    output_directory: PathName | None
    dataset_options: Mapping[str, Any]
    predictor_options: Mapping[str, Any]
    """Keyword arguments of `Predictor`."""
    size: int | None
    cfg_options: Mapping[str, Any]
    launch_options: LaunchOptions


def run_evaluation(request: EvaluationRequest) -> Scores:
    """Score this process's shard of the data in `request`; return the scores of all shards.

    Only the main process lists the data, locks the output directory and saves the scores.
    """
    tune_allocator()
    group, model = init_process_group(request.launch_options), request.model
    if request.size is not None or request.cfg_options:
        model = model.require_trained_model("--size or --cfg-options").override_config(
            request.size, request.cfg_options
        )
    predictor = Predictor(model, request.launch_options.device, **request.predictor_options)
    source = resolve_test_data(request.model, model, request.dataset_options)
    unrecorded_index = group.run_on_main(partial(index_unrecorded_training_images, request.model))
    info = predictor.info = replace(
        predictor.info, training_index=predictor.info.training_index | unrecorded_index
    )
    tta = request.predictor_options["tta"]
    protocol = {"model": info.name, "input_size": info.input_size, "tta": tta}
    with ExitStack() as stack:

        def prepare_evaluation() -> tuple[EvaluationSet | None, list[AnnotatedVideo], Path, Path]:
            outputs = _choose_output_directory(request, source)
            task = predictor.task
            image_source, videos = (
                separate_videos(source, task.classes) if task.has_boxes else (source, [])
            )
            is_new_data = bool(info.training_index.groups) and not _is_training_data(
                request, source
            )
            evaluation_set = (
                _select_test_images(predictor, image_source, check_groups=is_new_data)
                if image_source
                else None
            )
            stack.enter_context(outputs)
            input_key = _build_input_key(request, source, outputs)
            staging_directory = stack.enter_context(outputs.stage_files(input_key, *FILES))
            outputs.record_request(_build_settings_key(request, source))
            return evaluation_set, videos, staging_directory, outputs.directory

        evaluation_set, videos, staging_directory, directory = group.run_on_main(prepare_evaluation)
        if evaluation_set:
            rows = _map_shards(
                group,
                evaluation_set.samples,
                lambda shard: score_samples(predictor, shard, staging_directory),
            )
            scores = predictor.task.summarise_scores(rows, protocol | evaluation_set.get_protocol())
        if videos:
            from enformer_mm.inference.video.evaluation import score_videos, summarise_videos

            rows = _map_shards(
                group, videos, lambda shard: score_videos(predictor, shard, directory)
            )
            scores = summarise_videos(predictor, rows, protocol, scores if evaluation_set else None)

        def save_scores() -> None:
            scores.save_results(staging_directory)
            if evaluation_set:
                evaluation_set.save_excluded_names(staging_directory / "maps")

        group.run_on_main(save_scores)
    scores.directory = directory
    return scores


def _is_training_data(request: EvaluationRequest, source: DataSource) -> bool:
    """Return whether `source` is the model's training data, whose groups `train` has checked."""
    try:
        training_source = resolve_test_data(request.model, request.model, {})
    except UserError:  # An upstream config's dataset need not be a directory.
        return False
    return training_source.root.resolve() == source.root.resolve()


def _select_test_images(
    predictor: Predictor, source: DataSource, *, check_groups: bool
) -> EvaluationSet:
    """Return the test images of `source` outside the training index of `predictor`."""
    table = predictor.task.read_data(source, test_only=True)
    for warning in table.warnings:
        _log.warning(warning)
    evaluation_set = select_unseen_samples(table, predictor.info.training_index)
    if check_groups:
        require_unseen_groups(table, evaluation_set.samples, predictor.info.training_index)
    return evaluation_set


def _map_shards(
    group: ProcessGroup, items: list[Any], process_shard: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    """Call `process_shard` on this rank's shard of `items`; return all ranks' results in order."""
    shards = group.gather_all(process_shard(items[group.rank :: group.size]))
    return [shards[index % group.size][index // group.size] for index in range(len(items))]


def _choose_output_directory(request: EvaluationRequest, source: DataSource) -> OutputDirectory:
    """Return the output directory in `request`, or else the first usable default directory.

    A default directory is usable if it contains no conflicting files, and either contains no
    results or records the same settings key.
    """
    if request.output_directory:
        outputs = OutputDirectory(request.output_directory, source.data_root, source.negatives)
        outputs.require_replaceable(_build_input_key(request, source, outputs), FILES)
        return outputs
    keys = (
        _build_settings_key(request, source),
        build_legacy_settings_key(
            source, request.predictor_options, request.size, request.cfg_options
        ),
    )
    for directory in iter_numbered_paths(request.model.default_output_directory):
        outputs = OutputDirectory(directory, source.data_root, source.negatives)
        is_usable = any(map(outputs.has_request, keys)) or not (directory / FILES[0]).exists()
        input_key = _build_input_key(request, source, outputs)
        if is_usable and not outputs.find_conflicts(input_key, FILES):
            break
    return outputs


def _build_input_key(
    request: EvaluationRequest, source: DataSource, outputs: OutputDirectory
) -> tuple[list[str], str]:
    """Return the model paths of `request` and the root path of `source`, as a test's input key.

    Model paths are relative to `outputs.directory`, so that the run directory is relocatable.
    """
    model_paths = [member.path.resolve() for member in request.model.members]
    relative_paths = [os.path.relpath(path, outputs.directory.resolve()) for path in model_paths]
    return relative_paths, str(source.root.resolve())


def _build_settings_key(request: EvaluationRequest, source: DataSource) -> dict[str, Any]:
    """Return a dict of the options in `request` and `source` that affect the scores.

    Dataset options with default values are omitted, so that adding an option does not invalidate
    stored keys.
    """
    dataset_options = {
        option.name: value
        for option in fields(source)
        if (value := getattr(source, option.name)) != option.default
    }
    dataset_options.pop("allow_group_overlap", None)  # It only disables a check.
    return {
        "dataset": sorted(dataset_options.items()),
        "predictor": sorted(request.predictor_options.items()),
        "size": request.size,
        "cfg_options": dict(request.cfg_options),
    }
