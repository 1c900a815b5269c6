"""DICOM colour spaces, sample order, headers and timing."""

import io

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, FileMetaDataset, dcmread, encaps, uid
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.pixels import convert_color_space

from enformer_mm.errors import UserError
from enformer_mm.files.dicom import read_frames, read_header
from enformer_mm.files.images import read_image
from enformer_mm.files.inputs import open_video

GRADIENT = np.linspace(0.4, 1, 48)[None, :, None] * np.ones((32, 1, 1)) * (240, 120, 90)
FRAMES = np.stack([(GRADIENT * gain).astype(np.uint8) for gain in (1, 0.8, 0.6, 0.2)])
YBR = convert_color_space(FRAMES, "RGB", "YBR_FULL")


def write_dicom(path, pixel_data, colour_space, syntax=uid.ExplicitVRLittleEndian, **overrides):
    tags = Dataset()
    tags.file_meta = FileMetaDataset()
    tags.SOPClassUID = uid.VLEndoscopicImageStorage
    tags.set_pixel_data(FRAMES, "RGB", 8)
    tags.file_meta.TransferSyntaxUID, tags.PhotometricInterpretation = syntax, colour_space
    tags.PixelData = encaps.encapsulate(pixel_data) if syntax.is_encapsulated else pixel_data
    for keyword, value in overrides.items():
        if value is None:
            delattr(tags, keyword)
        else:
            setattr(tags, keyword, value)
    tags.save_as(path, enforce_file_format=True)
    return path


def pack_422(ybr):
    samples = ybr[..., ::2, 0], ybr[..., 1::2, 0], ybr[..., ::2, 1], ybr[..., ::2, 2]
    return np.stack(samples, -1).tobytes()


def encode_jpeg(frame, marker="jfif", **options):
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=98, **options)
    encoded = file.getvalue()
    adobe_ycbcr = b"\xff\xee\x00\x0eAdobe\x00\x64\0\0\0\0\x01"
    segment = {"jfif": encoded[2:20], "adobe": adobe_ycbcr, "none": b""}[marker]
    return encoded[:2] + segment + encoded[20:]


def compute_mean_error(path):
    return np.abs(np.stack(list(read_frames(path))).astype(int) - FRAMES).mean()


@pytest.mark.parametrize(
    ("pixel_data", "colour_space", "overrides"),
    [
        (pack_422(YBR), "YBR_FULL_422", {}),
        (YBR.tobytes(), "YBR_FULL", {}),
        (YBR.transpose(0, 3, 1, 2).tobytes(), "YBR_FULL", {"PlanarConfiguration": 1}),
        (FRAMES.transpose(0, 3, 1, 2).tobytes(), "RGB", {"PlanarConfiguration": 1}),
        (FRAMES.tobytes(), "RGB", {"NumberOfFrames": 2}),
    ],
    ids=["422", "ybr", "planar ybr", "planar rgb", "excess frames"],
)
@pytest.mark.filterwarnings("ignore:The number of bytes")
def test_uncompressed_frames_match_pydicom(tmp_path, pixel_data, colour_space, overrides):
    path = write_dicom(tmp_path / "a.dcm", pixel_data, colour_space, **overrides)
    expected = dcmread(path).pixel_array
    assert np.array_equal([frame.image for frame in open_video(path).read_frames()], expected)
    assert np.array_equal(read_image(tmp_path / "a.dcm#2"), expected[2])
    assert compute_mean_error(path) < 1.5


def test_read_frames_expands_limited_range_ybr(tmp_path):
    matrix = [[0.2568, 0.5041, 0.0979], [-0.1482, -0.291, 0.4392], [0.4392, -0.3678, -0.0714]]
    limited_range_ybr = np.rint(FRAMES @ np.transpose(matrix) + (16, 128, 128)).astype(np.uint8)
    assert (
        compute_mean_error(
            write_dicom(tmp_path / "a.dcm", pack_422(limited_range_ybr), "YBR_PARTIAL_422")
        )
        < 2
    )


@pytest.mark.parametrize("colour_space", ["YBR_FULL_422", "YBR_PARTIAL_420", "HSV"])
def test_read_header_rejects_uninterpretable_colour_space(tmp_path, colour_space):
    with pytest.raises(UserError, match="Export it"):
        read_header(write_dicom(tmp_path / "a.dcm", YBR.tobytes(), colour_space))


@pytest.mark.parametrize("planar", [0, 1, None])
@pytest.mark.parametrize("marker", ["jfif", "adobe", "none"])
@pytest.mark.parametrize("colour_space", ["RGB", "YBR_FULL_422", "YBR_PARTIAL_420"])
def test_read_frames_decodes_ycbcr_jpeg_with_any_tags(tmp_path, colour_space, marker, planar):
    encoded = [encode_jpeg(frame, marker, subsampling=1) for frame in FRAMES]
    path = write_dicom(
        tmp_path / "a.dcm", encoded, colour_space, uid.JPEGBaseline8Bit, PlanarConfiguration=planar
    )
    assert compute_mean_error(path) < 2


@pytest.mark.parametrize("has_preamble", [False, True])
@pytest.mark.filterwarnings("ignore:Expected explicit VR")
def test_read_image_decodes_implicit_vr_without_matching_header(tmp_path, has_preamble):
    path, body = tmp_path / "IM0001", DicomBytesIO()
    if has_preamble:
        write_dicom(path, list(map(encode_jpeg, FRAMES)), "YBR_FULL_422", uid.JPEGBaseline8Bit)
    else:
        write_dicom(path, FRAMES.tobytes(), "RGB")
    body.is_little_endian = body.is_implicit_VR = True
    write_dataset(body, tags := dcmread(path))
    header = path.read_bytes()[: 144 + tags.file_meta.FileMetaInformationGroupLength]
    path.write_bytes((header if has_preamble else b"") + body.getvalue())
    assert np.abs(read_image(tmp_path / "IM0001#1").astype(int) - FRAMES[1]).mean() < 2


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"FrameTimeVector": [0, 100, 40, 360]}, [0, 0.1, 0.14, 0.5]),
        ({"FrameTimeVector": [100, 40, 360], "CineRate": 30}, [0, 0.1, 0.14, 0.5]),
        ({"FrameTimeVector": [0, 0, 0, 0], "CineRate": 10}, [0, 0.1, 0.2, 0.3]),
        (
            {"FrameTimeVector": [0, 1, 1, 1], "FrameTime": 50, "FrameIncrementPointer": 0x181063},
            [0, 0.05, 0.1, 0.15],
        ),
    ],
)
def test_open_video_applies_dicom_frame_times(tmp_path, overrides, expected):
    path = write_dicom(tmp_path / "a.dcm", FRAMES.tobytes(), "RGB", **overrides)
    assert [frame.seconds for frame in open_video(path).read_frames()] == pytest.approx(expected)


@pytest.mark.parametrize(("container", "interval"), [("mjpeg", 0.1), ("mp4", 0.04)])
def test_frame_time_applies_only_to_stream_without_timestamps(tmp_path, container, interval):
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream("mjpeg", 25, width=48, height=32, pix_fmt="yuvj420p")
        for frame in [*map(av.VideoFrame.from_ndarray, FRAMES), None]:
            output.mux(stream.encode(frame))
    path = write_dicom(tmp_path / "a.dcm", [file.getvalue()], "RGB", uid.MPEG4HP41, FrameTime=100)
    seconds = [frame.seconds for frame in open_video(path).read_frames()]
    assert seconds == pytest.approx(np.arange(4) * interval)


@pytest.mark.parametrize(("used_bits", "declared_bits"), [(10, 16), (12, 16), (16, 16), (12, 12)])
def test_16_bit_frames_share_one_scale(tmp_path, used_bits, declared_bits):
    pixels_16_bit = FRAMES.astype(np.uint16) << (used_bits - 8)
    bit_depth_tags = {
        "BitsAllocated": 16,
        "BitsStored": declared_bits,
        "HighBit": declared_bits - 1,
    }
    assert (
        compute_mean_error(
            write_dicom(tmp_path / "a.dcm", pixels_16_bit.tobytes(), "RGB", **bit_depth_tags)
        )
        < 1
    )
    (tmp_path / "stills").mkdir()
    paths = [
        write_dicom(
            tmp_path / f"stills/{n}.dcm", frame.tobytes(), "RGB", NumberOfFrames=1, **bit_depth_tags
        )
        for n, frame in enumerate(pixels_16_bit)
    ]
    assert np.abs(np.stack(list(map(read_image, paths))).astype(int) - FRAMES).max() <= 1


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("channels", [slice(None), 0], ids=["colour", "grey"])
def test_read_image_preserves_dark_frame_in_16_bit_series(tmp_path, suffix, bits, channels):
    for index, frame in enumerate(FRAMES):
        pixels_16_bit = frame[..., channels].astype(np.uint16) << (bits - 8) | 1
        cv2.imwrite(str(tmp_path / f"{index}{suffix}"), pixels_16_bit)
    assert [read_image(tmp_path / f"{n}{suffix}").max() for n in range(4)] == [240, 192, 144, 48]


def test_bit_depth_inference_ignores_unrelated_files(tmp_path):
    frame = FRAMES[0].astype(np.uint16)
    cv2.imwrite(str(tmp_path / "a.png"), frame * 4)
    cv2.imwrite(str(tmp_path / "b.png"), frame * 256 + 1)
    cv2.imwrite(str(tmp_path / "c.png"), frame[:16] * 16)
    (tmp_path / "d.png").write_text("damaged")
    assert np.array_equal(read_image(tmp_path / "a.png")[..., ::-1], FRAMES[0])
