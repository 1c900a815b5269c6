"""Migration: the keys under which release 0.4.0 stored unfinished videos and test settings.

That release hashed the `repr` of its own classes. These functions reproduce that text, so that
its journals resume and its test directories are reused. Nothing is written under these keys.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from enformer_mm.data.source import DataSource
from enformer_mm.data.tracks.videos import AnnotatedVideo
from enformer_mm.files.outputs import hash_value
from enformer_mm.inference.predictor import Predictor
from enformer_mm.inference.streaming import VideoOptions

_VERSION = "0.4.0"
_BACKEND_CLASSES = {
    "onnx": "ExportBackend",
    "cached-int8": "CachedBackend",
    "torch": "TorchBackend",
    "pipeline": "PipelineBackend",
}
_SOURCE_FIELDS = ("data_root", "images", "masks", "negatives", "group_by", "classes", "split_seed")
_BOX_FIELDS = ("frame", "id", "edges", "label", "is_ignored")


class _LegacyRepr:
    """An object with the `repr` of a dataclass called `class_name`."""

    def __init__(self, class_name: str, **fields: object) -> None:
        arguments = ", ".join(f"{name}={value!r}" for name, value in fields.items())
        self._text = f"{class_name}({arguments})"

    def __repr__(self) -> str:
        return self._text


def build_legacy_prediction_key(
    predictor: Predictor, input_hash: str, mtime_ns: int, options: VideoOptions
) -> object:
    """Return the 0.4.0 journal key of `predict` for the video with `input_hash`."""
    video_options = _LegacyRepr("VideoOptions", smooth=options.smooth, overlay=options.overlay)
    return input_hash, mtime_ns, _hash_predictor(predictor), video_options


def build_legacy_evaluation_key(predictor: Predictor, video: AnnotatedVideo) -> object:
    """Return the 0.4.0 journal key of `test` for `predictor` and `video`."""
    stat, names = video.path.stat(), (video.set_name, video.name, video.group)
    tracks = _LegacyRepr(
        "Tracks",
        path=video.tracks.path,
        boxes=[_make_legacy_repr("TrackedBox", box, _BOX_FIELDS) for box in video.tracks.boxes],
        frames=video.tracks.frames,
        size=video.tracks.size,
    )
    return _hash_predictor(predictor), names, video.path, stat.st_size, stat.st_mtime_ns, tracks


def build_legacy_settings_key(
    source: DataSource,
    predictor_options: Mapping[str, Any],
    size: int | None,
    cfg_options: Mapping[str, Any],
) -> object:
    """Return the 0.4.0 settings key of `source` and the test options.

    In version 0.4.0, `test` selected its default output directory by this key.
    """
    return (
        _make_legacy_repr("DataSource", source, _SOURCE_FIELDS),
        predictor_options,
        size,
        cfg_options,
    )


def _make_legacy_repr(class_name: str, value: object, names: Iterable[str]) -> _LegacyRepr:
    return _LegacyRepr(class_name, **{name: getattr(value, name) for name in names})


def _hash_predictor(predictor: Predictor) -> str:
    task = predictor.task
    if task.type_name == "segmentation":
        legacy_task = _LegacyRepr(
            "Segmenting",
            classes=task.classes,
            point=_LegacyRepr("OperatingPoint", **task.settings),
            set_by_hand=task.provenance["point_overridden"],
        )
    else:
        legacy_task = _LegacyRepr("Classifying", classes=task.classes)
    backends = [_BACKEND_CLASSES.get(backend.name) for backend in predictor.backends]
    options = predictor.flips, predictor.crop, predictor.amp
    settings = predictor.info.input_size, legacy_task, *options
    return hash_value([_VERSION, predictor.weight_checksums, backends, settings])
