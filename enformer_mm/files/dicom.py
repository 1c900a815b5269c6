"""Reading the pixels of DICOM files. No other tag is returned or quoted in an error message."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from enformer_mm.errors import UserError, wrap_errors
from enformer_mm.files import bit_depth, dicom_pixels
from enformer_mm.files.byte_ranges import ByteRangeReader
from enformer_mm.files.special_files import require_file_contents

SUFFIXES = frozenset({".dcm", ".dicom"})
_PIXEL_DATA_TAGS = (b"\xe0\x7f\x10\x00", b"\x7f\xe0\x00\x10")
_UNDEFINED_LENGTH = 0xFFFFFFFF
_FRAME_TIME_TAG = 0x00181063
_FIRST_TAG = re.compile(rb"\x02\0\0\0UL|\x08\0[\0\x05\x08\x12\x16]\0(UL|CS|DA|UI|.\0\0\0)", re.S)
"""The start of a file that has no preamble."""
_FRAME_REFERENCE = re.compile(r"(.+)#(\d+)")
_FILE_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,4}")
_VIDEO_SYNTAX = re.compile(r"1\.2\.840\.10008\.1\.2\.4\.10[0-8](\.1)?")
"""MPEG-2, H.264 and HEVC."""


@dataclass(frozen=True)
class DicomHeader:
    """The frame count, timing and size (height, width) of a DICOM file."""

    frame_count: int
    fps: float | None
    is_video: bool
    """Whether the pixels are one compressed stream, and not a list of frames."""
    size: tuple[int, int]
    frame_times: tuple[float, ...] = ()
    """Each frame's time in seconds, if the file has a valid Frame Time Vector."""


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a DICOM file, by its suffix or else by its magic bytes.

    DICOM file names are often a number or a UID without a suffix.
    """
    if path.suffix.lower() in SUFFIXES:
        return True
    if (
        _FILE_EXTENSION.fullmatch(path.suffix)
        or path.name.upper() == "DICOMDIR"
        or not path.is_file()
    ):
        return False
    try:
        with path.open("rb") as file:
            prefix = file.read(132)
        return prefix[128:] == b"DICM" or bool(_FIRST_TAG.match(prefix))
    except OSError:
        return False


def split_frame_index(path: Path) -> tuple[Path, int | None]:
    """Split a `path` such as `scan.dcm#3` into the file and the zero-based frame index or None."""
    if "#" in path.name and (match := _FRAME_REFERENCE.fullmatch(path.name)):
        return path.with_name(match[1]), int(match[2])
    return path, None


def read_header(path: Path) -> DicomHeader:
    """Return the header of the DICOM file at `path`, without decoding its pixels."""
    with _open_dicom(path) as (tags, _, frame_count):
        milliseconds = float(tags.get("FrameTime") or 0)
        rate = float(tags.get("CineRate") or tags.get("RecommendedDisplayFrameRate") or 0)
        if frame_times := _get_frame_times(tags, frame_count):
            milliseconds = 1000 * frame_times[-1] / (frame_count - 1)
        return DicomHeader(
            frame_count,
            1000 / milliseconds if milliseconds > 0 else rate if rate > 0 else None,
            bool(_VIDEO_SYNTAX.fullmatch(tags.file_meta.TransferSyntaxUID)),
            (int(tags.Rows), int(tags.Columns)),
            frame_times,
        )


def read_frames(path: Path, indices: list[int] | None = None) -> Iterator[np.ndarray]:
    """Yield the frames of `path` at `indices` (None for all) as (H, W, 3) uint8 RGB arrays.

    The file's `DicomHeader.is_video` must be False.
    """
    with _open_dicom(path) as (tags, file, frame_count):
        for values, colour_space in dicom_pixels.iter_stored_frames(
            file, tags, frame_count, indices
        ):
            if not _is_bit_depth_undeclared(tags):
                bits = dicom_pixels.get_bit_depth(tags)
            elif frame_count == 1:
                bits = bit_depth.infer_series_bit_depth(path, values, _read_16_bit_values)
            else:
                sampled_bits = _infer_file_bit_depth(path, frame_count, path.stat().st_mtime_ns)
                bits = max(sampled_bits, bit_depth.count_used_bits(values))
            yield dicom_pixels.convert_to_rgb(values, colour_space, bits, tags)


def read_frame(path: Path, index: int | None = None) -> np.ndarray:
    """Return frame `index` as (H, W, 3) uint8 RGB. `index` is optional for a single frame."""
    header = read_header(path)
    if index is None and header.frame_count > 1:
        raise UserError(
            f"{path}: holds several frames ({header.frame_count}). In a manifest, name each as "
            "FILE#0, FILE#1 and so on."
        )
    if (index := index or 0) >= header.frame_count:
        raise UserError(
            f"{path}: has no frame {index}; its indices run from 0 to {header.frame_count - 1}."
        )
    if header.is_video:
        return _decode_video_frame(path, index)
    (frame,) = read_frames(path, [index])
    return frame


def open_video_stream(path: Path) -> BinaryIO:
    """Return the video encapsulated in the DICOM file at `path` as a seekable binary stream."""
    from pydicom.encaps import parse_basic_offsets, parse_fragments

    with _open_dicom(path) as (_, file, _):
        parse_basic_offsets(file)
        spans = []
        for offset in parse_fragments(file)[1]:
            file.seek(offset + 4)  # A fragment's tag, then its length.
            spans.append((offset + 8, int.from_bytes(file.read(4), "little")))
    return io.BufferedReader(ByteRangeReader(path, spans))


@contextmanager
def _open_dicom(path: Path) -> Iterator[tuple[Any, BinaryIO, int]]:
    """Open `path`; yield its tags, a stream at the Pixel Data value, and the frame count."""
    from pydicom import dcmread

    warnings.filterwarnings("ignore", "Expected (ex|im)plicit VR", module="pydicom")  # Handled.
    with _wrap_dicom_errors(path):
        require_file_contents(path)
        with path.open("rb") as file:
            tags = dcmread(file, stop_before_pixels=True, force=True)
            if "Rows" not in tags and (tags.preamble or "SOPClassUID" in tags):
                raise UserError(
                    f"{path}: a DICOM file with no picture, such as a report. Remove it."
                )
            if tags.PhotometricInterpretation not in dicom_pixels.SUPPORTED_COLOUR_SPACES:
                raise UserError(f"{path}: its DICOM colour space is unsupported. Export it as RGB.")
            pixel_data, byte_count = _locate_pixel_data(file, tags)
            yield tags, pixel_data, _count_frames(pixel_data, tags, byte_count)


def _wrap_dicom_errors(path: Path) -> AbstractContextManager[None]:
    """Return a context manager that converts pydicom's exceptions to a `UserError` for `path`.

    The exception text is omitted, since it may quote the file's contents.
    """

    def format_message(error: Exception) -> str:
        if isinstance(error, FileNotFoundError):
            return f"{path}: no such file."
        if "missing dependencies" in str(error):
            return f"{path}: its compression needs a decoder. Run: pip install python-gdcm"
        return f"{path}: not a readable DICOM image ({type(error).__name__}). Export it again."

    # An empty, zero or multi-valued tag causes TypeError or ArithmeticError in this module.
    return wrap_errors(
        Exception, format_message, bug_types=(AttributeError, NameError), chain=False
    )


def _locate_pixel_data(file: BinaryIO, tags: Any) -> tuple[BinaryIO, int]:
    """Return a stream at the Pixel Data value of `file`, and the value's length in bytes.

    Sets `tags.pixel_vr`, and the transfer syntax if the file has no File Meta Information.
    """
    from pydicom import dcmread, uid

    is_little_endian = tags.original_encoding[1]
    if not tags.file_meta.get("TransferSyntaxUID"):
        tags.file_meta.TransferSyntaxUID = (
            uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        )
    if not isinstance(tags.file_meta.TransferSyntaxUID, uid.UID):
        raise ValueError("The Transfer Syntax UID is not a single UID.")
    if tags.file_meta.TransferSyntaxUID.is_deflated:  # Only a whole data set can be inflated.
        file.seek(0)
        element = dcmread(file, force=True)["PixelData"]
        tags.pixel_vr = element.VR
        return io.BytesIO(element.value), len(element.value)
    tag, field = file.read(4), file.read(4)
    if tag not in _PIXEL_DATA_TAGS:
        raise EOFError("No Pixel Data element follows the header.")
    # Some writers use implicit VR regardless of the transfer syntax.
    is_explicit = field in (b"OB\0\0", b"OW\0\0", b"UN\0\0")
    tags.pixel_vr = field[:2].decode() if is_explicit else "OW"
    length = file.read(4) if is_explicit else field
    return file, int.from_bytes(length, "little" if is_little_endian else "big")


def _count_frames(file: BinaryIO, tags: Any, byte_count: int) -> int:
    """Return the frame count of `file`, whose Pixel Data value has `byte_count` bytes.

    As in pydicom, this includes frames beyond the Number of Frames in `tags`.
    """
    from pydicom.encaps import parse_basic_offsets

    declared_count = max(int(tags.get("NumberOfFrames") or 1), 1)
    if tags.file_meta.TransferSyntaxUID.is_encapsulated:
        start_offset, offset_count = file.tell(), len(parse_basic_offsets(file))
        file.seek(start_offset)
        return max(declared_count, offset_count)
    if byte_count == _UNDEFINED_LENGTH or tags.PhotometricInterpretation == "YBR_PARTIAL_420":
        raise ValueError("The pixels are compressed, but the transfer syntax is not.")
    bits_per_plane = tags.Rows * tags.Columns * tags.BitsAllocated
    stored_count = 8 * byte_count // (bits_per_plane * tags.SamplesPerPixel)
    if dicom_pixels.is_packed_422(tags):
        if stored_count >= declared_count:
            raise ValueError("The pixels are tagged as 4:2:2, but are not subsampled.")
        return declared_count
    return max(declared_count, stored_count)


def _get_frame_times(tags: Any, frame_count: int) -> tuple[float, ...]:
    """Return frame timestamps in seconds from a valid Frame Time Vector in `tags`, else `()`."""
    has_frame_time = tags.get("FrameIncrementPointer") == _FRAME_TIME_TAG and tags.get("FrameTime")
    if frame_count == 1 or has_frame_time or not tags.get("FrameTimeVector"):
        return ()
    increments = np.array(tags.FrameTimeVector, float, ndmin=1)
    if len(increments) >= frame_count:  # The first frame's 0 is sometimes omitted.
        increments = increments[1:frame_count]
    if len(increments) != frame_count - 1 or not (np.isfinite(increments) & (increments > 0)).all():
        return ()
    return tuple(total / 1000 for total in accumulate(increments.tolist(), initial=0))


def _is_bit_depth_undeclared(tags: Any) -> bool:
    """Return whether `tags` declare unsigned, non-palette samples of the full container depth."""
    return (
        dicom_pixels.get_bit_depth(tags) == bit_depth.CONTAINER_BITS
        and not tags.get("PixelRepresentation")
        and tags.PhotometricInterpretation != "PALETTE COLOR"
    )


def _read_16_bit_values(path: Path, index: int = 0) -> np.ndarray | None:
    """Return the stored values of frame `index`, or None if `path` declares its bit depth."""
    with _open_dicom(path) as (tags, file, frame_count):
        if not _is_bit_depth_undeclared(tags):
            return None
        return next(dicom_pixels.iter_stored_frames(file, tags, frame_count, [index]))[0]


@lru_cache(maxsize=4096)
def _infer_file_bit_depth(path: Path, frame_count: int, modified_ns: int) -> int:
    """Return the maximum bit depth of sampled frames of `path`. `modified_ns` is a cache key."""
    depths = [8]
    for index in bit_depth.sample_items_evenly(range(frame_count)):
        with suppress(UserError):  # A damaged frame is reported when it is read as an input.
            if (values := _read_16_bit_values(path, index)) is not None:
                depths.append(bit_depth.count_used_bits(values))
    return max(depths)


def _decode_video_frame(path: Path, index: int) -> np.ndarray:
    """Return frame `index` of the video stream in the DICOM file at `path` as an RGB array."""
    from enformer_mm.files.video.containers import decode_frame

    with _wrap_dicom_errors(path), open_video_stream(path) as file:
        return decode_frame(file, index)
