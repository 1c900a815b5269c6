"""Reading single-frame DICOM files, multi-frame files and encapsulated videos."""

import io

import av
import cv2
import numpy as np
import pytest
from helpers import make_noise_image
from PIL import Image
from pydicom import Dataset, FileMetaDataset, encaps, uid

from enformer_mm.data.synthetic import generate_frame
from enformer_mm.errors import UserError
from enformer_mm.files.dicom import is_dicom, read_frames, read_header
from enformer_mm.files.images import read_image, read_image_size
from enformer_mm.jobs.check import check

FRAMES = np.stack(
    [cv2.resize(generate_frame(np.random.default_rng(n))[0], (64, 48)) for n in range(12)]
)
PATIENT_NAME = "Doe^Jane"


def write_dicom(path, pixels, colour_space="RGB", bits=8, syntax=None, encoded=None):
    tags = Dataset()
    tags.file_meta = FileMetaDataset()
    tags.SOPClassUID, tags.PatientName = uid.VLEndoscopicImageStorage, PATIENT_NAME
    tags.set_pixel_data(pixels, colour_space, bits)
    tags.FrameTime = 40
    if syntax:
        tags.file_meta.TransferSyntaxUID = syntax
    if encoded:
        tags.PixelData = encaps.encapsulate(encoded, has_bot=False)
    tags.save_as(path, enforce_file_format=True)
    return path


def compute_mean_error(first, second):
    return np.abs(first.astype(int) - second).mean()


def convert_to_ybr(frame):
    return np.asarray(Image.fromarray(frame).convert("YCbCr"))


@pytest.mark.parametrize("name", ["a.dcm", "IM000001", "1.2.840.113619.2.55"])
def test_read_image_decodes_dicom_with_any_name(tmp_path, name):
    path = write_dicom(tmp_path / name, FRAMES[0])
    assert is_dicom(path)
    assert np.array_equal(read_image(path), FRAMES[0])
    assert read_image_size(path) == (48, 64)


def test_read_image_converts_dicom_colour_spaces_and_depths(tmp_path):
    path, grey = tmp_path / "a.dcm", make_noise_image(0)[..., 0]
    assert (
        compute_mean_error(
            read_image(write_dicom(path, convert_to_ybr(FRAMES[0]), "YBR_FULL")), FRAMES[0]
        )
        < 1.5
    )
    pixels_12_bit = np.rint(grey * (4095 / 255)).astype(np.uint16)
    assert np.array_equal(
        read_image(write_dicom(path, pixels_12_bit, "MONOCHROME2", 12))[..., 1], grey
    )
    assert np.array_equal(read_image(write_dicom(path, grey, "MONOCHROME1"))[..., 1], 255 - grey)
    deflated = write_dicom(path, FRAMES[0], syntax=uid.DeflatedExplicitVRLittleEndian)
    assert np.array_equal(read_image(deflated), FRAMES[0])


def test_dicom_reader_decodes_jpeg_frames_by_index(tmp_path):
    encoded = []
    for frame in FRAMES:
        Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=1)
        encoded.append(file.getvalue())
    path = write_dicom(tmp_path / "a.dcm", FRAMES, "YBR_FULL_422", 8, uid.JPEGBaseline8Bit, encoded)
    assert (read_header(path).frame_count, read_header(path).fps) == (12, 25)
    assert compute_mean_error(np.stack(list(read_frames(path))), FRAMES) < 3
    assert compute_mean_error(read_image(tmp_path / "a.dcm#7"), FRAMES[7]) < 3
    with pytest.raises(UserError, match="several frames"):
        read_image(path)
    with pytest.raises(UserError, match="no frame 12"):
        read_image(tmp_path / "a.dcm#12")


@pytest.mark.parametrize("container_format", ["mp4", "mpegts", "h264"])
def test_read_image_decodes_encapsulated_video_frames(tmp_path, container_format):
    with av.open(file := io.BytesIO(), "w", container_format) as container:
        stream = container.add_stream("libx264", 25, {"crf": "8", "g": "5"}, width=64, height=48)
        for frame in [*(av.VideoFrame.from_ndarray(f, "rgb24") for f in FRAMES), None]:
            container.mux(stream.encode(frame))
    path = write_dicom(tmp_path / "a.dcm", FRAMES, "RGB", 8, uid.MPEG4HP41, [file.getvalue()])
    assert read_header(path).is_video
    for index in (0, 4, 5, 11):
        assert compute_mean_error(read_image(tmp_path / f"a.dcm#{index}"), FRAMES[index]) < 6


@pytest.mark.parametrize("byte_count", [100, 420, 2000])
def test_read_image_rejects_truncated_dicom_without_patient_name(tmp_path, byte_count):
    path = write_dicom(tmp_path / "a.dcm", FRAMES[0])
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(UserError, match=r"a\.dcm: .*DICOM") as raised:
        read_image(path)
    assert "Doe" not in str(raised.value)
    assert raised.value.__cause__ is None


def test_check_omits_patient_name_for_dicom_frames(tmp_path):
    write_dicom(tmp_path / "scan.dcm", FRAMES)
    write_dicom(tmp_path / "IM1", FRAMES[5] // 2)
    (tmp_path / "m.csv").write_text("image,label\nscan.dcm#0,a\nscan.dcm#3,b\nIM1,a\n")
    report = check(tmp_path / "m.csv", out=tmp_path / "out")
    rows = [(sample.name, sample.group) for sample in report.table.samples]
    assert rows == [("scan-0", "scan"), ("scan-3", "scan"), ("IM1", None)]
    assert not any(b"Doe" in path.read_bytes() for path in (tmp_path / "out").glob("*.csv"))
    assert "Doe" not in str(report)


def test_check_groups_dicom_clips_by_patient_directory(tmp_path):
    clips = ["patient1/a.dcm", "patient1/b.dcm", "patient2/a.dcm"]
    for clip in clips:
        (tmp_path / clip).parent.mkdir(exist_ok=True)
        write_dicom(tmp_path / clip, FRAMES)
    rows = [f"{clip}#{index},{'xy'[index % 2]}" for index, clip in enumerate(clips)]
    (tmp_path / "m.csv").write_text("\n".join(["image,label", *rows]))
    groups = [sample.group for sample in check(tmp_path / "m.csv").table.samples]
    assert groups == ["patient1", "patient1", "patient2"]
