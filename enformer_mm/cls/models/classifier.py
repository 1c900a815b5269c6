"""An mmpretrain classifier that infers its head's `in_channels`."""

from typing import Any

from mmpretrain.models import GlobalAveragePooling, ImageClassifier
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from enformer_mm.components.channels import Encoder, fill_in_channels, probe_outputs


@MODELS.register_module()
class GastroClassifier(ImageClassifier):
    """An `ImageClassifier` that infers the head's `in_channels` if the config omits them.

    Args:
        backbone: The backbone's config.
        neck: The neck's config, or None.
        head: The head's config, or None.
        **options: Passed to `ImageClassifier`: `pretrained`, `train_cfg`, `data_preprocessor` and
            `init_cfg`.
    """

    predicts_in_one_pass = True
    """Inference is one forward pass. Subclasses must set this again."""

    def __init__(
        self,
        backbone: dict[str, Any],
        neck: dict[str, Any] | None = None,
        head: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(backbone, neck, None, **options)
        if head is not None:
            self.head = MODELS.build(fill_in_channels(head, self._infer_feature_channels))

    def _infer_feature_channels(self) -> int:
        if not self.with_neck or isinstance(self.neck, GlobalAveragePooling):
            return infer_pooled_channels(self.backbone)
        return infer_pooled_channels(nn.Sequential(self.backbone, self.neck))


def pool_features(outputs: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Return the last of `outputs` (a feature map, token sequence or vector) pooled to (B, C)."""
    last_output = outputs if isinstance(outputs, Tensor) else outputs[-1]
    return (
        last_output
        if last_output.ndim == 2
        else last_output.mean(dim=(2, 3) if last_output.ndim == 4 else 1)
    )


def infer_pooled_channels(backbone: nn.Module) -> int:
    """Return the channel count of `pool_features` for the outputs of `backbone`."""
    if isinstance(backbone, Encoder):
        return backbone.out_channels[-1]
    return pool_features(probe_outputs(backbone)).shape[1]
