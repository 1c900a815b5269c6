"""The two convolutional branches of GastroFuse-Net."""

from collections.abc import Sequence
from typing import Any

from mmpretrain.registry import MODELS
from torch import Tensor, nn

from enformer_mm.components.channels import Encoder


class SequentialCNN(Encoder):
    """A backbone of convolution blocks, global average pooling, and a dense layer.

    `GastroFuseNet` concatenates the dense layer's output, so that layer belongs to the backbone,
    not the head.
    """

    def __init__(
        self, blocks: Sequence[nn.Module], width: int, features: int, init_cfg: Any
    ) -> None:
        # With torch's default initialization, activations vanish without normalisation layers.
        super().__init__(
            init_cfg or {"type": "Kaiming", "layer": ["Conv2d", "Linear"], "mode": "fan_in"}
        )
        self.blocks = nn.Sequential(*blocks)
        self.dense = nn.Linear(width, features)
        self.out_channels = [features]

    def forward(self, images: Tensor) -> tuple[Tensor]:
        """Compute one feature vector per image.

        Args:
            images: Normalised images, (B, 3, H, W).

        Returns:
            A 1-tuple of (B, features, 1, 1), the layout that upstream pooling necks expect.
        """
        return (self.dense(self.blocks(images).mean(dim=(2, 3))).relu()[..., None, None],)


@MODELS.register_module()
class DeepCNN(SequentialCNN):
    """The deep branch: blocks of three 3×3 convolution, BN and ReLU layers, then max pooling.

    Args:
        widths: The output channels of each block.
        features: The output size of the dense layer.
        init_cfg: mmengine's initialization config. None uses Kaiming initialization.
    """

    def __init__(
        self, widths: Sequence[int] = (32, 64, 128, 256), features: int = 256, init_cfg: Any = None
    ) -> None:
        blocks = [
            nn.Sequential(
                *_make_conv_layers(in_channels, width, 3, normalise=True), nn.MaxPool2d(2)
            )
            for in_channels, width in zip((3, *widths), widths, strict=False)
        ]
        super().__init__(blocks, widths[-1], features, init_cfg)


@MODELS.register_module()
class ShallowCNN(SequentialCNN):
    """The shallow branch: blocks of two 3×3 convolution and ReLU layers, max pooling and dropout.

    Args:
        widths: The output channels of each block.
        features: The output size of the dense layer, which the paper does not specify.
        dropout: The dropout probability after each block, which the paper does not specify.
        init_cfg: mmengine's initialization config. None uses Kaiming initialization.
    """

    def __init__(
        self,
        widths: Sequence[int] = (32, 64, 86),
        features: int = 128,
        dropout: float = 0.25,
        init_cfg: Any = None,
    ) -> None:
        blocks = [
            nn.Sequential(
                *_make_conv_layers(in_channels, width, 2, normalise=False),
                nn.MaxPool2d(2),
                nn.Dropout(dropout),
            )
            for in_channels, width in zip((3, *widths), widths, strict=False)
        ]
        super().__init__(blocks, widths[-1], features, init_cfg)


def _make_conv_layers(
    in_channels: int, out_channels: int, conv_count: int, *, normalise: bool
) -> list[nn.Module]:
    """Return a list of `conv_count` × (3×3 convolution, BatchNorm if `normalise`, ReLU) layers."""
    layers: list[nn.Module] = []
    for index in range(conv_count):
        layers.append(
            nn.Conv2d(
                out_channels if index else in_channels,
                out_channels,
                3,
                padding=1,
                bias=not normalise,
            )
        )
        layers += [nn.BatchNorm2d(out_channels)] if normalise else []
        layers.append(nn.ReLU())
    return layers
