import shutil

import numpy as np
import pytest
import torch
from helpers import FORMAT_1_DIRECTORY, get_cli_error, run_cli

from enformer_mm.checkpoints.model import open_model
from enformer_mm.files.images import read_image
from enformer_mm.inference.explain import Explainer
from enformer_mm.postprocessing.resize import resize_frame


@pytest.mark.parametrize("run", ["seg_run", "cls_run"])
def test_grad_cam_agrees_with_captum(request, synthetic_polyp_dataset, run):
    attr = pytest.importorskip("captum.attr")
    explainer = Explainer(open_model(request.getfixturevalue(run)), "cpu")
    network, image = explainer.network, read_image(synthetic_polyp_dataset / "images/000.png")
    _, maps = explainer.compute_maps(image)
    pixels = torch.from_numpy(resize_frame(image, 64)).permute(2, 0, 1)[None].requires_grad_()

    def compute_target(x):
        return network(x).amax(dim=1) if run == "cls_run" else network(x).relu().sum(dim=(1, 2, 3))

    assert len(explainer.cam_layers) == 2
    for title, layer in explainer.cam_layers.items():
        cam = (
            attr.LayerGradCam(compute_target, layer)
            .attribute(pixels, relu_attributions=True)[0, 0]
            .detach()
            .numpy()
        )
        assert np.allclose(maps[title], (cam - cam.min()) / (np.ptp(cam) or 1), atol=1e-3)
    assert any(maps[title].any() for title in explainer.cam_layers)


def test_explain_writes_three_column_figure(tmp_path, seg_run, synthetic_polyp_dataset):
    run_cli("explain", seg_run, synthetic_polyp_dataset / "images/000.png", "--out", tmp_path)
    assert read_image(tmp_path / "explanations/000.png").shape[1] == 3 * 320


def test_explain_rejects_second_model_until_figures_are_deleted(tmp_path):
    first, second = FORMAT_1_DIRECTORY / "seg", FORMAT_1_DIRECTORY / "cls"
    arguments = FORMAT_1_DIRECTORY / "polyps/images/00.png", "--out", tmp_path
    figure_path = tmp_path / "explanations/00.png"
    run_cli("explain", first, *arguments)
    expected = figure_path.read_bytes()
    run_cli("predict", second, *arguments)  # Predictions do not conflict with figures.
    assert "model's checksum was" in get_cli_error("explain", second, *arguments)
    assert figure_path.read_bytes() == expected
    shutil.rmtree(figure_path.parent)
    run_cli("explain", second, *arguments)
    assert figure_path.read_bytes() != expected
