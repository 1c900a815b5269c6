"""Reading and writing image files as arrays. Colour is always RGB."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps, ImageSequence, TiffImagePlugin

from enformer_mm.errors import UserError, wrap_errors
from enformer_mm.files import dicom
from enformer_mm.files.atomic import replace_atomically
from enformer_mm.files.bit_depth import infer_series_bit_depth
from enformer_mm.files.embedded_images import get_image_source
from enformer_mm.files.special_files import require_file_contents

MAX_PIXELS = 100_000_000
_TOO_LARGE_MESSAGE = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down."
_DECODER_ERRORS = (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError)
_ORIENTATION_TAG, _SUBFILE_TYPE_TAG = 0x0112, 254
_FULL_RANGE_THRESHOLD = 2**14
"""A 16-bit frame with a value of at least this uses all of its bits."""

# CVC-ClinicDB's TIFFs are RGB tagged as grey with three samples, which Pillow's table lacks.
for _byte_order in (TiffImagePlugin.II, TiffImagePlugin.MM):
    TiffImagePlugin.OPEN_INFO.setdefault((_byte_order, 1, (1,), 1, (8, 8, 8), ()), ("RGB", "RGB"))


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Yield the image at `path` with EXIF orientation applied. Decoder errors raise `UserError`.

    `info["exif_orientation"]` holds the orientation that was applied.
    """
    with _open_image_lazily(path) as image:
        _require_single_frame(path, image)
        is_16_bit_rgb = image.mode in ("RGB", "RGBA") and _has_16_bit_channels(image)
        image.info["exif_orientation"] = image.getexif().get(_ORIENTATION_TAG, 1)
        ImageOps.exif_transpose(image, in_place=True)
        if is_16_bit_rgb and np.asarray(image)[..., :3].max() < _FULL_RANGE_THRESHOLD >> 8:
            # Pillow keeps the high byte of a colour, which is near 0 in this image.
            image.paste(Image.fromarray(_scale_to_uint8(_decode_16_bit_rgb(path), path)))
        yield image


def read_image(path: Path) -> np.ndarray:
    """Return the image or DICOM frame at `path` as an (H, W, 3) uint8 RGB array."""
    return read_image_and_orientation(path)[0]


def read_image_and_orientation(path: Path) -> tuple[np.ndarray, int]:
    """Return the RGB array of `path`, and the EXIF orientation that was applied (1 for none)."""
    file, frame_index = dicom.split_frame_index(path)
    if dicom.is_dicom(file):
        require_size_within_limit(path, *dicom.read_header(file).size)
        return dicom.read_frame(file, frame_index), 1
    with open_image(path) as image:
        if image.mode == "F":
            raise UserError(f"{path}: float pixels have no known range. Save it with 8 or 16 bits.")
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
            pixels = cv2.cvtColor(_scale_to_uint8(np.asarray(image), path), cv2.COLOR_GRAY2RGB)
        else:
            pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
        return pixels, image.info["exif_orientation"]


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the height and width of `read_image(path)`, from the header where possible."""
    if dicom.is_dicom(file := dicom.split_frame_index(path)[0]):
        return dicom.read_header(file).size
    with _open_image_lazily(path) as image:
        # For a PNG, `getexif` decodes the pixels; and a TIFF's size is upright already.
        is_transposed = "exif" in image.info and image.getexif().get(_ORIENTATION_TAG, 1) in (
            5,
            6,
            7,
            8,
        )
        return image.size if is_transposed else (image.height, image.width)


def _scale_to_uint8(values: np.ndarray, path: Path) -> np.ndarray:
    """Scale the 16-bit `values` of the file at `path` to uint8, by their inferred bit depth."""
    if values.min() < 0 or values.max() >= 2**16:
        raise UserError(f"{path}: has values outside 0 to 65535. Save it with 8 or 16 bits.")
    values = values.astype(np.uint16, copy=False)
    bits = infer_series_bit_depth(path, values, _read_16_bit_values)
    return (values >> (bits - 8)).astype(np.uint8)


def require_size_within_limit(path: Path, height: int, width: int) -> None:
    """Raise a `UserError` if `height` × `width` exceeds `MAX_PIXELS`."""
    if height * width > MAX_PIXELS:
        raise UserError(f"{path}: {_TOO_LARGE_MESSAGE}")


def format_size(shape: tuple[int, ...]) -> str:
    """Format an array's `shape` as "width×height"."""
    return f"{shape[1]}×{shape[0]}"


@contextmanager
def _open_image_lazily(path: Path) -> Iterator[Image.Image]:
    """Yield the undecoded image at `path`; convert decoder errors in the block to `UserError`."""

    def format_message(error: Exception) -> str:
        if isinstance(error, Image.DecompressionBombError):
            return f"{path}: {_TOO_LARGE_MESSAGE}"
        if isinstance(error, FileNotFoundError):
            return f"{path}: no such file."
        return f"{path}: not a readable image ({error}). Replace or remove it."

    with wrap_errors(_DECODER_ERRORS, format_message):
        require_file_contents(path)
        with Image.open(get_image_source(path)) as image:
            require_size_within_limit(path, image.height, image.width)
            yield image


def _has_16_bit_channels(image: Any) -> bool:
    """Return whether the undecoded `image` has 16 bits per channel, which `image.mode` omits."""
    return ";16" in str(image.tile[:1])


def _read_16_bit_values(path: Path) -> np.ndarray | None:
    """Return the EXIF-oriented pixel array of `path`, or None if it is not a 16-bit image."""
    with _open_image_lazily(path) as image:
        if image.mode.startswith("I"):
            return np.asarray(ImageOps.exif_transpose(image))
        is_16_bit_rgb = image.mode in ("RGB", "RGBA") and _has_16_bit_channels(image)
        return _decode_16_bit_rgb(path) if is_16_bit_rgb else None


def _decode_16_bit_rgb(path: Path) -> np.ndarray:
    """Decode the 16-bit colour image at `path` to an (H, W, 3) uint16 RGB array."""
    source = get_image_source(path)
    encoded = np.frombuffer(
        source.read_bytes() if isinstance(source, Path) else source.read(), np.uint8
    )
    if (values := cv2.imdecode(encoded, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR_RGB)) is None:
        raise ValueError("its 16-bit values cannot be decoded")
    return values


def _require_single_frame(path: Path, image: Any) -> None:
    """Raise a `UserError` if `image` has several frames, not counting JPEG or TIFF previews."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return
    pages: Iterator[Any] = islice(ImageSequence.Iterator(image), 1, None)
    if image.format != "TIFF" or not all(
        page.tag_v2.get(_SUBFILE_TYPE_TAG, 0) & 1 for page in pages
    ):
        raise UserError(
            f"{path}: holds several frames ({image.n_frames}). Save each as a separate file, "
            "or all as a video."
        )
    image.seek(0)


def encode_image(pixels: np.ndarray, suffix: str) -> bytes:
    """Return greyscale (8-bit or 16-bit) or RGB `pixels` encoded in the format of `suffix`."""
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    options = [cv2.IMWRITE_JPEG_QUALITY, 88] if suffix == ".jpg" else []
    is_encoded, encoded = cv2.imencode(suffix, pixels, options)
    if not is_encoded:
        raise UserError(
            f"An image of {format_size(pixels.shape)} is too large to save as {suffix}. Scale the "
            "input down."
        )
    return encoded.tobytes()


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write greyscale or RGB `pixels` to `path` atomically, in the format of its suffix."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_image(pixels, path.suffix))


def hash_pixels(pixels: np.ndarray) -> str:
    """Return a hash of `pixels`, which is the same for any file name and any lossless format."""
    hasher = hashlib.sha256(repr(pixels.shape).encode())
    hasher.update(np.ascontiguousarray(pixels).data)
    return hasher.hexdigest()[:24]
