"""The general form of the networks in "Ensemble architecture in polyp segmentation"."""

from collections.abc import Sequence
from typing import Any, cast

from mmengine.config import ConfigDict
from mmengine.model import ModuleList
from mmseg.models import EncoderDecoder
from mmseg.registry import MODELS
from torch import Tensor, nn

from enformer_mm.components.channels import fill_in_channels, infer_out_channels
from enformer_mm.errors import UserError
from enformer_mm.seg.models.base_head import PredictingEncoder, PyramidHead, get_output_channels
from enformer_mm.seg.models.convolution_branch import CBDecoder, CBEncoder

SIZE_DIVISOR = 32


@MODELS.register_module()
class EnsembleSegmentor(EncoderDecoder):
    """A segmentor with several encoders, an optional decoder for each, and one decode head.

    A decoder or head whose config omits `in_channels` gets the channels of its inputs.

    Args:
        encoders: Backbone configs.
        decode_head: The head's config. Its `in_index` refers to the outputs of `extract_feat`.
        decoders: One config or None per encoder.
        auxiliary_head: The config of an auxiliary head, a list of such configs, or None.
        with_cp: Whether `EnformerRunner` recomputes activations in the backward pass, in every
            submodule.
        train_cfg: The training config, which is passed to the heads.
        test_cfg: mmseg's inference config. None means `dict(mode='whole')`.
        data_preprocessor: The data preprocessor's config.
        pretrained: Must be None; accepted because mmseg's `init_model` passes it. Set `pretrained`
            in each encoder's config instead.
        init_cfg: mmengine's initialization config.
    """

    predicts_in_one_pass = True
    """Inference is one forward pass and a resize. Subclasses must set this again."""
    supports_with_cp = True
    """The constructor takes `with_cp`. Subclasses must set this again."""

    def __init__(
        self,
        encoders: Sequence[dict[str, Any]],
        decode_head: dict[str, Any],
        decoders: Sequence[dict[str, Any] | None] | None = None,
        auxiliary_head: Any = None,
        with_cp: bool = False,
        train_cfg: Any = None,
        test_cfg: Any = None,
        data_preprocessor: Any = None,
        pretrained: None = None,
        init_cfg: Any = None,
    ) -> None:
        super(EncoderDecoder, self).__init__(data_preprocessor, init_cfg)
        if pretrained is not None:
            raise UserError("Set `pretrained` on each of the encoders, not on EnsembleSegmentor.")
        if decoders and len(decoders) != len(encoders):
            raise UserError("`decoders` needs one entry per encoder; use None for no decoder.")
        self.encoders = ModuleList(_build_encoder(decode_head, encoder) for encoder in encoders)
        self.decoders = nn.ModuleDict(
            {
                str(index): _build_decoder(self.encoders[index], decoder)
                for index, decoder in enumerate(decoders or [])
                if decoder
            }
        )
        self._init_decode_head(self._fill_head_channels(decode_head))
        if isinstance(auxiliary_head, list):
            self._init_auxiliary_head([self._fill_head_channels(head) for head in auxiliary_head])
        elif auxiliary_head:
            self._init_auxiliary_head(self._fill_head_channels(auxiliary_head))
        self.train_cfg, self.with_cp = train_cfg, with_cp
        self.test_cfg = ConfigDict(test_cfg or {"mode": "whole"})

    def extract_feat(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Run the encoders and their decoders.

        Args:
            inputs: Normalised images, (B, 3, H, W), where H and W are multiples of 32.

        Returns:
            (B, C, h, w) feature maps: every encoder's levels in order, then every decoder's output.
        """
        height, width = inputs.shape[-2:]
        if height % SIZE_DIVISOR or width % SIZE_DIVISOR:
            raise UserError(
                f"The input is {width}×{height}; both must be multiples of {SIZE_DIVISOR}."
            )
        features: list[Tensor] = []
        decoded: list[Tensor] = []
        for index, encoder in enumerate(self.encoders):
            decoder = self.decoders[str(index)] if str(index) in self.decoders else None
            if isinstance(decoder, CBDecoder):
                levels, decoder_inputs = encoder(inputs, with_skips=True)
            else:
                levels = decoder_inputs = encoder(inputs)
            features.extend(levels)
            if decoder is not None:
                decoded.append(decoder(decoder_inputs))
        return (*features, *decoded)

    def _fill_head_channels(self, head: dict[str, Any]) -> dict[str, Any]:
        """Return the config `head` with `in_channels`, if omitted, inferred from `in_index`."""

        def infer_head_channels() -> int | list[int]:
            widths = [width for encoder in self.encoders for width in infer_out_channels(encoder)]
            widths += [cast(int, decoder.out_channels) for decoder in self.decoders.values()]
            uses_all_inputs = _is_config_of_type(head, PyramidHead)  # Upstream heads take the last.
            index = head.get("in_index", range(len(widths)) if uses_all_inputs else -1)
            try:
                return widths[index] if isinstance(index, int) else [widths[i] for i in index]
            except IndexError:
                raise UserError(
                    f"{head['type']} has in_index={index}, but the encoders and decoders give "
                    f"{len(widths)} maps."
                ) from None

        return fill_in_channels(head, infer_head_channels)


def _build_encoder(head: dict[str, Any], encoder: dict[str, Any]) -> nn.Module:
    """Build and return the module for the config `encoder`.

    A `PredictingEncoder` gets the output channel count of the config `head` as `classes`.
    """
    if _is_config_of_type(encoder, PredictingEncoder):
        channels = head.get("out_channels") or get_output_channels(head.get("num_classes", 2))
        encoder = {**encoder, "classes": channels}
    return MODELS.build(encoder)


def _build_decoder(encoder: nn.Module, decoder: dict[str, Any]) -> nn.Module:
    """Build and return the module for the config `decoder`, with input channels from `encoder`."""
    if not _is_config_of_type(decoder, CBDecoder):
        return MODELS.build(fill_in_channels(decoder, lambda: infer_out_channels(encoder)))
    if not isinstance(encoder, CBEncoder):
        raise UserError(f"CBDecoder needs the skips of CBEncoder, not {type(encoder).__name__}.")
    return MODELS.build({"widths": encoder.widths, **decoder})


def _is_config_of_type(config: dict[str, Any], base_type: type) -> bool:
    """Return whether `config["type"]` resolves to a subclass of `base_type`."""
    component_type = config.get("type")  # The registry reports a missing `type` when building.
    if isinstance(component_type, str):
        component_type = MODELS.get(component_type)
    return isinstance(component_type, type) and issubclass(component_type, base_type)
