"""Conversion of upstream mmseg and mmpretrain models, compared with those libraries' inference."""

import shutil

import cv2
import numpy as np
import pytest
import torch
from helpers import get_cli_error, load_checkpoint, read_scores, run_cli
from upstream_models import (
    FINDINGS,
    make_classifier_config,
    make_segmentor_config,
    make_test_frames,
    predict_with_mmpretrain,
    predict_with_mmseg,
    save_config_and_checkpoint,
)

import enformer_mm as em
from enformer_mm.checkpoints.model import open_model
from enformer_mm.checkpoints.torch_files import read_torch_file
from enformer_mm.data.synthetic import draw_polyp_set


def truncate_backbone(config):
    """Reduce the ResNet in `config` to one stage, since ONNX export time grows with depth."""
    one_stage = {"num_stages": 1, "strides": (2,), "dilations": (1,), "out_indices": (0,)}
    config["model"]["backbone"].update(one_stage, base_channels=64)
    config["model"].get("auxiliary_head", {}).update(in_channels=64, in_index=0)
    return config


FIXED_RESIZE = {"type": "Resize", "scale": (96, 64)}
KEEP_RATIO_RESIZE = {"type": "Resize", "scale": (120, 72), "keep_ratio": True}
SLIDING_WINDOW = {"mode": "slide", "crop_size": (48, 48), "stride": (32, 32)}
CENTER_CROP = {"type": "CenterCrop", "crop_size": 48}
SHORT_EDGE_RESIZE = {"type": "ResizeEdge", "scale": 56}
SEGMENTORS = {
    "fixed": make_segmentor_config(FIXED_RESIZE, head={"align_corners": True}),
    "ratio": make_segmentor_config(
        KEEP_RATIO_RESIZE, head={"type": "PSPHead"}, padding={"size_divisor": 32}
    ),
    "padded": make_segmentor_config(KEEP_RATIO_RESIZE, padding={"size": (96, 96)}),
    "unresized": make_segmentor_config(head={"out_channels": 1, "threshold": 0.6}),
    "slide": make_segmentor_config(FIXED_RESIZE, head={"out_channels": 1}, test_cfg=SLIDING_WINDOW),
    "resize_frame": make_segmentor_config(
        {"type": "ResizeFrame", "size": 64}, head={"type": "DAHead", "pam_channels": 4}
    ),
}
for segmentor_config in SEGMENTORS.values():
    truncate_backbone(segmentor_config)
SEGMENTORS["segformer"] = make_segmentor_config(KEEP_RATIO_RESIZE, head={"in_channels": 16})
SEGMENTORS["segformer"]["model"]["backbone"] = {
    "type": "MixVisionTransformer",
    "embed_dims": 8,
    "num_stages": 2,
    "num_layers": [1, 1],
    "num_heads": [1, 2],
    "patch_sizes": [7, 3],
    "strides": [4, 2],
    "sr_ratios": [2, 1],
    "out_indices": (0, 1),
    "drop_path_rate": 0.1,
}
CLASSIFIERS = {
    "crop": make_classifier_config(SHORT_EDGE_RESIZE, CENTER_CROP),
    "pillow": make_classifier_config(
        {**SHORT_EDGE_RESIZE, "backend": "pillow", "interpolation": "bicubic"}, CENTER_CROP
    ),
    "efficientnet": make_classifier_config({"type": "EfficientNetCenterCrop", "crop_size": 48}),
}
# "pillow" keeps its depth: one stage amplifies the rounding differences of its ONNX resize.
truncate_backbone(CLASSIFIERS["crop"])
truncate_backbone(CLASSIFIERS["efficientnet"])


@pytest.fixture(scope="module")
def small_polyp_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "polyps"
    draw_polyp_set(directory, 12)
    return directory


def convert_model(directory, config, *classes, **options):
    weights, config = save_config_and_checkpoint(directory, config, *classes)
    return em.convert(weights, config=config, out=directory / "run", **options), weights, config


def iter_model_formats(run, directory):
    """Yield (model, tolerance) pairs for `run` and its exports, written to `directory`.

    The tolerance applies to the comparison with the upstream output.
    """
    yield run, 1e-5
    yield em.export(run, directory / "model.safetensors"), 1e-5
    yield em.export(run, directory / "model.onnx"), 1e-3


@pytest.mark.parametrize("name", SEGMENTORS)
def test_converted_segmentor_matches_mmseg(tmp_path, name):
    run, *model_files = convert_model(tmp_path, SEGMENTORS[name])
    expected = list(predict_with_mmseg(*model_files, make_test_frames()))
    assert np.ptp(expected[0][0][-1]) > 0.05
    for model, tolerance in iter_model_formats(run, tmp_path):
        for result, (values, labels) in zip(
            em.Predictor(model)(make_test_frames()), expected, strict=True
        ):
            assert np.abs(result.probabilities - values[-1]).max() < tolerance
            assert np.mean(result.mask != labels) < 1e-3


def test_converted_cascade_matches_mmseg_on_three_classes(tmp_path):
    config = truncate_backbone(make_segmentor_config(KEEP_RATIO_RESIZE, head={"num_classes": 3}))
    first_head = config["model"]["decode_head"]
    heads = [first_head, {**first_head, "type": "OCRHead", "ocr_channels": 4}]
    config["model"].update(type="CascadeEncoderDecoder", num_stages=2, decode_head=heads)
    run, *model_files = convert_model(tmp_path, config, ("background", "adenoma", "hyperplastic"))
    expected = list(predict_with_mmseg(*model_files, make_test_frames()))
    for model, tolerance in iter_model_formats(run, tmp_path):
        for result, (values, _) in zip(
            em.Predictor(model)(make_test_frames()), expected, strict=True
        ):
            assert np.abs(result.values - values[1:]).max() < tolerance


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_converted_classifier_matches_mmpretrain(tmp_path, name):
    run, *model_files = convert_model(tmp_path, CLASSIFIERS[name], FINDINGS)
    expected = predict_with_mmpretrain(*model_files, make_test_frames())
    assert np.abs(expected[0] - expected[1]).max() > 0.005
    for model, tolerance in iter_model_formats(run, tmp_path):
        for result, values in zip(em.Predictor(model)(make_test_frames()), expected, strict=True):
            assert result.probabilities == pytest.approx(
                dict(zip(FINDINGS, values, strict=True)), abs=tolerance
            )


@pytest.mark.parametrize(
    ("name", "threshold"), [("unresized", 0.6), ("slide", 0.3), ("fixed", 0.5)]
)
def test_conversion_preserves_single_channel_threshold(tmp_path, name, threshold):
    model = open_model(*save_config_and_checkpoint(tmp_path, SEGMENTORS[name])[::-1])
    assert model.info.task.point.threshold == threshold


@pytest.fixture
def upstream_model_with_data(tmp_path, synthetic_polyp_dataset):
    """Write an upstream checkpoint, a config and an mmseg dataset (8 training, 4 test images)."""
    for index, path in enumerate(sorted((synthetic_polyp_dataset / "masks").iterdir())[:12]):
        split = "train" if index < 8 else "val"
        for subdirectory in ("img_dir", "ann_dir"):
            (tmp_path / "data" / subdirectory / split).mkdir(parents=True, exist_ok=True)
        shutil.copy(
            synthetic_polyp_dataset / "images" / path.name, tmp_path / "data/img_dir" / split
        )
        cv2.imwrite(
            str(tmp_path / "data/ann_dir" / split / path.name), cv2.imread(str(path), 0) // 255
        )
    config = make_segmentor_config(
        KEEP_RATIO_RESIZE, data_root=str(tmp_path / "data"), metainfo={"classes": ("bg", "lesion")}
    )
    for loader, split in (("train_dataloader", "train"), ("test_dataloader", "val")):
        data_prefix = {"img_path": f"img_dir/{split}", "seg_map_path": f"ann_dir/{split}"}
        config[loader]["dataset"]["data_prefix"] = data_prefix
    train_loader = truncate_backbone(config)["train_dataloader"]
    train_loader["dataset"] = {
        "type": "RepeatDataset",
        "times": 2,
        "dataset": train_loader["dataset"],
    }
    return save_config_and_checkpoint(tmp_path, config, None)


def test_upstream_model_is_evaluated_on_configured_test_dataset(tmp_path, upstream_model_with_data):
    weights, config = upstream_model_with_data
    paths = sorted((tmp_path / "data/img_dir/val").iterdir())
    masks = [cv2.imread(str(tmp_path / "data/ann_dir/val" / path.name), 0) for path in paths]
    predictions = predict_with_mmseg(
        weights, config, [cv2.imread(str(path))[..., ::-1] for path in paths]
    )
    dice = [
        2 * (labels * mask).sum() / (labels.sum() + mask.sum())
        for (_, labels), mask in zip(predictions, masks, strict=True)
        if mask.any()
    ]
    run_cli("test", config, weights, "--out", tmp_path / "out")
    (result,) = read_scores(tmp_path / "out")["sets"].values()
    assert result["Dice"] == pytest.approx(np.mean(dice), abs=1e-3)


def test_scoring_excludes_training_images_of_config(
    tmp_path, upstream_model_with_data, synthetic_polyp_dataset
):
    weights, config = upstream_model_with_data
    run_cli("convert", weights, "--config", config, "--out", tmp_path / "run")
    assert open_model(tmp_path / "run").info.task.classes == ("lesion",)
    run_cli("test", tmp_path / "run", "--data", synthetic_polyp_dataset, "--out", tmp_path / "out")
    assert len((tmp_path / "out/per_image.csv").read_text().splitlines()) - 1 == 70 - 8


def test_convert_infers_missing_classes_from_data(tmp_path, synthetic_class_dataset):
    weights, config = save_config_and_checkpoint(tmp_path, CLASSIFIERS["crop"], None)
    command = ("convert", weights, "--config", config, "--out", tmp_path / "run")
    assert "--data" in get_cli_error(*command)
    run_cli(*command, "--data", synthetic_class_dataset)
    info = open_model(tmp_path / "run").info
    assert (list(info.task.classes), len(info.training_index)) == (FINDINGS, 60)


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (("polyp", "background"), "background must come first"),
        (("background", "a", "b"), "num_classes=2"),
        (("background", "{{$HOME:x}}"), "would expand"),
    ],
)
def test_convert_rejects_invalid_class_names(tmp_path, classes, message):
    with pytest.raises(em.UserError, match=message):
        convert_model(tmp_path, SEGMENTORS["fixed"], classes)
    assert not (tmp_path / "run").exists()


def test_checkpoint_sets_classes_of_shipped_config(tmp_path, cls_run):
    run = em.convert(cls_run / "best.pth", config="demo_cls", out=tmp_path / "run")
    original, converted = (em.Predictor(model) for model in (cls_run, run))
    assert (
        original(make_test_frames()[0]).probabilities
        == converted(make_test_frames()[0]).probabilities
    )
    assert converted.info.training_index == original.info.training_index


def test_int8_export_approximates_converted_model(tmp_path, small_polyp_dataset):
    run, *_ = convert_model(tmp_path, SEGMENTORS["ratio"])
    quantized = em.export(run, tmp_path / "model.onnx", int8=True, data=small_polyp_dataset)
    float_probabilities, int8_probabilities = (
        em.Predictor(model)(make_test_frames()[0]).probabilities for model in (run, quantized)
    )
    assert 0 < np.abs(float_probabilities - int8_probabilities).mean() < 0.02


def test_convert_rejects_mismatched_config(tmp_path):
    weights, _ = save_config_and_checkpoint(tmp_path / "a", SEGMENTORS["fixed"])
    _, config = save_config_and_checkpoint(tmp_path / "b", SEGMENTORS["ratio"])
    assert "do not fit" in get_cli_error(
        "convert", weights, "--config", config, "--out", tmp_path / "run"
    )
    assert "give --config" in get_cli_error("convert", weights, "--out", tmp_path / "run")


def test_convert_overwrites_only_config_of_interrupted_conversion(tmp_path):
    run, weights, config = convert_model(tmp_path, SEGMENTORS["fixed"])
    command = ("convert", weights, "--config", config, "--out", run.path)
    assert "already holds a run" in get_cli_error(*command)
    (run.path / "best.pth").rename(run.path / ".best.pth.partial")
    run_cli(*command)
    assert sorted(path.name for path in run.path.iterdir()) == ["best.pth", "config.py"]

    (run.path / "best.pth").unlink()
    (run.path / "splits.json").touch()  # As during the first epoch of `train`.
    assert "already holds a run" in get_cli_error(*command)
    (run.path / "splits.json").unlink()
    edited_source = (run.path / "config.py").read_text() + "# Edited.\n"
    (run.path / "config.py").write_text(edited_source)
    assert "already holds a run" in get_cli_error(*command)
    assert (run.path / "config.py").read_text() == edited_source


def test_size_option_makes_any_pipeline_exportable(tmp_path, caplog):
    run, weights, config = convert_model(
        tmp_path,
        truncate_backbone(make_segmentor_config(KEEP_RATIO_RESIZE, test_cfg=SLIDING_WINDOW)),
    )
    assert "--size" in get_cli_error("export", run.path, tmp_path / "model.onnx")
    square_run = em.convert(weights, config=config, out=tmp_path / "square", size=64)
    assert "resized to 64×64" in caplog.text
    _, reference_config = save_config_and_checkpoint(
        tmp_path / "reference",
        truncate_backbone(make_segmentor_config({"type": "ResizeFrame", "size": 64})),
    )
    ((expected, _),) = predict_with_mmseg(weights, reference_config, make_test_frames()[:1])
    result = em.Predictor(em.export(square_run, tmp_path / "model.onnx"))(make_test_frames()[0])
    assert np.abs(result.probabilities - expected[1]).max() < 1e-3


def test_convert_accepts_lazy_import_config(tmp_path):
    run, weights, config = convert_model(tmp_path, CLASSIFIERS["crop"], FINDINGS)
    imports = "from mmpretrain.models import ResNet\nfrom mmpretrain.datasets import ResizeEdge\n"
    text = config.read_text().replace("'ResNet'", "ResNet").replace("'ResizeEdge'", "ResizeEdge")
    (lazy_config := tmp_path / "lazy.py").write_text(imports + text.replace("'mmpretrain'", "None"))
    lazy_run = em.convert(weights, config=lazy_config, out=tmp_path / "lazy")
    exported = em.Predictor(em.export(lazy_run, tmp_path / "model.safetensors"))
    assert (
        exported(make_test_frames()[0]).probabilities
        == em.Predictor(run)(make_test_frames()[0]).probabilities
    )


def test_convert_uses_ema_weights(tmp_path):
    weights, config = save_config_and_checkpoint(tmp_path, CLASSIFIERS["crop"], FINDINGS)
    saved = read_torch_file(weights)
    non_ema_weights = {f"module.{key}": value * 0 for key, value in saved["state_dict"].items()}
    contents = {
        "meta": saved["meta"],
        "state_dict": saved["state_dict"],
        "ema_state_dict": non_ema_weights,
    }
    torch.save(contents, weights)
    result = em.Predictor(em.convert(weights, config=config, out=tmp_path / "run"))(
        make_test_frames()[0]
    )
    assert result.values == pytest.approx(
        predict_with_mmpretrain(weights, config, make_test_frames()[:1])[0], abs=1e-5
    )


@pytest.mark.parametrize("task", ["segmentor", "classifier"])
def test_converted_model_supports_explain_and_fine_tuning(
    tmp_path, small_polyp_dataset, synthetic_class_dataset, task
):
    if task == "segmentor":
        (run, *_), data = convert_model(tmp_path, SEGMENTORS["ratio"]), small_polyp_dataset
    else:
        (run, *_), data = (
            convert_model(tmp_path, CLASSIFIERS["crop"], list("abcd")),
            synthetic_class_dataset,
        )
    (figure,) = em.explain(run, next(data.rglob("*.png")), out=tmp_path / "why").figures
    assert cv2.imread(str(figure)).std() > 10
    initial_model = em.export(run, tmp_path / "model.safetensors") if task == "classifier" else run
    finetuned_run = em.train(
        start_from=initial_model, data=data, work_dir=tmp_path / "tuned", epochs=1, steps=2
    )
    key = "backbone.conv1.weight"
    initial_weight, finetuned_weight = (
        load_checkpoint(path)["state_dict"][key]
        for path in (run.path / "best.pth", finetuned_run.path / "last.pth")
    )
    assert not torch.equal(initial_weight, finetuned_weight)
    assert (
        torch.cosine_similarity(initial_weight.flatten(), finetuned_weight.flatten(), dim=0) > 0.9
    )
    assert em.Predictor(finetuned_run)(make_test_frames()[0]).values.max() <= 1
