"""Decoding the Pixel Data element of a DICOM file to 8-bit RGB, one frame at a time."""

import io
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

SUPPORTED_COLOUR_SPACES = frozenset(
    {"MONOCHROME1", "MONOCHROME2", "PALETTE COLOR", "RGB", "YBR_FULL", "YBR_FULL_422"}
    | {"YBR_PARTIAL_420", "YBR_PARTIAL_422", "YBR_ICT", "YBR_RCT"}
)
_LOSSY_JPEG_SYNTAXES = frozenset({"1.2.840.10008.1.2.4.50", "1.2.840.10008.1.2.4.51"})
_RGB_COMPONENT_IDS = (b"RGB", b"rgb")


def get_bit_depth(tags: Any) -> int:
    """Return the bit depth declared in `tags`, including any unused low-order bits."""
    bits = int(tags.get("BitsStored") or tags.BitsAllocated)
    if tags.file_meta.TransferSyntaxUID.is_encapsulated:
        return bits
    return max(bits, min(int(tags.get("HighBit") or 0) + 1, int(tags.BitsAllocated)))


def is_packed_422(tags: Any) -> bool:
    """Return whether `tags` declare uncompressed 4:2:2 data: Y, Y, Cb, Cr per pixel pair."""
    is_native = not tags.file_meta.TransferSyntaxUID.is_encapsulated
    return is_native and tags.PhotometricInterpretation.endswith("_422")


def iter_stored_frames(
    file: BinaryIO, tags: Any, frame_count: int, indices: Sequence[int] | None
) -> Iterator[tuple[np.ndarray, str]]:
    """Yield each frame's stored values and their colour space.

    Each frame is decoded by a separate call, since pydicom's iterator applies decoder options
    modified for one frame to subsequent frames.

    Args:
        file: A binary stream positioned at the value of the Pixel Data element.
        tags: The DICOM data set, with the elements that precede Pixel Data.
        frame_count: The number of frames in the Pixel Data element.
        indices: The zero-based indices of the frames to decode, or None for all frames.
    """
    from pydicom.encaps import encapsulate, generate_frames, get_frame
    from pydicom.pixels import as_pixel_options, get_decoder

    syntax, colour_space = tags.file_meta.TransferSyntaxUID, tags.PhotometricInterpretation
    decoder = get_decoder(syntax)
    options = as_pixel_options(
        tags,
        number_of_frames=frame_count,
        bits_stored=get_bit_depth(tags),
        pixel_representation=tags.get("PixelRepresentation") or 0,
        pixel_keyword="PixelData",
        pixel_vr=tags.pixel_vr,
        planar_configuration=0,  # A codec, or 4:2:2 packing, defines the sample order.
        raw=True,
    )
    if not syntax.is_encapsulated:
        if is_packed_422(tags):
            options["photometric_interpretation"] = "YBR_FULL_422"
        else:
            options["planar_configuration"] = tags.get("PlanarConfiguration") or 0
        for index in range(frame_count) if indices is None else indices:
            yield decoder.as_array(file, index=index, **options)[0], colour_space
        return
    layout = {
        "number_of_frames": frame_count,
        "extended_offsets": options.pop("extended_offsets", None),
    }
    options["number_of_frames"] = 1
    for encoded in (
        generate_frames(file, **layout)
        if indices is None
        else (get_frame(file, index, **layout) for index in indices)
    ):
        if syntax in _LOSSY_JPEG_SYNTAXES and tags.SamplesPerPixel == 3:
            yield _decode_colour_jpeg(encoded, tags)
        else:
            values, properties = decoder.as_array(encapsulate([encoded]), index=0, **options)
            yield values, str(properties["photometric_interpretation"])


def convert_to_rgb(values: np.ndarray, colour_space: str, bits: int, tags: Any) -> np.ndarray:
    """Convert `values` with bit depth `bits` from `colour_space` to (H, W, 3) uint8 RGB."""
    from pydicom.pixels import apply_color_lut, convert_color_space

    if colour_space == "PALETTE COLOR":
        palette = apply_color_lut(np.arange(2**bits).astype(values.dtype), tags)[..., :3]
        values, bits = apply_color_lut(values, tags)[..., :3], 16 if palette.max() > 255 else 8
    if values.dtype != np.uint8 or bits != 8:
        min_value = -(2 ** (bits - 1)) if values.dtype.kind == "i" else 0
        values = _round_to_uint8((values.astype(np.float32) - min_value) * (255 / (2**bits - 1)))
    if colour_space.startswith("YBR_PARTIAL"):  # Y spans 16 to 235, and Cb and Cr 16 to 240.
        centred = values - np.array([16, 128, 128], np.float32)
        values = _round_to_uint8(centred * (255 / 219, 255 / 224, 255 / 224) + (0, 128, 128))
    if colour_space.startswith(("YBR_FULL", "YBR_PARTIAL")):
        values = convert_color_space(values, "YBR_FULL", "RGB")
    if colour_space == "MONOCHROME1":
        values = 255 - values
    return np.ascontiguousarray(values if values.ndim == 3 else np.dstack([values] * 3))


def _decode_colour_jpeg(encoded: bytes, tags: Any) -> tuple[np.ndarray, str]:
    """Return the pixel array and colour space of `encoded`. JPEG markers override `tags`."""
    image: Any = Image.open(io.BytesIO(encoded), formats=["JPEG"])
    if image.size != (tags.Columns, tags.Rows) or image.mode != "RGB":
        raise ValueError("The JPEG frame does not match Rows, Columns and SamplesPerPixel.")
    is_tagged_ybr = tags.PhotometricInterpretation.startswith("YBR")
    if bytes(component[0] for component in image.layer) in _RGB_COMPONENT_IDS:
        return np.array(image), "RGB"
    if "adobe_transform" in image.info:  # libjpeg converts to RGB unless the transform is 0.
        is_converted = image.info["adobe_transform"] or "jfif" in image.info
        return np.array(image), "YBR_FULL" if is_tagged_ybr and not is_converted else "RGB"
    is_subsampled = len({component[1:3] for component in image.layer}) > 1
    is_ybr = is_tagged_ybr or is_subsampled or "jfif" in image.info
    image.draft("YCbCr", image.size)  # Disables libjpeg's colour conversion.
    return np.array(image), "YBR_FULL" if is_ybr else "RGB"


def _round_to_uint8(values: np.ndarray) -> np.ndarray:
    """Return `values` rounded and clipped to uint8."""
    return np.rint(values).clip(0, 255).astype(np.uint8)
