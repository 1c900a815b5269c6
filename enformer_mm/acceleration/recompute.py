"""Activation checkpointing (`with_cp`), which trades compute for memory."""

from functools import cache
from typing import Any

import torch
from timm import models
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

_BLOCK_TYPES: set[type[nn.Module]] = {
    models.beit.Block,
    models.coat.SerialBlock,
    models.convit.Block,
    models.convnext.ConvNeXtBlock,
    models.eva.EvaBlock,
    models.maxxvit.ConvNeXtBlock,
    models.pvt_v2.Block,
    models.rdnet.Block,
    models.swin_transformer.SwinTransformerBlock,
    models.tnt.Block,
    models.twins.Block,
    models.visformer.Block,
    models.vision_transformer.Block,
    models.vision_transformer_sam.Block,
}
"""The classes to checkpoint. Plugins add to them with `register_recomputable_block`."""
_OPTIONAL_BLOCK_NAMES = {
    "mmpretrain.models.backbones.convnext.ConvNeXtBlock",
    "segmentation_models_pytorch.encoders.mix_transformer.Block",
    "timm.models.csatv2.Block",
    "torchvision.models.swin_transformer.SwinTransformerBlock",
}
"""Third-party blocks that are slow to import, or that only recent releases have."""
_MAX_CHUNK_ELEMENTS = 2**23


class CheckpointedBlock(nn.Module):
    """Marker base class of blocks that are recomputed in the backward pass."""


def register_recomputable_block[Block: nn.Module](block_type: type[Block]) -> type[Block]:
    """Register `block_type`, but not its subclasses, for activation checkpointing; return it."""
    _BLOCK_TYPES.add(block_type)
    return block_type


def enable_activation_checkpointing(model: nn.Module) -> None:
    """Enable activation checkpointing, in place, for each registered block of `model`.

    Blocks that contain BatchNorm are skipped: a second forward pass would update the running
    statistics twice.
    """
    for block in model.modules():
        # OpenMMLab's blocks implement `with_cp` themselves.
        is_block = _is_checkpointable_type(type(block)) and not getattr(block, "with_cp", False)
        if is_block and not any(isinstance(layer, _BatchNorm) for layer in block.modules()):
            block.__class__ = _make_checkpointed_type(type(block))  # type: ignore[arg-type]


def _is_checkpointable_type(block_type: type[nn.Module]) -> bool:
    qualified_name = f"{block_type.__module__}.{block_type.__qualname__}"
    return block_type in _BLOCK_TYPES or qualified_name in _OPTIONAL_BLOCK_NAMES


@cache
def _make_checkpointed_type(block_type: type[nn.Module]) -> type[nn.Module]:
    """Return a subclass of `block_type` whose `forward` uses activation checkpointing.

    Unlike a wrapper module, a subclass preserves the state-dict keys.
    """

    def forward(self: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return block_type.forward(self, x, *args, **kwargs)
        # Without BatchNorm images are independent, so a large batch can run in chunks.
        chunks = (
            x.split(max(_MAX_CHUNK_ELEMENTS // x[0].numel(), 1))
            if x.ndim == 4 and not args
            else [x]
        )
        outputs = [
            checkpoint(block_type.forward, self, chunk, *args, use_reentrant=False, **kwargs)
            for chunk in chunks
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    return type(
        f"{block_type.__name__}CheckpointedBlock",
        (block_type, CheckpointedBlock),
        {"forward": forward},
    )
