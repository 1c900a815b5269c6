"""Optical flow between two frames, and appearance similarity between two patches."""

from functools import lru_cache

import cv2
import numpy as np

_LONG_SIDE_PIXELS = 160
_DARK_LEVEL = 16
_PATCH_SIZE, _PATCH_SHIFT = 20, 3
_MIN_TEXTURE_STD = 0.3
"""The standard deviation in grey levels below which an image has no texture to compare."""


class DownsampledFrame:
    """A small greyscale copy of a frame. Its boxes are (left, top, right, bottom) arrays."""

    def __init__(self, image: np.ndarray) -> None:
        height, width = image.shape[:2]
        size = np.maximum(
            np.array([width, height]) * _LONG_SIDE_PIXELS // max(height, width),
            _LONG_SIDE_PIXELS // 4,
        )
        self.scale = np.tile(size / (width, height), 2)
        """The factors from a box in frame pixels to one in downsampled pixels."""
        # Averaging all the pixels of a large frame would cost more than the rest of tracking.
        sampled = cv2.cvtColor(cv2.resize(image, (3 * size).tolist()), cv2.COLOR_RGB2GRAY)
        self.grey = cv2.resize(sampled, size.tolist(), interpolation=cv2.INTER_AREA)
        self.filtered = _apply_band_pass_filter(self.grey)
        self.illuminated_mask = (
            cv2.erode((self.grey > _DARK_LEVEL).view(np.uint8), np.ones((7, 7), np.uint8)) > 0
        )

    def extract_patch(self, box: np.ndarray, margin: int = 0) -> np.ndarray:
        """Return a band-pass filtered patch around `box`, of side `_PATCH_SIZE + 2 * margin`."""
        side = _PATCH_SIZE + 2 * margin
        step = max(1.5 * np.sqrt(np.prod(box[2:] - box[:2])) / _PATCH_SIZE, 1)
        left, top = (box[:2] + box[2:]) / 2 - step * side / 2
        inverse_matrix = np.array([[step / 2, 0, left], [0, step / 2, top]])
        flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
        oversampled = cv2.warpAffine(
            self.grey, inverse_matrix, (2 * side,) * 2, None, flags, cv2.BORDER_REFLECT
        )
        return _apply_band_pass_filter(
            cv2.resize(oversampled, (side, side), interpolation=cv2.INTER_AREA)
        )

    def compute_similarity(self, box: np.ndarray, patch: np.ndarray) -> float:
        """Return the maximum normalized cross-correlation of `patch` with the area of `box`."""
        search_patch = self.extract_patch(box, _PATCH_SHIFT)
        return float(
            cv2.matchTemplate(
                search_patch, np.asarray(patch, np.float32), cv2.TM_CCOEFF_NORMED
            ).max()
        )


class OpticalFlow:
    """Dense optical flow between two frames, since the colon wall is neither planar nor rigid."""

    def __init__(self, previous_frame: DownsampledFrame, next_frame: DownsampledFrame) -> None:
        solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        solver.setFinestScale(1)
        previous_filtered, next_filtered = previous_frame.filtered, next_frame.filtered
        self._flow = solver.calc(previous_frame.grey, next_frame.grey, None)
        targets = self._flow + _get_pixel_grid(previous_frame.grey.shape)
        warped = cv2.remap(next_filtered, targets, None, cv2.INTER_LINEAR)
        # Borders, panels and text are static, and would correlate between any two frames.
        self._is_valid = previous_frame.illuminated_mask & (
            cv2.remap(next_frame.illuminated_mask.view(np.uint8), targets, None, 0) > 0
        )
        self.correlation = _compute_correlation(
            previous_filtered[self._is_valid], warped[self._is_valid]
        )
        """The correlation of the earlier frame with the later one, warped by the flow."""
        self.has_lost_texture = bool(
            next_frame.illuminated_mask.mean() * next_filtered.std()
            < previous_frame.illuminated_mask.mean() * previous_filtered.std() / 2
        )
        """Whether blur, darkness or the wall against the lens has removed most texture."""

    def estimate_shift(self, box: np.ndarray) -> np.ndarray:
        """Return the median (x, y) flow in and around `box`.

        If too few of those pixels are valid, all tissue in the frame is used.
        """
        margin = np.maximum((box[2:] - box[:2]) / 4, 4)
        left, top, right, bottom = np.maximum([*box[:2] - margin, *box[2:] + margin], 0).astype(int)
        window = np.s_[top:bottom, left:right]
        vectors = self._flow[window][self._is_valid[window]]
        if len(vectors) < 32:
            vectors = self._flow[::4, ::4][self._is_valid[::4, ::4]]
        return np.median(vectors, axis=0) if len(vectors) else np.zeros(2)


@lru_cache(maxsize=4)
def _get_pixel_grid(shape: tuple[int, ...]) -> np.ndarray:
    return np.dstack([*np.indices(shape, np.float32)[::-1]])


def _apply_band_pass_filter(grey: np.ndarray) -> np.ndarray:
    """Return `grey` band-pass filtered against uneven illumination, with highlights clipped."""
    values = grey.astype(np.float32)
    band = cv2.GaussianBlur(values, (0, 0), 0.8) - cv2.GaussianBlur(values, (0, 0), 3)
    return np.clip(band, -8, 8)


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    if len(first) < 32 or min(first.std(), second.std()) < _MIN_TEXTURE_STD:
        return 0.0
    return float(np.corrcoef(first, second)[0, 1])
