"""A fused nearest-neighbour upsampling and 3×3 convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor

from enformer_mm.acceleration import buffers


def apply_upsampling_conv(
    coarse: Tensor, weight: Tensor, bias: Tensor | None, factor: int, *, use_pool: bool
) -> Tensor:
    """Return `conv(nearest(coarse))`, computing each distinct output value once.

    Along an axis, the three taps have one of three phases: they cover two coarse pixels as 2 + 1,
    as 1 + 2, or lie within the second. A 2×2 convolution with summed taps therefore yields every
    distinct value, and a gather arranges them. `use_pool` allocates the output from the buffer
    pool.
    """
    assert bias is not None
    (channels, in_channels), (height, width) = (
        map(int, weight.shape[:2]),
        map(int, coarse.shape[2:]),
    )
    phase_count = min(factor, 3)
    variant_count = phase_count**2
    with torch.autocast(coarse.device.type, enabled=False):
        selectors = _make_tap_selectors(weight)[:phase_count]
        kernel = (
            selectors[:, None, None, None] @ weight @ selectors[:, None, None].transpose(-2, -1)
        )
    kernel = kernel.reshape(variant_count * channels, in_channels, 2, 2)
    values = F.conv2d(coarse, kernel, bias.repeat(variant_count), padding=1)
    values = values.permute(0, 2, 3, 1).reshape(
        -1, (height + 1) * (width + 1) * variant_count, channels
    )
    (row, row_phase), (column, column_phase) = (
        _compute_source_indices(side, factor, coarse.device) for side in (height, width)
    )
    starts = row * (width + 1) * variant_count + row_phase * phase_count
    index = (starts[:, None] + column * variant_count + column_phase).flatten()
    out = buffers.allocate_pooled(values, len(values), len(index), channels) if use_pool else None
    pixels = torch.index_select(values, 1, index, out=out)
    return pixels.reshape(-1, height * factor, width * factor, channels).permute(0, 3, 1, 2)


def _make_tap_selectors(template: Tensor) -> Tensor:
    """Return a (3, 2, 3) mask: per phase, which of three taps fall on each of two coarse pixels.

    It is computed on the device, since a host-to-device copy would synchronize.
    """
    taps = torch.arange(3, device=template.device)
    first_pixel_mask = (taps + taps[:, None] < 2).to(template.dtype)
    return torch.stack([first_pixel_mask, 1 - first_pixel_mask], dim=1)


def _compute_source_indices(
    axis_length: int, factor: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return two tensors: the coarse index of each output pixel's last tap, and its phase.

    Both have length `axis_length` * `factor`.
    """
    last_tap = torch.arange(1, axis_length * factor + 1, device=device)
    return last_tap // factor, (last_tap % factor).clamp(max=2)
