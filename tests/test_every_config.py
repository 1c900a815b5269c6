"""Every shipped config through a training step, saving, loading, predicting and exporting."""

import shutil

import numpy as np
import pytest
import torch
from fast_training import fast_training  # noqa: F401
from helpers import SMALL_CPU_OPTIONS, get_cli_error, make_noise_image, run_cli

from enformer_mm import Predictor
from enformer_mm.configuration.loading import load_config
from enformer_mm.data.synthetic import draw_polyp_set, generate_class_dataset
from enformer_mm.files.shipped import list_shipped_configs

ALIASES = {"enformer_lite"}
# Repeated blocks add export time but no new layer type. test_published.py runs the full depths.
DEPTH_OPTIONS_BY_MODEL_PREFIX = {
    "coat_lite": ["serial_depths=[2,1,1,1]"],
    "pvt_v2": ["depths=[1,1,1,1]"],
    "resnet50.a1": ["layers=[1,1,1,1]"],
    "vit_base": ["depth=4", "out_indices=[0,1,2,3]"],
}


def list_depth_overrides(cfg):
    """Return the --cfg-options that remove repeated blocks from the large encoders of `cfg`."""
    return [
        f"model.encoders.{index}.{option}"
        for index, encoder in enumerate(cfg.model.get("encoders", []))
        for prefix, options in DEPTH_OPTIONS_BY_MODEL_PREFIX.items()
        if encoder.get("model_name", "").startswith(prefix)
        for option in options
    ]


@pytest.mark.parametrize("name", [name for name in list_shipped_configs() if name not in ALIASES])
def test_config_trains_and_exports(tmp_path, name, monkeypatch):
    missing_gradient_counts, step = [], torch.optim.Optimizer.zero_grad

    def count_missing_gradients(optimizer, *args, **kwargs):
        trained = [
            p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
        ]
        missing_gradient_counts.append(sum(parameter.grad is None for parameter in trained))
        step(optimizer, *args, **kwargs)

    monkeypatch.setattr(torch.optim.Optimizer, "zero_grad", count_missing_gradients)
    cfg = load_config(name)
    is_classifier = cfg.default_scope == "mmpretrain"
    (generate_class_dataset if is_classifier else draw_polyp_set)(tmp_path / "data", 4)
    run, size = tmp_path / "run", 128 if name == "pan" else 64
    options = [
        "--no-pretrained",
        "--end-to-end",
        "--epochs",
        1,
        "--steps",
        1,
        "--size",
        size,
        "--device",
        "cpu",
    ]
    run_cli(
        "train",
        name,
        "--data",
        tmp_path / "data",
        "--work-dir",
        run,
        *options,
        "--cfg-options",
        "total_batch_size=2",
        *list_depth_overrides(cfg),
    )
    assert missing_gradient_counts == [0]

    run_cli("export", run, tmp_path / "model.onnx")
    image = make_noise_image(0, 90, 70)
    expected, exported = (
        Predictor(model, "cpu")(image).values for model in (run, tmp_path / "model.onnx")
    )
    shutil.rmtree(tmp_path)
    assert expected.shape == ((4,) if is_classifier else (90, 70))
    assert np.abs(expected - exported).max() < 1e-3


def test_flattened_alias_equals_its_target(tmp_path, capsys):
    run_cli("config", "enformer_lite")
    (tmp_path / "enformer_lite_small.py").write_text(capsys.readouterr().out)
    assert (
        load_config(tmp_path / "enformer_lite_small.py").to_dict()
        == load_config("enformer_lite_small").to_dict()
    )


def test_pan_rejects_a_size_below_128(tmp_path, synthetic_polyp_dataset):
    options = [
        "--data",
        synthetic_polyp_dataset,
        "--work-dir",
        tmp_path,
        "--no-pretrained",
        *SMALL_CPU_OPTIONS,
    ]
    assert "at least 128" in get_cli_error("train", "pan", *options)
