"""Redaction of everything outside the field of view, and cropping to it."""

import cv2
import numpy as np
import pytest
from recordings import make_tissue_image

from enformer_mm.postprocessing import redaction
from enformer_mm.postprocessing.field_of_view import find_field_of_view
from enformer_mm.postprocessing.redaction import VideoRedactor, redact_frame

HEIGHT, WIDTH = 360, 640
Y, X = np.mgrid[:HEIGHT, :WIDTH]
TISSUE = make_tissue_image(0, HEIGHT, WIDTH)
U, V = abs(X - 320) / 320, abs(Y - 180) / 180
INSET = (X >= 20) & (Y >= 240) & (Y < 340)
LAYOUTS = {
    "side_panel": X >= 200,
    "bars": (Y >= 32) & (Y < 328),
    "octagon": U + V < 1.45,
    "circle": np.hypot(X - 400, Y - 180) < 190,
    "side_by_side": (Y >= 60) & (abs(X - 340) > 14),
    "separate_inset": (X >= 200) | INSET & (X < 150),
    "touching_inset": (X >= 200) | INSET,
}
BACKGROUNDS = {
    "black": (0, 0, 0),
    "navy": (10, 20, 70),
    "grey": (45, 45, 45),
    "white": (255, 255, 255),
    "red": (200, 20, 20),
    "vertical_gradient": (Y / HEIGHT)[..., None] * (40, 90, 220),
    "diagonal_gradient": ((X + Y) / (WIDTH + HEIGHT))[..., None] * (-60, 90, 150) + (70, 20, 90),
}


def compose_frame(view, background, text_colour=(255, 255, 0), scale=0.7, content=TISSUE):
    """Return a frame with `content` inside the mask `view`, and text on `background` outside it."""
    frame = np.broadcast_to(background, TISSUE.shape).astype(np.uint8, order="C")
    for row in range(1, 5):
        origin = 4, round(36 * scale * row)
        cv2.putText(frame, "ROE, RICHARD 1950-04-05", origin, 0, scale, text_colour, 2)
    frame[view] = content[view]
    return frame


def assert_redacted(redacted, frame, view, margin=5):
    """Assert that `redacted` equals `frame` inside the mask `view` and is black outside it.

    Ignore pixels within `margin` pixels of the mask's boundary.
    """
    kernel = np.ones((2 * margin + 1,) * 2, np.uint8)
    inside = cv2.erode(view.view(np.uint8), kernel) > 0
    outside = cv2.dilate(view.view(np.uint8), kernel) == 0
    assert not redacted[outside].any()
    assert np.array_equal(redacted[inside], frame[inside])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("background", BACKGROUNDS)
def test_redact_frame_retains_only_views_after_jpeg_compression(layout, background):
    frame = compose_frame(LAYOUTS[layout], BACKGROUNDS[background])
    frame = cv2.imdecode(cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 85])[1], 1)
    assert_redacted(redact_frame(frame), frame, LAYOUTS[layout], margin=8)


@pytest.mark.parametrize("scale", [0.35, 2])
@pytest.mark.parametrize("text_colour", [(255, 255, 255), (170, 100, 80), (60, 60, 60), (0, 0, 0)])
def test_redact_frame_blanks_text_of_any_colour_and_size(text_colour, scale):
    frame = compose_frame(LAYOUTS["side_panel"], BACKGROUNDS["grey"], text_colour, scale)
    assert_redacted(redact_frame(frame), frame, LAYOUTS["side_panel"], margin=2)


@pytest.mark.parametrize(
    "content",
    [
        TISSUE,
        TISSUE[..., ::-1],
        TISSUE[..., [1, 0, 2]],
        TISSUE // 4,
        TISSUE * (np.hypot(X - 420, Y - 40) / 90 - 0.7).clip(0, 1)[..., None],
        TISSUE + (500 - 2.5 * np.hypot(X - 640, Y - 360)).clip(0)[..., None],
        np.full_like(TISSUE, (190, 70, 60)),
    ],
    ids=["unmodified", "dyed", "narrow_band", "dim", "dark_lumen", "overexposed", "red_out"],
)
def test_redact_frame_retains_tissue_with_and_without_panel(content):
    content = content.clip(0, 255).astype(np.uint8, order="C")
    assert np.array_equal(redact_frame(content), content)
    frame = compose_frame(LAYOUTS["side_panel"], BACKGROUNDS["black"], content=content)
    assert_redacted(redact_frame(frame), frame, LAYOUTS["side_panel"])


@pytest.mark.parametrize("brightness", [0.45, 0.48, 0.5, 0.55])
def test_redact_frame_retains_smooth_mucosa_after_jpeg_compression(brightness):
    shading = brightness + 0.45 * (X + Y) / (WIDTH + HEIGHT)
    frame = np.uint8(shading[..., None] * (235, 125, 105))
    encoded = cv2.imencode(".jpg", frame[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 95])[1]
    frame = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)
    assert np.array_equal(redact_frame(frame), frame)


@pytest.mark.parametrize("background", BACKGROUNDS)
def test_redact_frame_blanks_frame_without_view(background):
    assert not redact_frame(compose_frame(X < 0, BACKGROUNDS[background])).any()


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (1, 900), (900, 2), (9, 9)])
def test_redact_frame_preserves_shape_of_tiny_frames(shape):
    frame = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    assert redact_frame(frame).shape == frame.shape


@pytest.mark.parametrize("background", ["black", "white", "diagonal_gradient"])
def test_video_redactor_updates_mask_on_layout_change(background):
    redactor = VideoRedactor()
    for view in (X < 0, X >= 200, X >= 0, X >= 200, X >= 320, LAYOUTS["bars"]):
        frame = compose_frame(view, BACKGROUNDS[background])
        assert_redacted(redactor.redact_frame(frame), frame, view)


def test_video_redactor_reuses_mask_while_only_tissue_moves(monkeypatch):
    calls, compute_view_mask = [], redaction.compute_view_mask
    monkeypatch.setattr(
        redaction, "compute_view_mask", lambda x: calls.append(1) or compute_view_mask(x)
    )
    redactor, view = VideoRedactor(), LAYOUTS["side_panel"]
    for index in range(10):
        frame = compose_frame(view, BACKGROUNDS["navy"], content=np.roll(TISSUE, 3 * index, 1))
        assert_redacted(redactor.redact_frame(frame), frame, view)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (X >= 200, (200, 0, 640, 360)),
        (LAYOUTS["side_by_side"], (0, 60, 640, 360)),
        (LAYOUTS["separate_inset"], (20, 0, 640, 360)),
        ((X >= 120) & (Y < 220) | (abs(X - 400) < 50) & (Y >= 280), (120, 0, 640, 360)),
    ],
)
def test_crop_covers_every_view(view, expected):
    assert find_field_of_view(compose_frame(view, (0, 0, 0))) == pytest.approx(expected, abs=6)


@pytest.mark.parametrize("content", [TISSUE * 0 + np.uint8(120), TISSUE[..., [2, 0, 0]]])
def test_crop_excludes_graphics_beside_the_view(content):
    frame = compose_frame(X >= 200, (0, 0, 0))
    frame[240:, :150] = content[240:, :150]
    assert find_field_of_view(frame) == pytest.approx((200, 0, 640, 360), abs=6)
