"""Any timm model as a feature pyramid, for segmentors and classifiers alike."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed
from timm.models import is_model_in_modules
from torch import Tensor

from enformer_mm.checkpoints.torch_files import read_torch_file
from enformer_mm.checkpoints.weights import StateDict, extract_state_dict
from enformer_mm.components.channels import Encoder
from enformer_mm.errors import UserError


class TimmEncoder(Encoder):
    """A timm model that maps (B, 3, H, W) to one (B, C, h, w) feature map per level.

    Args:
        model_name: A timm model name with its pretrained tag, such as 'resnet50.a1_in1k'.
        pretrained: True to load Hugging Face Hub weights, the path of a local weights file, or
            False for random initialization. Weights are fetched by `init_weights`, so building a
            model to load a checkpoint downloads nothing.
        out_indices: The indices of timm's stages, or of a non-hierarchical ViT's blocks.
        strides: The strides to resize the levels to. All levels of a non-hierarchical ViT have the
            size of its patch grid, so most heads require (4, 8, 16, 32) with such a ViT.
        frozen: Parameters whose name contains one of these substrings are not trained.
        with_cp: Whether `EnformerRunner` recomputes activations in the backward pass.
        init_cfg: mmengine's initialization config, which takes precedence over `pretrained`.
        **options: Passed to `timm.create_model`.
    """

    def __init__(
        self,
        model_name: str,
        pretrained: bool | str = True,
        out_indices: Sequence[int] = (-4, -3, -2, -1),
        strides: Sequence[int] | None = None,
        frozen: str | Sequence[str] = (),
        with_cp: bool = False,
        init_cfg: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(init_cfg)
        if not timm.is_model(model_name):
            raise UserError(f"timm has no model named {model_name}. See `timm.list_models()`.")
        self.model_name, self.pretrained, self.strides = model_name, pretrained, strides
        self.is_vit = is_model_in_modules(model_name, ["vision_transformer", "deit", "eva"])
        self.is_coat = is_model_in_modules(model_name, ["coat"])
        if self.is_vit:
            options.setdefault("dynamic_img_size", True)
        self.options = {"features_only": True, "out_indices": tuple(out_indices), **options}
        try:
            self.model: Any = self._create_model()
        except RuntimeError as error:  # For example, an unknown pretrained tag.
            raise UserError(f"timm cannot build {model_name}: {error}") from error
        self.out_channels = self.model.feature_info.channels()
        frozen = [frozen] if isinstance(frozen, str) else frozen
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(not any(substring in name for substring in frozen))
        self.with_cp = with_cp

    def init_weights(self) -> None:
        """Initialize the weights from `init_cfg`, or else from `pretrained`."""
        if self.init_cfg:
            super().init_weights()
        elif isinstance(self.pretrained, str):
            self.model.load_state_dict(self._read_weights(Path(self.pretrained).expanduser()))
        elif self.pretrained:
            self.model.load_state_dict(self._download_weights())
        self._is_init = True

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Extract the feature pyramid.

        Args:
            images: Normalised images, (B, 3, H, W).

        Returns:
            One (B, C, h, w) feature map per entry of `out_indices`, finest first.
        """
        height, width = map(int, images.shape[-2:])
        if self.is_coat:
            self._set_coat_size(height, width)
        levels = self._extract_vit_levels(images) if self.is_vit else self.model(images)
        if getattr(self.model, "output_fmt", None) == "NHWC":
            levels = [level.permute(0, 3, 1, 2) for level in levels]
        if self.strides:
            levels = [
                F.interpolate(level, (height // stride, width // stride), mode="bilinear")
                for level, stride in zip(levels, self.strides, strict=True)
            ]
        return tuple(levels)

    def _extract_vit_levels(self, images: Tensor) -> list[Tensor]:
        """Return a ViT's layer-normalised block outputs for `images`, each (B, C, h, w).

        `images` are first resized to a multiple of the patch size.
        """
        patch_size = self.model.feature_info.reduction()[0]
        size = [max(round(int(side) / patch_size), 1) * patch_size for side in images.shape[-2:]]
        if size != list(images.shape[-2:]):
            images = F.interpolate(images, size, mode="bilinear")
        channels = self.out_channels[0]
        # Raw block outputs differ in scale by orders of magnitude.
        tokens = [level.permute(0, 2, 3, 1) for level in self.model(images)]
        return [F.layer_norm(level, [channels]).permute(0, 3, 1, 2) for level in tokens]

    def _set_coat_size(self, height: int, width: int) -> None:
        """Configure CoaT's patch embeddings for an input of `height` × `width` pixels.

        No weight depends on the input size, but timm fixes it at construction.
        """
        for layer in self.model.model.children():
            if isinstance(layer, PatchEmbed):
                size = (height, width)
                height, width = height // layer.patch_size[0], width // layer.patch_size[1]
                if layer.img_size != size:
                    layer.img_size, layer.grid_size = size, (height, width)

    def _create_model(self, **pretrained_options: Any) -> Any:
        return timm.create_model(self.model_name, **pretrained_options, **self.options)

    def _download_weights(self) -> StateDict:
        try:
            return self._create_model(pretrained=True).state_dict()
        except Exception as error:  # The hub's client raises many unrelated types.
            raise UserError(
                f"Cannot fetch the pretrained weights of {self.model_name} "
                f"({type(error).__name__}).\n"
                f"Download model.safetensors from https://huggingface.co/timm/{self.model_name} "
                "and pass --pretrained FILE,\nor train from random weights with --no-pretrained."
            ) from None

    def _read_weights(self, path: Path) -> StateDict:
        overlay = {"state_dict": extract_state_dict(read_torch_file(path), path)}
        mismatch_error = UserError(f"{path}: these are not weights of {self.model_name}.")
        # timm ignores missing keys here, so detect weights that keep their random values.
        with torch.random.fork_rng(devices=[]):
            random_weights = self._create_model().state_dict()
        try:
            loaded_weights = self._create_model(
                pretrained=True, pretrained_cfg_overlay=overlay
            ).state_dict()
        except RuntimeError, KeyError:
            raise mismatch_error from None
        if any(
            weight.ndim > 1 and weight.any() and torch.equal(weight, random_weights[key])
            for key, weight in loaded_weights.items()
        ):
            raise mismatch_error
        return loaded_weights
