"""Visualization of layers: mean feature maps, and Grad-CAM (Selvaraju et al., 2017)."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from enformer_mm.checkpoints.model import TrainedModel
from enformer_mm.components.inference_pipeline import InferencePipeline
from enformer_mm.components.network import load_network
from enformer_mm.configuration.pipelines import (
    SQUARE_RESIZE_HINT,
    has_square_resize,
    uses_sliding_window,
)
from enformer_mm.engine.distributed import choose_device
from enformer_mm.errors import UserError
from enformer_mm.postprocessing.boxes import Box
from enformer_mm.postprocessing.maps import ModelOutput
from enformer_mm.postprocessing.redaction import redact_frame
from enformer_mm.report.drawing import render_contact_sheet, render_thumbnail


class Explainer:
    """A renderer of mean feature maps and Grad-CAM heatmaps for the layers of `model`."""

    def __init__(self, model: TrainedModel, device: str | None = None) -> None:
        if uses_sliding_window(model.config):
            raise UserError(
                f"{model.path}: explain does not support sliding windows. {SQUARE_RESIZE_HINT}"
            )
        self.task, self.pipeline = model.info.task, InferencePipeline(model.config)
        self.is_square = has_square_resize(model.config)
        self.device = choose_device(device)
        self.network = load_network(model).to(self.device).requires_grad_(False)
        self.feature_layers, self.cam_layers = self.network.get_visualization_layers()

    def compute_maps(self, image: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the logits for an RGB `image`, and a dict of heatmaps keyed by layer title.

        Each heatmap has the spatial resolution of its layer, and values in [0, 1].
        """
        pixels = self.pipeline.compute_pixels(image)[None].to(self.device).requires_grad_()
        outputs: dict[str, Tensor] = {}

        def record_output(title: str, layer: nn.Module, inputs: Any, output: Any) -> None:
            while not isinstance(output, Tensor):  # An encoder's finest or deepest level.
                output = output[0 if title in self.feature_layers else -1]
            outputs[title] = output

        with ExitStack() as hooks, torch.enable_grad(), self.pipeline.wrap_errors(image):
            for title, layer in {**self.feature_layers, **self.cam_layers}.items():
                hooks.enter_context(layer.register_forward_hook(partial(record_output, title)))
            logits = self.network.compute_test_logits(pixels, pixels.shape[2:])[0]
            target = self.network.compute_cam_target(logits)
            spatial_titles = [title for title in self.cam_layers if outputs[title].ndim == 4]
            gradients = (
                torch.autograd.grad(target, [outputs[title] for title in spatial_titles])
                if spatial_titles
                else ()
            )
        maps = {
            title: _compute_mean_feature_map(outputs[title][0]) for title in self.feature_layers
        }
        for title, gradient in zip(spatial_titles, gradients, strict=True):
            weights = gradient.mean(dim=(2, 3), keepdim=True)
            maps[title] = _normalize_range((weights * outputs[title])[0].sum(dim=0).relu())
        valid_fraction = np.divide(pixels.shape[2:], self.network.pad_inputs(pixels).shape[2:])
        unpadded_maps = {
            title: _crop_padding(values, valid_fraction) for title, values in maps.items()
        }
        return logits.detach().cpu().numpy(), unpadded_maps

    def render_figure(self, image: np.ndarray) -> np.ndarray:
        """Return an RGB contact sheet of the prediction for `image` and each layer's heatmap."""
        logits, maps = self.compute_maps(image)
        image = redact_frame(image)
        if not self.is_square:  # An upstream pipeline may crop; the maps cover only the crop.
            image = (
                self.pipeline.compute_pixels(image).permute(1, 2, 0).clamp(0, 255).byte().numpy()
            )
        thumbnail = render_thumbnail(image)
        prediction = self.task.build_prediction(
            thumbnail, [ModelOutput(logits)], Box(0, 0, *thumbnail.shape[1::-1])
        )
        title = prediction.findings[0].label if prediction.findings else "nothing found"
        is_visible = thumbnail.any(axis=2, keepdims=True)  # Fine feature maps can reproduce text.
        tiles = [(prediction.overlay(redact=False), title)]
        maps = {f"p({name})": values for name, values in prediction.maps.items()} | maps
        for title, values in maps.items():
            levels = (cv2.resize(values, thumbnail.shape[1::-1]) * 255).astype(np.uint8)
            heatmap = cv2.applyColorMap(levels, cv2.COLORMAP_TURBO)[..., ::-1] * is_visible
            alpha = 1 if title in self.feature_layers else 0.5
            tiles.append(((alpha * heatmap + (1 - alpha) * thumbnail).astype(np.uint8), title))
        return render_contact_sheet(tiles, column_count=4 if len(tiles) > 6 else 3, size=320)


def _crop_padding(values: np.ndarray, valid_fraction: np.ndarray) -> np.ndarray:
    """Return the top-left `valid_fraction` (height, width) of the 2-D array `values`."""
    height, width = np.ceil(valid_fraction * values.shape).astype(int)
    return values[:height, :width]


def _compute_mean_feature_map(features: Tensor) -> np.ndarray:
    """Return the mean over the channels of (C, H, W) `features`, from 0 to 1.

    Each channel is first normalized, as in the paper, because the channel mean of a ViT's raw
    features is 0.
    """
    return _normalize_range(
        torch.from_numpy(np.mean([_normalize_range(channel) for channel in features], axis=0))
    )


def _normalize_range(values: Tensor) -> np.ndarray:
    array = values.detach().cpu().numpy()
    return (array - array.min()) / (np.ptp(array) or 1)
