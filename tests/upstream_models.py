"""Small upstream models in OpenMMLab's checkpoint format, and reference predictions."""

import copy

import numpy as np
import torch
from mmengine.config import Config
from mmengine.logging import HistoryBuffer
from mmengine.registry import MODELS, DefaultScope

import enformer_mm.cls
import enformer_mm.seg  # noqa: F401
from enformer_mm.data.synthetic import generate_frame

LOAD_IMAGE = {"type": "LoadImageFromFile"}
NORMALIZATION = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
MISSING_PRETRAINED = {"type": "Pretrained", "checkpoint": "no/such/weights.pth"}
FINDINGS = ["bleeding", "dyed", "normal", "polyp"]
_RESNET = {"type": "ResNet", "depth": 18, "stem_channels": 8, "base_channels": 8}
_OPTIMIZER = {"optimizer": {"type": "SGD", "lr": 0.01, "momentum": 0.9}}


def make_test_frames():
    """Return three RGB frames: landscape, portrait, and a 41×57 crop."""
    frame, _ = generate_frame(np.random.default_rng(3))
    return [
        frame,
        frame.transpose(1, 0, 2).repeat(2, axis=0)[5:].copy(),
        frame[30:71, 40:97].copy(),
    ]


def make_segmentor_config(*steps, head=(), padding=None, test_cfg=None, **dataset):
    norm = {"norm_cfg": {"type": "SyncBN"}}
    head_options = {"channels": 8, "num_classes": 2, **norm}
    model = {
        "type": "EncoderDecoder",
        "data_preprocessor": {
            "type": "SegDataPreProcessor",
            **NORMALIZATION,
            "bgr_to_rgb": True,
            "size": (64, 64),
            "test_cfg": padding,
        },
        "backbone": {**_RESNET, **norm, "strides": (1, 2, 1, 1), "init_cfg": MISSING_PRETRAINED},
        "decode_head": {"type": "FCNHead", "in_channels": 64, **head_options, **dict(head)},
        "auxiliary_head": {"type": "FCNHead", "in_channels": 32, "in_index": 2, **head_options},
        "test_cfg": test_cfg or {"mode": "whole"},
    }
    load_masks, pack_inputs = {"type": "LoadAnnotations"}, {"type": "PackSegInputs"}
    train_pipeline = [LOAD_IMAGE, load_masks, {"type": "Resize", "scale": (64, 64)}, pack_inputs]
    dataset = {"type": "BaseSegDataset", **dataset}
    return _build_config(
        "mmseg", model, dataset, train_pipeline, [LOAD_IMAGE, *steps, load_masks, pack_inputs]
    )


def make_classifier_config(*steps, **dataset):
    model = {
        "type": "ImageClassifier",
        "backbone": {**_RESNET, "init_cfg": MISSING_PRETRAINED},
        "neck": {"type": "GlobalAveragePooling"},
        "head": {"type": "LinearClsHead", "num_classes": 4, "in_channels": 64},
    }
    pack_inputs = {"type": "PackInputs"}
    train_pipeline = [LOAD_IMAGE, {"type": "RandomResizedCrop", "scale": 48}, pack_inputs]
    dataset = {"type": "CustomDataset", **dataset}
    config = _build_config(
        "mmpretrain", model, dataset, train_pipeline, [LOAD_IMAGE, *steps, pack_inputs]
    )
    return {**config, "data_preprocessor": {"num_classes": 4, **NORMALIZATION, "to_rgb": True}}


def _build_config(scope, model, dataset, train_pipeline, test_pipeline):
    return {
        "default_scope": scope,
        "model": model,
        "train_dataloader": {"batch_size": 4, "dataset": {**dataset, "pipeline": train_pipeline}},
        "test_dataloader": {"dataset": {**dataset, "pipeline": test_pipeline}},
        "test_pipeline": test_pipeline,
        "optim_wrapper": _OPTIMIZER,
    }


def save_config_and_checkpoint(directory, config, classes=("background", "polyp")):
    """Write `config` and a seeded checkpoint to `directory`, and return their paths.

    The checkpoint's output layers have large weights.
    """
    directory.mkdir(parents=True, exist_ok=True)
    cfg = Config(copy.deepcopy(config), format_python_code=False)
    (directory / "stock.py").write_text(cfg.pretty_text)
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        state = MODELS.build(cfg.model).state_dict()
    for key, weight in state.items():
        if key.endswith(("conv_seg.weight", "fc.weight")):
            weight.normal_(std=2)
    meta = {"cfg": "raise SystemExit", "dataset_meta": {"classes": classes} if classes else {}}
    message_hub = {"log_scalars": {"loss": HistoryBuffer([1.0], [1])}}
    torch.save(
        {"meta": meta, "state_dict": state, "message_hub": message_hub}, directory / "iter_9.pth"
    )
    return directory / "iter_9.pth", directory / "stock.py"


def predict_with_mmseg(checkpoint, config, images):
    """Yield mmseg's (C, H, W) probabilities and label map for each RGB array in `images`."""
    from mmengine.model import revert_sync_batchnorm
    from mmseg.apis import inference_model, init_model

    model = revert_sync_batchnorm(init_model(str(config), str(checkpoint), "cpu")).eval()
    for image in images:
        result = inference_model(model, image[..., ::-1].copy())
        values = result.seg_logits.data
        probabilities = values if len(values) == 1 else values.softmax(dim=0)
        yield probabilities.numpy(), result.pred_sem_seg.data[0].numpy()


def predict_with_mmpretrain(checkpoint, config, images):
    from mmpretrain import ImageClassificationInferencer

    inferencer = ImageClassificationInferencer(str(config), str(checkpoint), device="cpu")
    return [inferencer(image[..., ::-1].copy())[0]["pred_scores"] for image in images]
