"""Reading image files of every format, bit depth and orientation."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from helpers import make_noise_image, save_image
from PIL import Image

from enformer_mm.errors import UserError
from enformer_mm.files.images import hash_pixels, read_image, read_image_size

RGB = make_noise_image(0)
GREY = RGB[..., 0]


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("a.PNG", RGB, RGB),
        ("a.bmp", RGB, RGB),
        ("a.tiff", RGB, RGB),
        ("rgba.png", np.dstack([RGB, np.full_like(GREY, 255)]), RGB),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("grey.png", GREY, np.dstack([GREY] * 3)),
        ("deep.png", GREY.astype(np.uint16) * 257, np.dstack([GREY] * 3)),
        ("deep.tif", GREY.astype(np.uint16) * 257, np.dstack([GREY] * 3)),
    ],
)
def test_read_image_returns_same_pixels_for_every_format(tmp_path, name, stored, expected):
    image = read_image(save_image(tmp_path / name, stored))
    assert np.array_equal(image, expected)
    assert hash_pixels(image) == hash_pixels(expected)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_image_applies_exif_rotation(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(read_image(save_image(tmp_path / name, np.rot90(RGB), exif=exif)), RGB)
    assert read_image_size(tmp_path / name) == RGB.shape[:2]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("pixels", [RGB, GREY])
def test_read_image_infers_used_bits_of_16_bit_file(tmp_path, name, bits, pixels):
    stored = pixels.astype(np.uint16) << (bits - 8)
    cv2.imwrite(str(tmp_path / name), stored[..., ::-1] if pixels is RGB else stored)
    assert np.array_equal(
        read_image(tmp_path / name), RGB if pixels is RGB else np.dstack([GREY] * 3)
    )


def test_read_image_preserves_dark_frame_scaled_to_16_bits(tmp_path):
    path = save_image(tmp_path / "a.png", (GREY // 20).astype(np.uint16) * 257)
    assert np.array_equal(read_image(path)[..., 0], GREY // 20)


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp"])
def test_read_image_rejects_multi_frame_file(tmp_path, name):
    save_image(
        tmp_path / name, RGB, save_all=True, append_images=[Image.fromarray(make_noise_image(1))]
    )
    with pytest.raises(UserError, match=r"several frames \(2\)"):
        read_image(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_read_image_rejects_truncated_file(tmp_path, name):
    path = save_image(tmp_path / name, make_noise_image(0, 200, 200))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=f"{name}: not a readable image"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_001, 50_000])
def test_read_image_rejects_oversized_header(tmp_path, side):
    data = bytearray(save_image(tmp_path / "a.png", GREY).read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(UserError, match="100 megapixels"):
        read_image(tmp_path / "a.png")


def test_read_image_decodes_published_tiffs(real_data_directory):
    for number in (1, 2, 3):
        published_image = read_image(
            real_data_directory / f"as-shipped/clinicdb/Original/{number}.tif"
        )
        with Image.open(real_data_directory / f"polyp/TrainDataset/images/{number}.png") as png:
            assert np.array_equal(published_image, png.convert("RGB"))
    for path in (real_data_directory / "as-shipped/colondb").iterdir():
        assert read_image(path).shape == (500, 574, 3)
