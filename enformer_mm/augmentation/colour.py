"""Photometric augmentations of uint8 RGB frames."""

import cv2
import numpy as np

_LUMA = np.array([0.299, 0.587, 0.114])


def adjust_colour(
    image: np.ndarray,
    *,
    brightness: float | np.ndarray = 1,
    contrast: float = 1,
    saturation: float = 1,
    hue: float = 0,
) -> np.ndarray:
    """Return `image` with brightness, contrast, saturation and hue adjusted in one transform.

    `brightness` is a factor, or one factor per channel. `hue` is a rotation about the grey axis, as
    a fraction of 360°.
    """
    gains = np.diag(np.broadcast_to(brightness, 3))
    hue_rotation = cv2.Rodrigues(np.full(3, 2 * np.pi * hue / np.sqrt(3)))[0]
    saturation_matrix = saturation * np.eye(3) + (1 - saturation) * _LUMA
    mean_grey = _LUMA @ gains @ cv2.mean(image)[:3]
    offset = np.full(3, (1 - contrast) * mean_grey)
    return cv2.transform(
        image, np.column_stack([contrast * hue_rotation @ saturation_matrix @ gains, offset])
    )


def adjust_gamma(image: np.ndarray, gamma: float) -> np.ndarray:
    """Return `image` with its intensities, scaled to [0, 1], raised to the power `gamma`."""
    return cv2.LUT(image, (255 * np.linspace(0, 1, 256) ** gamma + 0.5).astype(np.uint8))


def apply_unsharp_mask(image: np.ndarray, sigma: float, amount: float) -> np.ndarray:
    """Return `image` plus `amount` times its high-pass residual. A negative `amount` blurs."""
    blurred = cv2.GaussianBlur(image, (0, 0), sigma)
    return cv2.addWeighted(image, 1 + amount, blurred, -amount, 0)


def apply_motion_blur(image: np.ndarray, length: float, degrees: float) -> np.ndarray:
    """Return `image` blurred by a line kernel of about `length` pixels at an angle of `degrees`."""
    radius, angle = max(round(length / 2), 1), np.radians(degrees)
    x, y = round(radius * np.cos(angle)), round(radius * np.sin(angle))
    kernel = np.zeros((2 * radius + 1,) * 2, np.float32)
    cv2.line(kernel, (radius - x, radius - y), (radius + x, radius + y), (1,))
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def apply_shading(image: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return `image` multiplied by the (h, w, 3) grid `gains`, interpolated to the image size."""
    gain_map = cv2.resize(gains.astype(np.float32), image.shape[1::-1])
    return cv2.multiply(image, gain_map, dtype=cv2.CV_8U)


def reduce_polyp_contrast(image: np.ndarray, mask: np.ndarray, amount: float) -> np.ndarray:
    """Return `image` with the mean colour in `mask` shifted towards the surrounding colour.

    `amount` is the strength, from 0 (unchanged) to 1: the exponent of the per-channel gain, which
    is clipped to [0.7, 1.4].
    """
    foreground, kernel_size = (mask > 0).view(np.uint8), len(mask) // 12 | 1
    surrounding_mask = (
        cv2.dilate(foreground, np.ones((kernel_size, kernel_size), np.uint8)) - foreground
    )
    surrounding_mask[image[..., 0] < 48] = 0  # Exclude dark borders and the lumen.
    if not surrounding_mask.any():
        return image
    surrounding_colour, polyp_colour = (
        np.add(cv2.mean(image, region)[:3], 8) for region in (surrounding_mask, foreground)
    )
    gain = np.clip(surrounding_colour / polyp_colour, 0.7, 1.4) ** amount
    alpha = cv2.blur(foreground.astype(np.float32), (kernel_size // 3 | 1,) * 2)
    return apply_shading(image, 1 + alpha[..., None] * (gain - 1).astype(np.float32))


def add_noise(image: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """Return `image` plus grey Gaussian sensor noise with standard deviation `sigma`."""
    noise = sigma * rng.standard_normal(image.shape[:2], np.float32)
    return cv2.add(image, cv2.merge([noise] * 3), dtype=cv2.CV_8U)


def apply_jpeg_compression(image: np.ndarray, quality: int) -> np.ndarray:
    """Return `image` after JPEG encoding at `quality` and decoding."""
    encoder_options = [cv2.IMWRITE_JPEG_QUALITY, quality]
    _, encoded = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), encoder_options)
    return np.ascontiguousarray(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))[..., ::-1])
