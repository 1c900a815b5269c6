"""The pixel bounding box type."""

from typing import NamedTuple


class Box(NamedTuple):
    """A bounding box in pixels; `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that crop an array to the box."""
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def size(self) -> tuple[int, int]:
        """The width and height in pixels."""
        return self.right - self.left, self.bottom - self.top

    def apply_offset(self, x: int, y: int) -> Box:
        """Return the box shifted by `x` and `y` pixels."""
        return Box(self.left + x, self.top + y, self.right + x, self.bottom + y)
