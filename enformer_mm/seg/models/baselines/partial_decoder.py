"""The partial decoder that PraNet and Polyp-PVT share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from enformer_mm.seg.models.blocks import make_conv_bn


def _upsample_2x(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)


class PartialDecoder(nn.Module):
    """A decoder that aggregates three feature maps of equal channel count at strides 8, 16, 32."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.lift = nn.ModuleList(
            make_conv_bn(n * channels, n * channels, 3) for n in (1, 1, 1, 1, 2)
        )
        self.join = nn.ModuleList(make_conv_bn(n * channels, n * channels, 3) for n in (2, 3))
        self.out = make_conv_bn(3 * channels, out_channels, 3)

    def forward(self, shallow: Tensor, middle: Tensor, deep: Tensor) -> Tensor:
        """Aggregate `shallow`, `middle` and `deep` at the size of `shallow`.

        Args:
            shallow: (B, channels, h, w).
            middle: (B, channels, h / 2, w / 2).
            deep: (B, channels, h / 4, w / 4).

        Returns:
            (B, out_channels, h, w).
        """
        deep = _upsample_2x(deep)
        shallow = self.lift[1](_upsample_2x(deep)) * self.lift[2](_upsample_2x(middle)) * shallow
        middle = self.join[0](torch.cat([self.lift[0](deep) * middle, self.lift[3](deep)], dim=1))
        return self.out(
            self.join[1](torch.cat([shallow, self.lift[4](_upsample_2x(middle))], dim=1))
        )
