import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from helpers import (
    get_cli_error,
    make_noise_image,
    make_subprocess_environment,
    read_scores,
    run_cli,
    to_strings,
)

from enformer_mm import Predictor


@pytest.fixture(scope="module")
def onnx_path(tmp_path_factory, seg_run):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    run_cli("export", seg_run, path)
    return path


def test_exported_graph_accepts_any_size_and_batch(onnx_path, seg_run):
    session, predictor = onnxruntime.InferenceSession(onnx_path), Predictor(seg_run, "cpu")
    metadata = session.get_modelmeta().custom_metadata_map
    assert (json.loads(metadata["classes"]), metadata["threshold"]) == (
        ["background", "polyp"],
        "0.5",
    )
    for batch_size, height, width in ((1, 1, 1), (3, 37, 501), (1, 1080, 1920)):
        images = np.stack([make_noise_image(seed, height, width) for seed in range(batch_size)])
        (probabilities,) = session.run(None, {"images": images})
        assert (
            np.abs(
                probabilities - [prediction.probabilities for prediction in predictor(images)]
            ).max()
            < 1e-3
        )


def test_onnx_model_predicts_and_tests_without_torch(
    tmp_path, onnx_path, seg_run, synthetic_polyp_dataset
):
    program = (
        "import sys; from enformer_mm.cli import main; model, data = sys.argv[1:]\n"
        "main(['predict', model, data + '/images/000.png', '--out', 'predicted'])\n"
        "main(['test', model, '--data', data, '--out', 'tested'])\n"
        "assert not {'torch', 'mmengine'} & sys.modules.keys()"
    )
    subprocess.run(
        to_strings(sys.executable, "-c", program, onnx_path, synthetic_polyp_dataset),
        cwd=tmp_path,
        check=True,
    )
    actual, expected = (
        read_scores(directory)["sets"]["polyps"]
        for directory in (tmp_path / "tested", seg_run / "test")
    )
    assert (actual["images"], actual["mDice"]) == pytest.approx(
        (expected["images"], expected["mDice"]), abs=1e-4
    )


def test_inaccurate_export_leaves_no_file(tmp_path, seg_run, monkeypatch):
    from enformer_mm.deployment.graph import EndToEndGraph

    forward = EndToEndGraph.forward
    monkeypatch.setattr(EndToEndGraph, "forward", lambda self, images: forward(self, images) + 0.01)
    assert "differs from PyTorch" in get_cli_error("export", seg_run, tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_export_does_not_report_programming_error_as_user_error(tmp_path, seg_run, monkeypatch):
    monkeypatch.setattr("enformer_mm.inference.export_verification.embed_metadata", None)
    with pytest.raises(TypeError, match="not callable"):
        run_cli("export", seg_run, tmp_path / "a.onnx")


# The large-map lowering adds nodes, which are a large fraction of this small model's file.
@pytest.mark.parametrize(
    ("use_large_map_lowering", "max_size_ratio"), [(False, 1 / 2), (True, 2 / 3)]
)
def test_int8_export_shrinks_file_and_preserves_masks(
    tmp_path,
    onnx_path,
    seg_run,
    synthetic_polyp_dataset,
    capsys,
    monkeypatch,
    use_large_map_lowering,
    max_size_ratio,
):
    monkeypatch.setattr("enformer_mm.inference.export_verification.CALIBRATION_IMAGE_COUNT", 8)
    if use_large_map_lowering:
        monkeypatch.setattr("enformer_mm.deployment.float32_lowering._SMALL_MAP", 0)
        monkeypatch.setattr("enformer_mm.deployment.int8_lowering._TALL_MAP", 32)
    run_cli("export", seg_run, tmp_path / "a.onnx", "--int8", "--data", synthetic_polyp_dataset)
    assert "mDice on 7 validation images" in capsys.readouterr().out
    assert (tmp_path / "a.onnx").stat().st_size < onnx_path.stat().st_size * max_size_ratio
    image = synthetic_polyp_dataset / "images/000.png"
    assert (
        np.mean(Predictor(tmp_path / "a.onnx")(image).mask != Predictor(onnx_path)(image).mask)
        < 0.01
    )


@pytest.mark.parametrize(
    "module",
    [
        "inference.cached_backend",
        "inference.onnx_backend",
        "deployment",
        "checkpoints.onnx_session",
    ],
)
def test_onnx_runtime_stores_no_telemetry(tmp_path, module):
    environment = make_subprocess_environment(HOME=tmp_path, XDG_CACHE_HOME=tmp_path)
    environment.pop("ORT_DISABLE_TELEMETRY", None)
    code = f"import enformer_mm.{module}, os; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).strip() == b"1"
    assert list(tmp_path.iterdir()) == []
