"""The decoders of segmentation_models_pytorch, on a ResNet."""

from collections.abc import Sequence
from typing import Any

from mmseg.registry import MODELS
from torch import Tensor, nn

from enformer_mm.components.timm_encoder import TimmEncoder
from enformer_mm.errors import UserError
from enformer_mm.seg.models.base_head import PredictingEncoder, PyramidHead

_MIN_INPUT_SIZES = {"PAN": 128}
"""PAN downsamples its stride-16 feature map three more times."""


@MODELS.register_module()
class SmpNetwork(PredictingEncoder):
    """A complete smp model as a backbone, whose only output is the logits for `LogitsHead`.

    Args:
        architecture: smp's name of the architecture, such as 'UnetPlusPlus'.
        model_name: A torchvision-style ResNet in timm, which supplies the encoder's weights.
        pretrained: True to load Hugging Face Hub weights, the path of a local weights file, or
            False for random initialization.
        classes: The number of output channels. `EnsembleSegmentor` sets it from the head's config.
    """

    def __init__(
        self,
        architecture: str,
        model_name: str = "resnet50.tv_in1k",
        pretrained: bool | str = True,
        classes: int = 1,
    ) -> None:
        import segmentation_models_pytorch as smp

        super().__init__()
        self.model_name, self.pretrained, self.out_channels = model_name, pretrained, [classes]
        self.model = smp.create_model(
            architecture, model_name.partition(".")[0], None, classes=classes
        )
        # PSPNet skips the last stages, and DDP rejects unused trainable parameters.
        for stage in range(len(self.model.encoder.out_channels) - 1, 5):
            self.model.encoder.get_submodule(f"layer{stage}").requires_grad_(False)

    def init_weights(self) -> None:
        """Load the encoder's pretrained weights through timm, if `pretrained` is set."""
        if self.pretrained:
            source = TimmEncoder(self.model_name, self.pretrained)
            source.init_weights()
            self.model.encoder.load_state_dict(source.model.state_dict())
        self._is_init = True

    def get_class_layers(self) -> list[nn.Module]:
        """Return the convolution of smp's segmentation head."""
        return [self.model.segmentation_head[0]]

    def forward(self, images: Tensor) -> tuple[Tensor]:
        """Run the smp model on `images`.

        Args:
            images: Normalised images, (B, 3, H, W).

        Returns:
            A 1-tuple of logits, (B, classes, H, W).
        """
        name = type(self.model).__name__
        if min(map(int, images.shape[-2:])) < _MIN_INPUT_SIZES.get(name, 0):
            raise UserError(f"{name} needs a size of at least {_MIN_INPUT_SIZES[name]}.")
        return (self.model(images),)


@MODELS.register_module()
class LogitsHead(PyramidHead):
    """A head without parameters that only computes the loss, for a backbone that outputs logits.

    Args:
        in_channels: The channels of the backbone's output, as a one-element sequence.
        **options: `num_classes` and the options of mmseg's `BaseDecodeHead`; see `PyramidHead`.
    """

    def __init__(self, in_channels: Sequence[int] = (1,), **options: Any) -> None:
        super().__init__(in_channels, 1, **options)
        self.conv_seg = nn.Identity()

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return the backbone's logits unchanged.

        Args:
            inputs: A sequence whose first element is the logits, (B, C, H, W).

        Returns:
            The logits, (B, C, H, W).
        """
        return inputs[0]
