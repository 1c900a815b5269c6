"""This package's components under OpenMMLab's scripts and APIs, with docs/reuse.md's configs."""

import re
import textwrap
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import pytest
from forked import run_forked
from helpers import (
    REPOSITORY_ROOT,
    get_cli_error,
    load_checkpoint,
    read_csv_rows,
    read_scores,
    to_strings,
)
from mmseg.registry import DATASETS
from upstream_models import (
    FINDINGS,
    make_classifier_config,
    make_segmentor_config,
    make_test_frames,
    predict_with_mmseg,
    save_config_and_checkpoint,
)

import enformer_mm.cls
import enformer_mm.seg
from enformer_mm.configuration.upstream_datasets import is_table_dataset
from enformer_mm.files.images import read_image
from enformer_mm.files.maps import read_map
from enformer_mm.seg.datasets import PolypDataset


def run_upstream_tool(package, tool, *arguments, cwd):
    script = Path(find_spec(package).origin).with_name(".mim") / "tools" / f"{tool}.py"
    return run_forked(script, *arguments, cwd=cwd)


@pytest.fixture
def project_directory(tmp_path, synthetic_polyp_dataset):
    """Return a directory with the configs from docs/reuse.md and the datasets they reference."""
    page = (REPOSITORY_ROOT / "docs/reuse.md").read_text()
    for name, text in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    (tmp_path / "data/three/labels").mkdir(parents=True)
    (tmp_path / "data/polyp").symlink_to(synthetic_polyp_dataset)
    (tmp_path / "data/three/images").mkdir()
    for path in sorted((synthetic_polyp_dataset / "images").iterdir())[:4]:
        image = cv2.resize(cv2.imread(str(path)), (128, 128))
        cv2.imwrite(str(tmp_path / "data/three/images" / path.name), image)
        cv2.imwrite(str(tmp_path / "data/three/labels" / path.name), image[..., 1] // 86)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "score"),
    [("cb_uper", "mIoU"), ("resnet_fusion", "polyp/mDice"), ("segformer", "polyp/mDice")],
)
def test_mmseg_scripts_train_and_test_documented_configs(
    project_directory, name, score, monkeypatch
):
    short_run_options = ["--cfg-options", "train_cfg.max_iters=2", "model.backbone.init_cfg=None"]
    run_upstream_tool(
        "mmseg",
        "train",
        f"{name}.py",
        "--work-dir",
        "run",
        *short_run_options,
        cwd=project_directory,
    )
    if name == "resnet_fusion":
        resumed = run_upstream_tool(
            "mmseg",
            "train",
            f"{name}.py",
            "--work-dir",
            "run",
            "--resume",
            *short_run_options,
            cwd=project_directory,
        )
        assert "resumed epoch: 0, iter: 2" in resumed
    assert re.search(
        rf"{score}: \d",
        run_upstream_tool("mmseg", "test", f"{name}.py", "run/iter_2.pth", cwd=project_directory),
    )
    monkeypatch.chdir(project_directory)
    run = enformer_mm.convert("run/iter_2.pth", config=f"run/{name}.py", out="converted")
    ((expected, _),) = predict_with_mmseg(
        "run/iter_2.pth", f"run/{name}.py", make_test_frames()[:1]
    )
    values = enformer_mm.Predictor(run)(make_test_frames()[0]).values
    assert np.abs(values - expected[-max(len(expected) - 1, 1) :]).max() < 1e-4
    if name == "cb_uper":  # Its config tests on its training directory.
        assert "every one of these" in get_cli_error("test", f"{name}.py", "run/iter_2.pth")
    else:
        (scores,) = enformer_mm.test(f"{name}.py", "run/iter_2.pth", out="scores").sets.values()
        assert scores["images"] == 7


def test_enformer_runner_trains_on_upstream_dataset(project_directory, monkeypatch):
    monkeypatch.chdir(project_directory)
    (project_directory / "data/three/fold.txt").write_text("000")
    settings = """
        _base_ = "cb_uper.py"
        runner_type = "EnformerRunner"
        train_cfg = dict(_delete_=True, by_epoch=True, max_epochs=1)
        train_dataloader = dict(sampler=dict(type="DefaultSampler"))
    """
    (project_directory / "custom.py").write_text(textwrap.dedent(settings))
    run = enformer_mm.train("custom.py", work_dir="run", device="cpu")
    assert "every one of these" in get_cli_error("test", run.path)
    assert enformer_mm.train(start_from=run, work_dir="tuned", epochs=1).history

    config_source = (
        '_base_ = "cb_uper.py"\ntest_dataloader = dict(dataset=dict(ann_file="fold.txt"))'
    )
    (project_directory / "listed.py").write_text(config_source)
    assert "Name them with --data" in get_cli_error("test", "listed.py", run.path / "best.pth")


def test_is_table_dataset_accepts_subclasses():
    DATASETS.register_module("Derived", force=True, module=type("Derived", (PolypDataset,), {}))
    names = ("Derived", "mmseg.PolypDataset", "BaseSegDataset")
    assert [is_table_dataset({"type": name}) for name in names] == [True, True, False]


def test_mmseg_test_script_scores_trained_run(tmp_path, seg_run):
    run_upstream_tool(
        "mmseg",
        "test",
        seg_run / "config.py",
        seg_run / "best.pth",
        "--out",
        "out",
        "--tta",
        cwd=tmp_path,
    )
    assert read_scores(tmp_path / "out")["sets"]["polyps"]["Dice"] > 0.8


def test_mmseg_inference_apis_reproduce_saved_maps(seg_run, synthetic_polyp_dataset):
    from mmseg.apis import MMSegInferencer, inference_model, init_model

    files = to_strings(seg_run / "config.py", seg_run / "best.pth")
    model, inferencer = init_model(*files, device="cpu"), MMSegInferencer(*files, device="cpu")
    assert model.dataset_meta["classes"] == ("background", "polyp")
    saved = sorted((seg_run / "test/maps/polyps").glob("*.png"))[0]
    path = str(synthetic_polyp_dataset / "images" / saved.name)
    for source in (cv2.imread(path), path):
        for result in (inference_model(model, source), inferencer(source, return_datasamples=True)):
            assert np.abs(result.seg_logits.data[0].numpy() - read_map(saved) / 65535).max() < 1e-4


def test_mmseg_inference_decodes_tiff_with_enformer_backend(seg_run, real_data_directory):
    from mmseg.apis import inference_model, init_model

    model = init_model(*to_strings(seg_run / "config.py", seg_run / "best.pth"), device="cpu")
    tiff = inference_model(model, str(real_data_directory / "as-shipped/clinicdb/Original/1.tif"))
    png = inference_model(
        model, read_image(real_data_directory / "polyp/TrainDataset/images/1.png")[..., ::-1]
    )
    assert tiff.seg_logits.data.equal(png.seg_logits.data)


def test_mmpretrain_script_trains_shipped_config(tmp_path, synthetic_class_dataset):
    options = [
        f"{split}_dataloader.dataset.data_root={synthetic_class_dataset}"
        for split in ("train", "val")
    ]
    options += ["train_cfg.max_epochs=1", "train_dataloader.sampler.max_steps=1"]
    run_upstream_tool(
        "mmpretrain",
        "train",
        REPOSITORY_ROOT / "configs/demo_cls.py",
        "--work-dir",
        "run",
        "--cfg-options",
        *options,
        cwd=tmp_path,
    )
    assert len(load_checkpoint(tmp_path / "run/best.pth")["meta"]["dataset_meta"]["classes"]) == 4


@pytest.mark.parametrize(
    "order", ["load_segmentor, load_classifier", "load_classifier, load_segmentor"]
)
def test_both_inference_apis_run_in_one_process(tmp_path, order):
    resize = {"type": "Resize", "scale": (64, 64)}
    seg = save_config_and_checkpoint(tmp_path / "seg", make_segmentor_config(resize))
    cls = save_config_and_checkpoint(tmp_path / "cls", make_classifier_config(resize), FINDINGS)
    script = f"""
import enformer_mm.cls, enformer_mm.seg, numpy
from mmpretrain import ImageClassificationInferencer
from mmseg.apis import inference_model, init_model

def load_segmentor():
    model = init_model(*{to_strings(*seg[::-1])}, "cpu")
    return lambda frame: inference_model(model, frame).seg_logits.shape

def load_classifier():
    inferencer = ImageClassificationInferencer(*{to_strings(*cls[::-1])}, device="cpu")
    return lambda frame: inferencer(frame)[0]["pred_scores"].shape

models = [load() for load in ({order})]
print(sorted(model(numpy.zeros((40, 50, 3), "uint8")) for model in models))
"""
    assert run_forked("-c", script).endswith("[(4,), (40, 50)]\n")


def test_mmpretrain_inferencer_reproduces_saved_scores(cls_run, synthetic_class_dataset):
    from mmpretrain import ImageClassificationInferencer

    row = read_csv_rows(cls_run / "test/per_image.csv")[0]
    inferencer = ImageClassificationInferencer(
        *to_strings(cls_run / "config.py", cls_run / "best.pth"), device="cpu"
    )
    (result,) = inferencer(str(synthetic_class_dataset / f"{row['image']}.png"))
    assert result["pred_class"] == row["predicted"]
    assert result["pred_scores"] == pytest.approx(
        [float(v) for k, v in row.items() if k.startswith("p(")], abs=1e-5
    )


@pytest.mark.skipif(find_spec("mmcv._ext") is not None, reason="mmcv is compiled here")
def test_missing_operator_names_required_package():
    import torch
    from mmcv.ops import nms

    with pytest.raises(NotImplementedError, match="full mmcv"):
        nms(torch.zeros(1, 4), torch.zeros(1), 0.5)


def test_multimodal_models_are_disabled_with_transformers_5(monkeypatch):
    import importlib

    from mmpretrain.utils import dependency

    for version, is_enabled in (("4.40.0", True), ("5.1.0", False)):
        monkeypatch.setattr(dependency, "WITH_MULTIMODAL", True)
        monkeypatch.setattr("importlib.metadata.version", lambda name, version=version: version)
        importlib.reload(enformer_mm.compat.multimodal)
        assert dependency.WITH_MULTIMODAL is is_enabled


def test_albumentations_update_check_is_disabled(tmp_path):
    stub_source = "import os; print(os.getenv('NO_ALBUMENTATIONS_UPDATE')); raise SystemExit"
    (tmp_path / "albumentations.py").write_text(stub_source)
    program = """
import os, sys
os.environ.pop("NO_ALBUMENTATIONS_UPDATE", None)
sys.path.insert(0, os.getcwd())
import enformer_mm.seg
"""
    assert run_forked("-c", program, cwd=tmp_path).strip() == "1"
