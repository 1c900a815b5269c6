"""Loading and prediction of still images, with per-image handling of out-of-memory errors."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from enformer_mm.errors import ErrorCollector, UserError, wrap_errors
from enformer_mm.files.images import format_size, read_image
from enformer_mm.files.inputs import InputFile
from enformer_mm.files.outputs import hash_input
from enformer_mm.inference.predictor import Predictor
from enformer_mm.tasks.task import Prediction

MAX_SIDE_LENGTH = 65_500
"""The largest width or height that libjpeg encodes."""
_OUT_OF_MEMORY_MESSAGES = (
    "bad_alloc",
    "failed to allocate",
    "can't allocate memory",
    "out of memory",
    "can't start new thread",
)
"""OpenCV, ONNX Runtime and PyTorch raise their own exception types, with these messages."""


class LoadedImage(NamedTuple):
    """An input file with the hash of its contents and its RGB pixels."""

    source: InputFile
    input_hash: str
    pixels: np.ndarray


def load_image(source: InputFile) -> LoadedImage:
    """Return the decoded pixels and content hash of `source` as a `LoadedImage`.

    Raise `UserError` if the file is unreadable or exceeds `MAX_SIDE_LENGTH`.
    """
    with wrap_memory_errors(source):
        pixels = read_image(source.path)
        input_hash = hash_input(source.path)
    if max(pixels.shape) > MAX_SIDE_LENGTH:
        raise UserError(
            f"{source.path}: its size ({format_size(pixels.shape)}) exceeds the limit of "
            f"{MAX_SIDE_LENGTH} pixels a side. Crop it, or scale it down."
        )
    return LoadedImage(source, input_hash, pixels)


def stream_predictions(
    predictor: Predictor, images: Iterable[LoadedImage], errors: ErrorCollector
) -> Iterator[tuple[LoadedImage, Prediction]]:
    """Yield each of `images` with its prediction. Out-of-memory errors are added to `errors`."""
    remaining_images, in_flight = iter(images), deque[LoadedImage]()

    def iter_and_enqueue_images() -> Iterator[LoadedImage]:
        for image in remaining_images:
            in_flight.append(image)
            yield image

    while True:
        try:
            for result in predictor.stream_items(iter_and_enqueue_images(), _get_pixels):
                in_flight.popleft()
                yield result
            return
        except Exception as error:
            if not (in_flight and _is_out_of_memory(error)):
                raise
        # Several images were being processed at once: retry each alone to identify the cause.
        while in_flight:
            image = in_flight.popleft()
            with errors.collect_errors(), wrap_memory_errors(image.source):
                yield from predictor.stream_items([image], _get_pixels)


def wrap_memory_errors(source: InputFile) -> AbstractContextManager[None]:
    """Return a context manager that converts out-of-memory errors to `UserError` for `source`."""
    message = f"{source.path}: out of memory while processing it. Scale it down, or free memory."
    return wrap_errors(
        Exception, lambda error: message if _is_out_of_memory(error) else None, chain=False
    )


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, UserError):
        return False
    message = str(error).lower()
    return isinstance(error, MemoryError) or any(
        text in message for text in _OUT_OF_MEMORY_MESSAGES
    )


def _get_pixels(image: LoadedImage) -> np.ndarray:
    return image.pixels
