"""A `.safetensors` export is self-contained, and an untrusted one cannot execute code."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPOSITORY_ROOT, load_checkpoint
from safetensors import safe_open
from safetensors.torch import load, load_file, save_file
from upstream_models import (
    FINDINGS,
    make_classifier_config,
    make_segmentor_config,
    make_test_frames,
    save_config_and_checkpoint,
)

import enformer_mm as em
from enformer_mm.checkpoints import portable
from enformer_mm.configuration.loading import load_config
from enformer_mm.configuration.lookup import get_config_task
from enformer_mm.configuration.serialization import deserialize_config, serialize_config
from enformer_mm.data.synthetic import draw_polyp_set
from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.tasks.model_info import ModelInfo

TEST_PIPELINE, TRAIN_PIPELINE = (
    f"{split}_dataloader.dataset.pipeline" for split in ("test", "train")
)
MODULE, MARKER = "untrusted_module", "marker"
CODE = f"__import__('pathlib').Path('{MARKER}').touch()"
TIMM = {"type": "TIMMBackbone", "model_name": "test_resnet", "pretrained": False}
RESIZE = {"type": "Resize", "scale": (96, 64)}


@pytest.fixture(scope="module")
def exported_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exporters_home")
    config = make_segmentor_config(RESIZE, data_root=str(directory / "patients"))
    weights, config = save_config_and_checkpoint(directory, config)
    run = em.convert(weights, config=config, out=directory / "run")
    return em.export(run, directory / "model.safetensors").path


class MarkerPayload:
    def __reduce__(self):
        return Path.touch, (Path(MARKER),)


@pytest.fixture
def payload_directory(tmp_path, monkeypatch):
    """Yield a working directory with a module and a pickle that create `MARKER` if loaded."""
    (tmp_path / f"{MODULE}.py").write_text(f"{CODE}\nclass Net: pass\n")
    (tmp_path / "pkl").write_bytes(pickle.dumps(MarkerPayload()))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    assert MODULE not in sys.modules
    assert not (tmp_path / MARKER).exists()


def write_edited_copy(source, path, changes=(), tensors=(), **metadata):
    """Copy the safetensors file `source` to `path` without a checksum, and return `path`.

    Apply `changes`, a mapping from key path to value, to the embedded config.
    """
    with safe_open(source, "pt") as file:
        metadata = {**file.metadata(), "checksum": "", **metadata}
    config = json.loads(metadata["config"])
    for key_path, value in dict(changes).items():
        *parent_keys, leaf_key = key_path.split("/")
        node = config
        for key in parent_keys:
            node = node[int(key) if isinstance(node, list) else key]
        node[int(leaf_key) if isinstance(node, list) else leaf_key] = value
    save_file(load_file(source) | dict(tensors), path, {**metadata, "config": json.dumps(config)})
    return path


def assert_all_commands_reject(path, data, expected_message):
    for run_command in (
        lambda: em.Predictor(path),
        lambda: em.test(path, data=data, out="scores"),
        lambda: em.export(path, "again.safetensors"),
        lambda: em.export(path, "again.onnx"),
        lambda: em.train(start_from=path, data=data, work_dir="tuned", epochs=1, steps=1),
    ):
        with pytest.raises(em.UserError, match=expected_message):
            run_command()
    assert not Path("tuned").exists()


@pytest.mark.parametrize(
    ("key", "value", "expected_message"),
    [
        ("model/backbone/type", f"{MODULE}.Net", MODULE),
        ("model/backbone/type", MODULE, MODULE),
        ("model/backbone/type", f"mmseg.{MODULE}", MODULE),
        ("model/backbone/type", "VPD", "VPD"),
        ("custom_imports", {"imports": [MODULE]}, "custom_imports"),
        ("model/custom_imports", {"imports": [MODULE]}, "custom_imports"),
        ("model/backbone/_scope_", MODULE, "_scope_"),
        ("model/backbone", {**TIMM, "norm_layer": MODULE}, "norm_layer"),
        ("model/backbone", {**TIMM, "model_name": "hf-hub:nobody/nothing"}, "hf-hub"),
        ("model/backbone", {**TIMM, "model_name": "local-dir:."}, "local-dir"),
        ("model/backbone", {**TIMM, "pretrained": True}, "fetch weights"),
        ("model/backbone", {"type": "TIMMBackbone", "model_name": "test_resnet"}, "fetch weights"),
        ("model/backbone", {**TIMM, "checkpoint_path": "pkl"}, "checkpoint_path"),
        ("model/backbone", {**TIMM, "pretrained_cfg_overlay": {"file": "pkl"}}, "overlay"),
        ("model/pretrained", "pkl", "pretrained"),
        ("model/backbone/init_cfg", {"type": "Pretrained", "checkpoint": "pkl"}, "Pretrained"),
        ("model/decode_head/loss_decode", {"type": "DiceLoss", "class_weight": "pkl"}, "weight"),
        (
            f"{TRAIN_PIPELINE}/2",
            {"type": "RandomResize", "scale": 8, "resize_type": MODULE},
            MODULE,
        ),
        (
            f"{TRAIN_PIPELINE}/2",
            {"type": "RandomResize", "scale": 8, "resize_type": "Albu"},
            "Albu",
        ),
        (f"{TEST_PIPELINE}/0/backend_args", {"backend": "local"}, "backend_args"),
        (TEST_PIPELINE, "steps", "no list of steps"),
        ("model/test_cfg", {f"a': {CODE}, 'b": 1}, "the key"),
        ("model/test_cfg", {"lambda": 1}, "the key"),
        ("model/test_cfg/mode", "{{$HOME:x}}", "mode="),
        ("optim_wrapper.paramwise_cfg", {"custom_keys": {f"a': {CODE}, 'b": {}}}, "the key"),
        ("optim_wrapper.optimizer/lr", float("nan"), "lr=nan"),
        (f"{TEST_PIPELINE}/1/scale", 10**5, "scale="),
        ("model/data_preprocessor/test_cfg", {"size_divisor": 10**5}, "size_divisor="),
        ("model/neck", {"type": "MultiLevelNeck", "scales": [1000]}, "scales="),
        ("model/decode_head/channels", 10**6, "far larger"),
        ("model/backbone", {"type": "MixVisionTransformer", "embed_dims": 10**5}, "far larger"),
    ],
)
def test_commands_reject_unsafe_config(
    exported_path, payload_directory, synthetic_polyp_dataset, key, value, expected_message
):
    assert_all_commands_reject(
        write_edited_copy(exported_path, payload_directory / "x.safetensors", {key: value}),
        synthetic_polyp_dataset,
        expected_message,
    )


@pytest.mark.parametrize("name", ["{{$UNSET:\\x27+" + CODE + "+\\x27}}", {f"a': {CODE}, 'b": 1}])
def test_commands_reject_code_in_class_name(
    exported_path, payload_directory, synthetic_polyp_dataset, name
):
    path = write_edited_copy(
        exported_path, payload_directory / "x.safetensors", classes=json.dumps(["background", name])
    )
    assert_all_commands_reject(path, synthetic_polyp_dataset, "class name")


def test_fine_tuning_escapes_quotes_in_names(
    exported_path, payload_directory, synthetic_polyp_dataset
):
    text = f"a'\"\n{CODE}\n#"
    names = {"name": text, "classes": json.dumps(["background", text])}
    path = write_edited_copy(exported_path, payload_directory / "x.safetensors", **names)
    finetuned_run = em.train(
        start_from=path, data=synthetic_polyp_dataset, work_dir="tuned", epochs=1, steps=1
    )
    assert (
        em.Predictor(finetuned_run)(make_test_frames()[0]).mask.shape
        == make_test_frames()[0].shape[:2]
    )


def test_scales_cannot_enlarge_tensor(exported_path, payload_directory):
    tensors = {"x": torch.ones(1000, 1, dtype=torch.int8), "x:scales": torch.ones(1, 1000)}
    with pytest.raises(em.UserError, match="not a model"):
        em.Predictor(
            write_edited_copy(exported_path, payload_directory / "x.safetensors", tensors=tensors)
        )


def test_export_contains_no_local_paths(exported_path):
    contents = exported_path.read_bytes()
    assert "patients" in (exported_path.parent / "run/config.py").read_text()
    for path_fragment in ("exporters_home", "patients", "no/such", str(REPOSITORY_ROOT)):
        assert path_fragment.encode() not in contents


def test_float32_export_is_exact_and_int8_is_within_tolerance(exported_path, tmp_path):
    quantized = em.export(exported_path, tmp_path / "int8.safetensors", int8=True).path
    reexported = em.export(exported_path, tmp_path / "again.safetensors")
    expected, *export_outputs = (
        em.Predictor(model)(make_test_frames()[0]).probabilities
        for model in (exported_path.parent / "run", exported_path, reexported, quantized)
    )
    assert [np.array_equal(expected, actual) for actual in export_outputs] == [True, True, False]
    assert np.abs(expected - export_outputs[2]).max() < 0.05
    assert quantized.stat().st_size < 0.5 * exported_path.stat().st_size


def test_int8_export_preserves_integer_tensors(exported_path):
    index = torch.arange(144 * 144).reshape(144, 144) % 529  # As in Swin.
    contents = portable.encode_model(
        {"index": index}, em.Predictor(exported_path).info, {}, [], int8=True
    )
    assert load(contents)["index"].equal(index)


def test_export_omits_unserializable_train_pipeline(tmp_path, caplog):
    config = make_classifier_config(RESIZE)
    config["train_dataloader"]["dataset"]["pipeline"].insert(1, {"type": "Albu", "transforms": []})
    weights, config = save_config_and_checkpoint(tmp_path, config, FINDINGS)
    run = em.convert(weights, config=config, out=tmp_path / "run")
    assert b"Albu" not in em.export(run, tmp_path / "model.safetensors").path.read_bytes()
    assert "no augmentation" in caplog.text


@pytest.mark.parametrize(
    "path",
    [
        path
        for path in sorted((REPOSITORY_ROOT / "configs").rglob("*.py"))
        if "_base_" not in path.parts
    ],
    ids=lambda path: path.stem,
)
def test_shipped_config_serialization_round_trip(path):
    cfg = load_config(path)
    info = ModelInfo(
        cfg.name,
        get_config_task(cfg).from_settings(["a", "b"], {}),
        cfg.input_size,
        TrainingImageIndex(),
    )
    restored = deserialize_config(serialize_config(cfg, info, path), info, path)
    assert restored.model.type == cfg.model.type
    for loader in ("train_dataloader", "test_dataloader"):
        assert restored[loader].dataset.pipeline == cfg[loader].dataset.pipeline


def test_weight_average_merges_training_indices(tmp_path, seg_run, synthetic_polyp_dataset):
    draw_polyp_set(tmp_path / "more", 12, seed=1)
    short_run_options = dict(epochs=1, steps=2, device="cpu")
    load_from_options = {"load_from": str(seg_run / "best.pth")}
    finetuned_run, independent_run = (
        em.train(
            "demo_seg", data=data, work_dir=tmp_path / name, size=64, **short_run_options | options
        )
        for name, data, options in (
            ("tuned", tmp_path / "more", dict(cfg_options=load_from_options)),
            ("unrelated", synthetic_polyp_dataset, dict(seed=1)),
        )
    )
    averaged_model = em.export(seg_run, tmp_path / "mean.safetensors", average_with=[finetuned_run])
    key = "decode_head.conv_seg.weight"
    base_weights, finetuned_weights = (
        load_checkpoint(Path(run, "best.pth"))["state_dict"] for run in (seg_run, finetuned_run)
    )
    assert not torch.equal(base_weights[key], finetuned_weights[key])
    torch.testing.assert_close(
        load_file(averaged_model.path)[key], (base_weights[key] + finetuned_weights[key]) / 2
    )
    assert (
        em.Predictor(averaged_model).info.training_index
        == em.Predictor(finetuned_run).info.training_index
    )
    assert len(em.Predictor(averaged_model).info.training_index) > len(
        em.Predictor(seg_run).info.training_index
    )
    with pytest.raises(em.UserError, match="would be replaced"):
        em.export(seg_run, averaged_model.path)
    with pytest.raises(em.UserError, match="cannot be averaged"):
        em.export(seg_run, tmp_path / "nonsense.safetensors", average_with=independent_run)
