"""Strip-wise GroupNorm and convolution for CPU inference on large channels-last feature maps."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from enformer_mm.acceleration import buffers

_STRIP_ELEMENTS = 2**20
"""The number of elements processed at a time, chosen to fit in the CPU cache."""


class StripGroupNorm(nn.GroupNorm):
    """A GroupNorm that accumulates its statistics over horizontal strips.

    torch's channels-last kernel sums a feature map in one float32 accumulator, which loses three
    significant digits.
    """

    def forward(self, x: Tensor) -> Tensor:
        """Normalise the feature map `x`, in strips if `should_use_strips(x)` is true.

        Args:
            x: (B, C, H, W).

        Returns:
            (B, C, H, W).
        """
        if not self.should_use_strips(x):
            return super().forward(x)
        scale, shift = self.compute_affine_parameters(x)
        return torch.addcmul(shift, x, scale)

    def should_use_strips(self, x: Tensor) -> bool:
        """Return whether `x` reaches the size threshold, `affine` is set and autocast is off."""
        is_large = x.ndim == 4 and x[0].numel() >= _STRIP_ELEMENTS // 8
        return is_large and self.affine and not torch.is_autocast_cpu_enabled()

    def compute_affine_parameters(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, C, 1, 1) scale and shift that normalise `x`."""
        return compute_scale_and_shift(
            *compute_moments(x), self.num_groups, self.weight, self.bias, self.eps
        )


def compute_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the per-channel mean and mean square of `x`, each (B, C)."""
    mean, mean_square = x.new_zeros(2, *x.shape[:2])
    for index, image in enumerate(x.split(1)):
        for strip in image.split(_compute_strip_height(image), dim=2):
            strip_mean, variance = torch.batch_norm_update_stats(strip, None, None, 0)
            fraction = strip.shape[2] / image.shape[2]
            mean[index].add_(strip_mean, alpha=fraction)
            mean_square[index].add_(variance.addcmul_(strip_mean, strip_mean), alpha=fraction)
    return mean, mean_square


def convolve_strips(
    x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor, bias: Tensor | None
) -> Iterator[tuple[slice, Tensor]]:
    """Yield (row slice, values) of conv(SiLU(x * scale + shift)), one strip at a time.

    The caller may overwrite the rows of `x` that have been yielded.
    """
    channels, height = x.shape[1:3]
    halo, strip_height = weight.shape[-1] // 2, _compute_strip_height(x)
    # Holds one strip's activations, with `halo` rows above and below for the kernel.
    strip_buffer = allocate_feature_map(x, channels, strip_height + 2 * halo)
    strip_buffer[:, :, :halo] = 0
    for top in range(0, height, strip_height):
        row_count, source = (
            min(strip_height, height - top),
            x[:, :, top : top + strip_height + halo],
        )
        end = halo + source.shape[2]
        F.silu(torch.addcmul(shift, source, scale, out=strip_buffer[:, :, halo:end]), inplace=True)
        strip_buffer[:, :, end:] = 0
        padded = strip_buffer[:, :, : row_count + 2 * halo]
        yield slice(top, top + row_count), F.conv2d(padded, weight, bias, padding=(0, halo))
        strip_buffer[:, :, :halo] = strip_buffer[:, :, row_count : row_count + halo]


def compute_scale_and_shift(
    mean: Tensor, mean_square: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return GroupNorm's (B, C, 1, 1) scale and shift from per-channel `mean` and `mean_square`.

    The normalised map is `x * scale + shift`.
    """
    channels = int(weight.shape[0])
    grouped_shape = (-1, groups, channels // groups)
    mean, mean_square = (
        moment.reshape(grouped_shape).mean(dim=2, keepdim=True) for moment in (mean, mean_square)
    )
    scale = weight.view(grouped_shape) / ((mean_square - mean * mean).relu() + eps).sqrt()
    shift = bias.view(grouped_shape) - mean * scale
    return scale.reshape(-1, channels, 1, 1), shift.reshape(-1, channels, 1, 1)


def _compute_strip_height(x: Tensor) -> int:
    """Return the row count that splits `x` evenly into strips of about `_STRIP_ELEMENTS`."""
    strip_count = -(-x.numel() // _STRIP_ELEMENTS)
    return -(-x.shape[2] // strip_count)


def allocate_feature_map(template: Tensor, channels: int, height: int) -> Tensor:
    """Return a pooled channels-last tensor of shape (B, `channels`, `height`, W).

    B and W are the batch size and width of `template`.
    """
    return buffers.allocate_pooled(
        template, len(template), height, template.shape[3], channels
    ).permute(0, 3, 1, 2)
