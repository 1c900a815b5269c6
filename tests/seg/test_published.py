"""Conversion of the checkpoints that the original authors published."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import get_cli_error, run_cli

from enformer_mm.checkpoints.model import open_model
from enformer_mm.components.network import load_network

PARAMETER_COUNTS = {
    "enformer_lite_mini": 14_321_092,
    "enformer_lite_small": 23_148_036,
    "enformer_lite_medium": 48_008_004,
    "enformer_lite_large": 72_030_532,
    "enformer": 54_966_116,
    "fcbformer": 52_962_337,
    "pranet": 30_498_319,
    "polyp_pvt": 25_107_604,
}


@pytest.mark.parametrize("name", PARAMETER_COUNTS)
def test_converted_networks_match_published_outputs(tmp_path, reference_checkpoints, name):
    # PraNet's checkpoint predates torch's zip format.
    torch.save(
        reference_checkpoints.as_published(name),
        tmp_path / "a.pth",
        _use_new_zipfile_serialization=name != "pranet",
    )
    run_cli("convert", tmp_path / "a.pth", "--out", tmp_path / "run")
    model = load_network(open_model(tmp_path / "run")).model
    for path in tmp_path.rglob("*.pth"):
        path.unlink()
    assert sum(parameter.numel() for parameter in model.parameters()) == PARAMETER_COUNTS[name]
    with torch.no_grad():
        logits = F.interpolate(
            model(reference_checkpoints.probe_image()), (352, 352), mode="bilinear"
        )
    expected = np.load(Path(reference_checkpoints.__file__).with_name(f"{name}.npy"))
    assert np.abs(logits[0, 0, ::7, ::7].numpy() - expected).max() < 0.001 * expected.std()


def test_converted_run_fine_tunes_resumes_and_evaluates_offline(
    tmp_path, reference_checkpoints, synthetic_polyp_dataset, capsys
):
    torch.save(reference_checkpoints.as_published("enformer_lite_mini"), tmp_path / "a.pth")
    run_cli("convert", tmp_path / "a.pth", "--out", tmp_path / "run")
    assert "already holds a run" in get_cli_error(
        "convert", tmp_path / "a.pth", "--out", tmp_path / "run"
    )
    train_command = [
        "train",
        "--from",
        tmp_path / "run",
        "--data",
        synthetic_polyp_dataset,
        "--work-dir",
        tmp_path / "tuned",
    ]
    run_cli(
        *train_command,
        "--size",
        32,
        "--epochs",
        1,
        "--steps",
        1,
        "--cfg-options",
        "total_batch_size=2",
    )
    (tmp_path / "run/best.pth").unlink()
    run_cli(*train_command, "--resume", "--epochs", 2)
    run_cli("test", tmp_path / "tuned", "--data", synthetic_polyp_dataset)
    output = capsys.readouterr().out
    assert "Resuming after epoch 1 of 2" in output
    assert "left out 63 images" in output


def test_convert_rejects_unknown_checkpoint(tmp_path):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "a.pth")
    assert "not a published checkpoint" in get_cli_error(
        "convert", tmp_path / "a.pth", "--out", tmp_path / "run"
    )
