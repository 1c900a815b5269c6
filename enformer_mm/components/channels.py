"""Inference of a backbone's output channels, so that configs need not repeat them."""

from collections.abc import Callable
from typing import Any

import torch
from mmengine.model import BaseModule
from torch import Tensor, nn

from enformer_mm.errors import UserError

_PROBE_SIZE = 224
"""The input size that a fixed-size backbone most likely expects."""


class Encoder(BaseModule):
    """A backbone that declares `out_channels` and returns a tuple of (B, C, h, w) feature maps."""

    out_channels: list[int]


def infer_out_channels(backbone: nn.Module) -> list[int]:
    """Return the channel count of each output of `backbone`."""
    if isinstance(backbone, Encoder):
        return backbone.out_channels
    return [output.shape[1] for output in probe_outputs(backbone)]


def probe_outputs(network: nn.Module) -> tuple[Tensor, ...]:
    """Run `network` on an all-zero image in eval mode and return its outputs as a tuple.

    The training mode of each layer is restored afterwards.
    """
    modes = {layer: layer.training for layer in network.modules()}
    try:
        network.train(False)
        with torch.no_grad():
            outputs = network(torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE))
    except (AssertionError, RuntimeError) as error:
        raise UserError(
            f"The output channels of {type(network).__name__} are unknown: it does not run on an "
            f"image of {_PROBE_SIZE}×{_PROBE_SIZE} ({error}). Set in_channels on the next module."
        ) from None
    finally:
        for layer, training in modes.items():
            layer.training = training
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def fill_in_channels(config: dict[str, Any], infer_channels: Callable[[], Any]) -> dict[str, Any]:
    """Return `config` with `in_channels` set to `infer_channels()`, unless it is already set."""
    return config if config.get("in_channels") else {**config, "in_channels": infer_channels()}
