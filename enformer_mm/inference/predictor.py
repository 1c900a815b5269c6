"""`Predictor`, which maps frames to predictions through any backend."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import batched, chain
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np

from enformer_mm.checkpoints.model import ModelName, open_model
from enformer_mm.errors import UserError
from enformer_mm.files.images import MAX_PIXELS, read_image
from enformer_mm.files.outputs import hash_file, hash_value
from enformer_mm.files.parallel import get_cpu_count, map_in_parallel
from enformer_mm.files.video.sources import VideoFrame
from enformer_mm.inference.backend import Backend
from enformer_mm.inference.backend_selection import open_backend
from enformer_mm.inference.streaming import open_video_source, prefetch_items, track_predictions
from enformer_mm.postprocessing.boxes import Box
from enformer_mm.postprocessing.field_of_view import find_field_of_view
from enformer_mm.postprocessing.maps import ModelOutput
from enformer_mm.postprocessing.resize import FLIPS
from enformer_mm.process import suppress_library_side_effects
from enformer_mm.tasks.task import Prediction
from enformer_mm.validation import drop_none_values, require_integer

type Frame = np.ndarray | str | PathLike[str]
_POSTPROCESSING_THREAD_COUNT = 4


class Predictor:
    """A callable that maps frames to the predictions of a trained segmentor or classifier.

    Args:
        model: A MODEL, or a sequence of them whose predictions are averaged.
        device: 'cpu', 'cuda' or 'cuda:N'. By default a GPU if there is one.
        tta: Use test-time augmentation, which averages the predictions of four flips.
        crop: Crop the model's input to the endoscope's field of view. Results cover the whole
            frame. By default only a segmentor's videos are cropped.
        batch_size: The number of frames per batch. The default depends on the device.
        amp: Use mixed precision, if the device supports it. PyTorch only.
        compile: Use `torch.compile`, with CUDA graphs on a GPU. PyTorch only.
        cuda_graphs: On a GPU, capture and replay CUDA graphs without `torch.compile`.
        threshold: With `min_area` and `min_confidence`, overrides the model's operating point.
    """

    @suppress_library_side_effects()
    def __init__(
        self,
        model: ModelName | Sequence[ModelName],
        device: str | None = None,
        *,
        tta: bool = False,
        crop: bool | None = None,
        batch_size: int | None = None,
        amp: bool = False,
        compile: bool = False,
        cuda_graphs: bool = False,
        threshold: float | None = None,
        min_area: float | None = None,
        min_confidence: float | None = None,
    ) -> None:
        if batch_size is not None:
            require_integer("batch_size", batch_size)
        self.model = open_model(model)
        self.info = self.model.info
        self.task = self.info.task.override_settings(
            drop_none_values(threshold=threshold, min_area=min_area, min_confidence=min_confidence)
        )
        backend_options = {"amp": amp, "compiled": compile, "cuda_graphs": cuda_graphs}
        self.backends = [
            open_backend(member, device and str(device), **backend_options)
            for member in self.model.members
        ]
        self.flips, self.crop, self.amp = FLIPS if tta else FLIPS[:1], crop, amp
        self.batch_size = batch_size or self.backends[0].batch_size

    def __call__(self, frames: Frame | Iterable[Frame]) -> Any:
        """Predict on one frame or on several.

        Args:
            frames: A path or an (H, W, 3) uint8 RGB array; or an iterable of them.

        Returns:
            A prediction for one frame, or a list of predictions for several.
        """
        is_image = isinstance(frames, np.ndarray) and frames.ndim < 4
        if is_image or isinstance(frames, str) or not isinstance(frames, Iterable):
            return next(self.stream([cast(Frame, frames)]))
        return list(self.stream(frames))

    def stream(self, frames: Iterable[Frame]) -> Iterator[Prediction]:
        """Yield the prediction for each of `frames` in order, with bounded memory usage.

        Args:
            frames: Paths or (H, W, 3) uint8 RGB arrays. The caller may reuse one buffer.
        """
        for frame, prediction in self.stream_items(frames, _read_or_copy_frame):
            if not isinstance(frame, np.ndarray):
                prediction.pixels = Path(frame).absolute()
            yield prediction

    def stream_items[Item](
        self, items: Iterable[Item], get_image: Callable[[Item], np.ndarray]
    ) -> Iterator[tuple[Item, Prediction]]:
        """Yield an (item, prediction for `get_image(item)`) pair for each of `items`.

        The RGB array from `get_image` is not copied, so it must not be modified afterwards.
        """
        batches = self._make_batches((item, get_image(item)) for item in items)
        return self._predict_batches(batches, self.crop, is_sequential=False)

    def video(self, source: int | str | PathLike[str]) -> Iterator[Prediction]:
        """Yield the prediction for each frame of a video, as `predict` computes it.

        Args:
            source: A file; or a capture device, by its number or its path in /dev.

        Returns:
            An iterator of predictions. Each has its `frame` number and its time in `seconds`, and
            each finding has a track `id`.
        """
        video = open_video_source(source)
        return track_predictions(
            self.predict_frames(video.read_frames(), live=video.is_live), video, source
        )

    def predict_frames(
        self, frames: Iterator[VideoFrame], *, live: bool = False
    ) -> Iterator[tuple[VideoFrame, Prediction]]:
        """Yield a (frame, prediction) pair for each of `frames`.

        Frames are prefetched and batched unless `live` is set.
        """
        crop = self.task.crops_video if self.crop is None else self.crop
        frame_image_pairs = (
            (frame, frame.image) for frame in (frames if live else prefetch_items(frames))
        )
        batches = (
            ([item] for item in frame_image_pairs)
            if live
            else self._make_batches(frame_image_pairs)
        )
        return self._predict_batches(batches, crop, is_sequential=live)

    @cached_property
    def weight_checksums(self) -> list[str]:
        """The SHA-256 of each member's model file."""
        return [hash_file(member.path) for member in self.model.members]

    @cached_property
    def settings_hash(self) -> str:
        """A hash of the weights and of every setting that affects the results.

        The hash is persisted in journals, so it excludes Python class names and package versions.
        """
        return hash_value(
            {
                "weights": self.weight_checksums,
                "backends": [backend.name for backend in self.backends],
                "input_size": self.info.input_size,
                "task": self.task.type_name,
                "classes": list(self.task.classes),
                "settings": {name: float(value) for name, value in self.task.settings.items()},
                "tta": len(self.flips) > 1,
                "crop": self.crop,
                "amp": bool(self.amp),
            }
        )

    @cached_property
    def _throughput_backends(self) -> list[Backend]:
        return [backend.configure_for_throughput() for backend in self.backends]

    def _predict_batches[Item](
        self,
        batches: Iterator[Sequence[tuple[Item, np.ndarray]]],
        crop: bool | None,
        is_sequential: bool,
    ) -> Iterator[tuple[Item, Prediction]]:
        """Yield an (item, prediction) pair for each item in `batches`, in order.

        The first batch uses all cores, since it may be the only batch. Later batches run
        concurrently if the backends support concurrency and `is_sequential` is False.
        """

        def run_batch(
            batch: Sequence[Any], backends: list[Backend]
        ) -> Iterable[tuple[Item, Prediction]]:
            items, images = zip(*batch, strict=True)
            return zip(items, self._predict_images(images, backends, crop), strict=True)

        for index, batch in enumerate(batches):
            if (
                index
                and not is_sequential
                and (
                    worker_count := min(
                        backend.worker_count for backend in self._throughput_backends
                    )
                )
                > 1
            ):
                run_concurrently = partial(run_batch, backends=self._throughput_backends)
                remaining_batches = chain([batch], batches)
                for results in map_in_parallel(
                    run_concurrently, remaining_batches, worker_count, prefetch_factor=2
                ):
                    yield from results
            else:
                yield from run_batch(batch, self.backends)

    def _make_batches[Item](self, items: Iterator[Item]) -> Iterator[Sequence[Item]]:
        return batched(items, self.batch_size, strict=False)

    def _predict_images(
        self, images: Sequence[np.ndarray], backends: Sequence[Backend], crop: bool | None
    ) -> list[Prediction]:
        """Return a prediction for each of `images`, averaged over `backends` and `self.flips`."""
        crop_boxes = [
            find_field_of_view(image) if crop else Box(0, 0, *image.shape[1::-1])
            for image in images
        ]
        crops = [image[crop_box.slices] for image, crop_box in zip(images, crop_boxes, strict=True)]
        outputs_by_view: list[list[ModelOutput]] = []
        for backend in backends:
            for axes in self.flips:
                flipped_images = [
                    np.flip(image, tuple(axis - 1 for axis in axes)) for image in crops
                ]
                outputs_by_view.append(
                    [output.flip_axes(axes) for output in backend(flipped_images)]
                )
        arguments = images, zip(*outputs_by_view, strict=True), crop_boxes
        if len(images) <= _POSTPROCESSING_THREAD_COUNT:
            return list(map(self.task.build_prediction, *arguments, strict=True))
        # Serial postprocessing of a large batch would leave a GPU idle.
        with ThreadPoolExecutor(min(get_cpu_count(), _POSTPROCESSING_THREAD_COUNT)) as pool:
            return list(pool.map(self.task.build_prediction, *arguments))


def _read_or_copy_frame(frame: Frame) -> np.ndarray:
    """Return `frame` as a new (H, W, 3) uint8 RGB array, after validating it."""
    if isinstance(frame, str | PathLike):
        return read_image(Path(frame))
    if not isinstance(frame, np.ndarray):
        raise UserError(f"A frame is a path or a NumPy array, not {type(frame).__name__}.")
    if (
        frame.dtype != np.uint8
        or frame.ndim != 3
        or frame.shape[2] != 3
        or not 0 < frame.size <= 3 * MAX_PIXELS
    ):
        raise UserError(
            f"A frame is an (H, W, 3) uint8 RGB array of at most {MAX_PIXELS // 10**6} megapixels, "
            f"not {frame.shape} {frame.dtype}."
        )
    return frame.copy()
