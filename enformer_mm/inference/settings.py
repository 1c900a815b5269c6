"""The check that keeps results of different models or options out of one output directory."""

import json
import logging
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from enformer_mm.checkpoints.model import Model
from enformer_mm.errors import UserError
from enformer_mm.files.atomic import write_text
from enformer_mm.files.outputs import OutputDirectory, hash_file, hash_value
from enformer_mm.files.text import read_json
from enformer_mm.inference.predictor import Predictor
from enformer_mm.inference.streaming import VideoOptions

RESULT_PATHS = {
    "images": ("predictions.csv", "masks", "overlays"),
    "videos": ("videos",),
    "annotations": ("annotations", "uncertainty.csv"),
    "explanations": ("explanations",),
}
"""The paths that `predict` and `explain` write in the output directory, by result type."""
_SETTINGS_FILE = "settings.json"
_log = logging.getLogger(__name__)


def require_same_settings(
    outputs: OutputDirectory,
    predictor: Predictor,
    options: VideoOptions,
    result_types: Collection[str],
) -> None:
    """Check the settings for `result_types` against those stored in `outputs`, and record them.

    Raises:
        UserError: If `outputs` contains results generated with a different model or options.
    """
    settings = _collect_settings(predictor, options)
    stored_settings, differences = _read_settings(outputs), []
    if "videos" in result_types and "videos" not in stored_settings and not options.overlay:
        # Without a record, an overlay could contradict the page that is about to be replaced.
        pages = (outputs.directory / "videos").rglob("*.html")
        if any(page.with_suffix(".mp4").exists() for page in pages):
            differences.append("--overlay was True, and is now False")
    _record_settings(
        outputs,
        stored_settings,
        {result_type: settings[result_type] for result_type in result_types},
        differences,
    )


def require_same_explained_model(outputs: OutputDirectory, model: Model) -> None:
    """Check the checksum of `model` against the one stored in `outputs`, and record it.

    Raises:
        UserError: If `outputs` contains figures generated with a different model.
    """
    # The name differs from that of `predict`, whose results may share the directory.
    checksum = hash_value(sorted(hash_file(member.path) for member in model.members))
    current_settings = {"explanations": {"the explained model's checksum": checksum}}
    _record_settings(outputs, _read_settings(outputs), current_settings)


def _read_settings(outputs: OutputDirectory) -> dict[str, dict[str, Any]]:
    """Return the settings stored in `outputs`, keyed by result type, for types that have files."""
    path = outputs.state_directory / _SETTINGS_FILE
    stored_settings = read_json(path) if path.is_file() else {}
    return {
        result_type: stored_settings[result_type]
        for result_type in RESULT_PATHS
        if result_type in stored_settings and _has_results(outputs, result_type)
    }


def _record_settings(
    outputs: OutputDirectory,
    stored_settings: dict[str, dict[str, Any]],
    current_settings: dict[str, dict[str, Any]],
    extra_differences: Iterable[str] = (),
) -> None:
    """Merge `current_settings` into `stored_settings` and save them.

    Raises:
        UserError: If a setting differs, or `extra_differences` is not empty.
    """
    differences = [
        f"{name} was {previous[name]}, and is now {value}"
        for previous in stored_settings.values()
        for settings in current_settings.values()
        for name, value in settings.items()
        if previous.get(name, value) != value
    ]
    if summary := "; ".join(dict.fromkeys([*differences, *extra_differences])):
        raise UserError(
            f"{outputs.directory}: holds results of other settings ({summary}). "
            "Choose another --out, or delete the earlier results."
        )
    if any(
        result_type not in stored_settings and _has_results(outputs, result_type)
        for result_type in current_settings
    ):
        _log.warning(
            f"{outputs.directory} holds files whose model and options were not recorded. If they "
            "differ from this job's, choose another --out."
        )
    write_text(
        outputs.state_directory / _SETTINGS_FILE,
        json.dumps(stored_settings | current_settings, indent=2),
    )


def _has_results(outputs: OutputDirectory, result_type: str) -> bool:
    paths = [outputs.directory / name for name in RESULT_PATHS[result_type]]
    return any(path.is_file() or any(map(Path.is_file, path.rglob("[!.]*"))) for path in paths)


def _collect_settings(predictor: Predictor, options: VideoOptions) -> dict[str, dict[str, Any]]:
    """Return a dict of the settings of `predictor` and `options` for each result type.

    Each dict is keyed by the setting names that error messages display.
    """
    task, crop = predictor.task, predictor.crop
    common_settings = {
        "the model's checksum": hash_value(sorted(predictor.weight_checksums)),
        "the input size": str(predictor.info.input_size),
        **{f"--{name.replace('_', '-')}": float(value) for name, value in task.settings.items()},
        "--tta": len(predictor.flips) > 1,
        "--amp": bool(predictor.amp),
        "--redact": bool(options.redact),
    }
    image_crop = {"--crop for images": bool(crop)}
    video_crop = {"--crop for videos": task.crops_video if crop is None else bool(crop)}
    return {
        "images": common_settings | image_crop,
        "videos": common_settings | video_crop | {"--smooth": float(options.smooth)},
        "annotations": common_settings | {"--crop for annotations": crop},
    }
