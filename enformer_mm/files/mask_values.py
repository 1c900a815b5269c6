"""The values and colours that label regions in a mask, and their names in `--classes`."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from PIL import ImageColor

type Colour = tuple[int, int, int]
NEARLY_WHITE = 240
VOC_VOID = (224, 224, 192)
_JPEG_TOLERANCE = 24
"""The maximum change that JPEG compression makes to a region's level."""
_HUES = {
    "red": (1, 0, 0),
    "green": (0, 1, 0),
    "blue": (0, 0, 1),
    "yellow": (1, 1, 0),
    "cyan": (0, 1, 1),
    "magenta": (1, 0, 1),
}


@dataclass(frozen=True, order=True)
class MaskValue:
    """The colour and stored value of one label in a mask."""

    colour: Colour
    value: int
    """As stored: a grey level or a palette's index; for RGB, the brightest channel."""
    is_exact: bool = True
    """False if the value is an estimate, because of JPEG compression or soft edges."""

    @classmethod
    def from_grey(cls, level: int, is_exact: bool = True) -> MaskValue:
        """Return the mask value of a grey `level`."""
        return cls((level, level, level), level, is_exact)

    @property
    def is_grey(self) -> bool:
        """Whether all three channels are equal."""
        return min(self.colour) == max(self.colour)

    @property
    def is_white(self) -> bool:
        """Whether every channel is at least `NEARLY_WHITE`."""
        return min(self.colour) >= NEARLY_WHITE

    @property
    def hue(self) -> str | None:
        """The name of the primary or secondary hue, at any brightness, or None."""
        scaled = [channel / (max(self.colour) or 1) for channel in self.colour]
        return next(
            (
                name
                for name, hue_channels in _HUES.items()
                if _compute_chebyshev_distance(scaled, hue_channels) < 0.25
            ),
            None,
        )

    def is_same_label(self, other: MaskValue) -> bool:
        """Return whether this value and `other`, possibly from another file, are the same label."""
        if self.is_white and other.is_white:
            return True
        if self.is_exact and other.is_exact:
            return self.colour == other.colour
        has_same_hue = self.hue is not None and self.hue == other.hue
        return (
            has_same_hue
            or _compute_chebyshev_distance(self.colour, other.colour) <= _JPEG_TOLERANCE
        )

    def score_match(self, token: str) -> int:
        """Return 2 if the number or colour `token` matches exactly, 1 if approximately, else 0."""
        if token.isdecimal():
            if self.is_exact and int(token) == self.value:
                return 2
            if not self.is_grey:
                return int(not self.is_exact and abs(int(token) - self.value) <= _JPEG_TOLERANCE)
            return int(int(token) < 256 and self.is_same_label(MaskValue.from_grey(int(token))))
        if (colour := parse_colour(token)) is None:
            return 0
        if colour == self.colour and token.startswith("#"):
            return 2
        if token.lower() in _HUES:
            return int(token.lower() == self.hue)
        return int(self.is_same_label(MaskValue(colour, max(colour))))


def get_distinct_values(mask_values: Iterable[MaskValue]) -> dict[str, MaskValue]:
    """Return a dict of `mask_values`, deduplicated by label and keyed by `--classes` token."""
    distinct_values: list[MaskValue] = []
    for mask_value in sorted(
        set(mask_values),
        key=lambda mask_value: (not mask_value.is_exact, -max(mask_value.colour), mask_value),
    ):
        if not any(mask_value.is_same_label(other) for other in distinct_values):
            distinct_values.append(mask_value)
    hues = [mask_value.hue for mask_value in distinct_values]

    def format_token(mask_value: MaskValue) -> str:
        if mask_value.is_grey:
            return str(255 if mask_value.is_white else max(mask_value.value, mask_value.colour[0]))
        return (
            mask_value.hue
            if mask_value.hue and hues.count(mask_value.hue) == 1
            else format_hex_colour(mask_value.colour)
        )

    sorted_values = sorted(distinct_values, key=lambda mask_value: mask_value.colour[::-1])
    return {format_token(mask_value): mask_value for mask_value in sorted_values}


def format_hex_colour(colour: Iterable[int]) -> str:
    """Format an RGB `colour` as "#rrggbb"."""
    return f"#{bytes(colour).hex()}"


@cache
def parse_colour(token: str) -> Colour | None:
    """Return the RGB tuple for `token`, a CSS colour name or hex code, or None if invalid."""
    with suppress(ValueError):
        red, green, blue, *_ = ImageColor.getrgb(token)
        return red, green, blue
    return None


def _compute_chebyshev_distance(first: Iterable[float], second: Iterable[float]) -> float:
    return max(abs(a - b) for a, b in zip(first, second, strict=True))
