"""An mmseg segmentor as a `Network`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor, nn

from enformer_mm.checkpoints.weights import StateDict
from enformer_mm.components.network import Layers, Network, pad_to_multiple
from enformer_mm.errors import UserError
from enformer_mm.nested import iter_dicts
from enformer_mm.postprocessing.maps import ModelOutput
from enformer_mm.seg.class_transfer import ClassTransfer
from enformer_mm.seg.models import EnsembleSegmentor, FusionDecoder, FusionDecoderHead
from enformer_mm.seg.models.base_head import PredictingEncoder, PyramidHead
from enformer_mm.seg.models.classes import split_logits
from enformer_mm.tasks.task import Task


class SegmentorNetwork(Network):
    """A `Network` whose logits are the lesion logit, (B, 1, S, S), then K class logits if K > 1."""

    @property
    def output_axes(self) -> tuple[str | None, ...]:
        """The axis names of the probabilities; a class axis exists only for multiple classes."""
        if self._last_head.out_channels > 2:
            return ("batch", None, "height", "width")
        return ("batch", "height", "width")

    @classmethod
    def configure_classes(cls, cfg: Config, task: Task) -> None:
        """Set the classes of `task` on the datasets and the decode and auxiliary heads in `cfg`."""
        super().configure_classes(cfg, task)
        for key in ("decode_head", "auxiliary_head"):
            heads = cfg.model.get(key) or []
            for head in heads if isinstance(heads, list | tuple) else [heads]:
                _configure_head_classes(head, task.output_names)

    def forward(self, pixels: Tensor) -> Tensor:
        """Predict lesion logits at the input's size.

        Args:
            pixels: RGB images in [0, 255], (B, 3, S, S).

        Returns:
            (B, 1, S, S), or (B, 1 + K, S, S) for K > 1 classes.
        """
        logits, size = super().forward(pixels), tuple(map(int, pixels.shape[-2:]))
        if logits.shape[-2:] != size:
            logits = F.interpolate(logits, size, mode="bilinear")
        return _convert_to_lesion_logits(logits)

    def compute_test_logits(self, pixels: Tensor, size: Any) -> Tensor:
        """Return the logits of mmseg's `inference` on `pixels`, unpadded and resized to `size`."""
        x, (height, width) = self.pad_inputs(self.normalise_pixels(pixels)), pixels.shape[2:]
        logits = self.model.inference(x, [{"ori_shape": size, "img_shape": x.shape[2:]}])
        logits, align_corners = logits[..., :height, :width], self.model.align_corners
        return _convert_to_lesion_logits(
            F.interpolate(logits, size, mode="bilinear", align_corners=align_corners)
        )

    def pad_inputs(self, x: Tensor) -> Tensor:
        """Return `x` padded at the bottom and right to the test `size` or `size_divisor`."""
        preprocessor = self.model.data_preprocessor
        test_cfg = preprocessor.test_cfg or {}
        if not test_cfg.get("size"):
            return pad_to_multiple(x, test_cfg.get("size_divisor") or 1, preprocessor.pad_val)
        size_differences = (
            min_side - side for min_side, side in zip(test_cfg["size"], x.shape[2:], strict=True)
        )
        # Traceable max(difference, 0).
        bottom, right = ((difference + abs(difference)) // 2 for difference in size_differences)
        return F.pad(x, (0, right, 0, bottom), value=preprocessor.pad_val)

    def extract_output(self, sample: Any) -> ModelOutput:
        """Return a `ModelOutput` with the probabilities or logits of mmseg's data `sample`."""
        values = sample.seg_logits.data.float()
        if len(values) == 1:  # mmseg has applied the sigmoid.
            return ModelOutput(values.cpu().numpy(), are_logits=False)
        return ModelOutput(_convert_to_lesion_logits(values[None])[0].cpu().numpy())

    @property
    def expects_rgb_input(self) -> bool:
        """Whether the data preprocessor converts BGR to RGB."""
        return self.model.data_preprocessor.channel_conversion

    @property
    def encoders(self) -> Any:
        """The encoders of an `EnsembleSegmentor`, or else the backbone, as a module list."""
        model = self.model
        return (
            model.encoders
            if isinstance(model, EnsembleSegmentor)
            else nn.ModuleList([model.backbone])
        )

    def compute_probabilities(self, logits: Tensor, size: Any) -> Tensor:
        """Convert `logits` to probabilities at `size` (H, W).

        The result is (B, H, W), or (B, 1 + K, H, W) with the background first for K > 1 classes.
        """
        logits = F.interpolate(logits, size, mode="bilinear")
        if logits.shape[1] == 1:
            return logits.sigmoid()[:, 0]
        lesion = logits[:, :1].sigmoid()
        return torch.cat([1 - lesion, lesion * logits[:, 1:].softmax(dim=1)], dim=1)

    def transfer_class_weights(
        self, weights: StateDict, source_task: Task, target_task: Task
    ) -> StateDict:
        """Return `weights` with per-class layers converted from `source_task` to `target_task`.

        The lesion probability is preserved, as are the rows of classes that occur in both tasks.
        """
        transfer = ClassTransfer(source_task.classes, target_task.classes)
        weights = {
            key: value
            for key, value in weights.items()
            if len(target_task.classes) > 1 or ".class_judge." not in key
        }
        for layer, sets_prior in self._iter_class_layers():
            for key, tensor in self._get_prefixed_weights(layer).items():
                if key in weights and tensor.ndim:
                    relative = isinstance(layer, nn.Conv2d)  # False if it ends in a norm.
                    weights[key] = transfer.transfer_rows(
                        weights[key], len(tensor), relative=relative
                    )
                    if sets_prior and key.endswith(".bias"):
                        weights[key][-len(target_task.classes) :] += transfer.compute_logit_shifts()
        lesion_classifier = getattr(self.model.decode_head, "class_judge", None)
        return (
            self._get_prefixed_weights(lesion_classifier) if lesion_classifier else {}
        ) | weights

    def get_visualization_layers(self) -> tuple[Layers, Layers]:
        """Return the feature map layers and the Grad-CAM layers, as two dicts keyed by title."""
        head = self.model.decode_head
        feature_layers = {
            f"features: {_format_module_title(encoder, i)}": encoder
            for i, encoder in enumerate(self.encoders)
        }
        decoders: Any = self.model.decoders if isinstance(self.model, EnsembleSegmentor) else {}
        cam_layers = {
            f"Grad-CAM: {_format_module_title(decoder, int(i))}": decoder
            for i, decoder in decoders.items()
        }
        if isinstance(head, FusionDecoderHead):
            if isinstance(head.fusion, FusionDecoder):
                feature_layers["features: fusion"] = head.fusion.merge[0]
            if head.fusion is not None:
                cam_layers["Grad-CAM: fusion"] = head.fusion
            cam_layers["Grad-CAM: head"] = head.blocks
            if head.class_judge is not None:
                cam_layers["Grad-CAM: class"] = head.class_judge.hidden
        return feature_layers, cam_layers or {"Grad-CAM: encoder": self.encoders[0]}

    def compute_cam_target(self, logits: Tensor) -> Tensor:
        """Return the maximum over classes of one image's `logits` summed over lesion pixels.

        If no lesion is predicted, the pixel with the highest lesion logit is used.
        """
        region = (logits[0] > 0) | (logits[0] == logits[0].max())
        if len(logits) > 1:
            logits = logits[:1] + logits[1:].log_softmax(dim=0)
        return logits[:, region].sum(dim=1).max()

    @property
    def _last_head(self) -> Any:
        head = self.model.decode_head
        return head[-1] if isinstance(head, nn.ModuleList) else head

    def _iter_class_layers(self) -> Iterator[tuple[nn.Module, bool]]:
        """Yield (layer, whether its bias sets the class prior) for each per-class output layer."""
        for module in self.model.modules():
            if isinstance(module, BaseDecodeHead) and hasattr(module, "conv_seg"):
                yield module.conv_seg, True
            if isinstance(module, PyramidHead | PredictingEncoder):
                sets_prior = isinstance(module, PredictingEncoder)
                yield from ((layer, sets_prior) for layer in module.get_class_layers())


def _configure_head_classes(head: dict[str, Any], output_names: Sequence[str]) -> None:
    """Set `num_classes` and the losses in the config `head` for `output_names`, in place.

    A head that is already configured for one class, with one channel or two, is unchanged.
    """
    if max(head.get("num_classes", 0), 2) != len(output_names) or "num_classes" not in head:
        head["num_classes"] = len(output_names)
        if head.get("out_channels") != 1:
            head.pop("out_channels", None)
    was_sigmoid = len(output_names) > 2 and head.pop("out_channels", None) == 1
    for loss in iter_dicts(head.get("loss_decode")):
        if was_sigmoid and loss.get("type") in ("CrossEntropyLoss", "DiceLoss"):
            loss["use_sigmoid"] = False
        class_weight = loss.get("class_weight")
        if (
            len(output_names) > 2
            and isinstance(class_weight, list | tuple)
            and len(class_weight) != len(output_names)
        ):
            raise UserError(
                f"The config's class_weight has {len(class_weight)} values. Give one for each of "
                f"{', '.join(output_names)}, or remove it."
            )


def _convert_to_lesion_logits(logits: Tensor) -> Tensor:
    """Return a head's `logits` as the lesion logit channel, then any class logit channels."""
    lesion_logits, class_logits = split_logits(logits)
    return (
        lesion_logits if class_logits is None else torch.cat([lesion_logits, class_logits], dim=1)
    )


def _format_module_title(module: nn.Module, index: int) -> str:
    return f"{index + 1}. {getattr(module, 'model_name', type(module).__name__).partition('.')[0]}"
