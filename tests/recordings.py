"""Small videos for tests."""

from fractions import Fraction

import av
import cv2
import numpy as np


def write_video(
    path, images, milliseconds=None, codec="ffv1", container=None, prepare=None, **options
):
    """Encode `images` to `path` at 25 fps with a keyframe interval of 10, and return `path`."""
    milliseconds = milliseconds or range(0, 40 * len(images), 40)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", container, options=options) as file:
        stream = file.add_stream(codec, 25, {"g": "10"})
        encoder = stream.codec_context
        encoder.height, encoder.width = images[0].shape[:2]
        encoder.pix_fmt = {"ffv1": "bgr0", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        encoder.time_base = Fraction(1, 1000 if codec == "ffv1" else 25)
        if prepare:
            prepare(stream)
        for image, pts in zip(images, milliseconds, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image))
            frame.pts, frame.time_base = pts, Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def make_tissue_image(seed, height=96, width=128):
    """Return a red-tinted (`height`, `width`, 3) RGB image of multi-scale noise from `seed`."""
    rng = np.random.default_rng(seed)
    layers = [
        cv2.resize(
            rng.normal(size=(height // cell_size, width // cell_size)),
            (width, height),
            None,
            0,
            0,
            2,
        )
        for cell_size in (32, 12, 4)
    ]
    gain = 1 + 0.15 * layers[0] + 0.1 * layers[1] + 0.04 * layers[2]
    return np.clip(gain[..., None] * (170, 100, 80), 0, 255).astype(np.uint8)


def make_numbered_frames(count):
    """Return `count` frames, each with its index encoded as a compression-resistant bit pattern."""
    frames = [np.roll(make_tissue_image(0), 3 * number, axis=1) for number in range(count)]
    for number, frame in enumerate(frames):
        frame[:16] = np.repeat([255 * (number >> bit & 1) for bit in range(8)], 16)[:, None]
    return frames


def decode_frame_number(image):
    return sum(int(image[8, 8 + 16 * bit, 1] > 127) << bit for bit in range(8))
