"""Tests that loading a checkpoint executes no code from the file."""

import os
import pickle
import shutil
import zipfile
from collections import defaultdict, deque

import pytest
import torch
from helpers import get_cli_error, load_checkpoint, run_cli
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

import enformer_mm.compat  # noqa: F401
from enformer_mm.checkpoints.torch_files import read_torch_file
from enformer_mm.errors import UserError


class PicklePayload:
    """An object that creates a directory if it is unpickled without restrictions."""

    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)


def test_commands_execute_no_code_from_checkpoint(tmp_path, seg_run, synthetic_polyp_dataset):
    marker, run = tmp_path / "marker", shutil.copytree(seg_run, tmp_path / "run")
    code = f"import os; os.mkdir({str(marker)!r})"
    for name in ("best.pth", "last.pth"):
        contents = load_checkpoint(run / name)
        contents["meta"].update(config=code, cfg=code)
        torch.save({**contents, "extra": PicklePayload(marker)}, run / name)
    image = synthetic_polyp_dataset / "images/000.png"
    run_cli("test", run, "--data", synthetic_polyp_dataset)
    run_cli("predict", run, image, "--out", tmp_path / "out")
    run_cli("explain", run, image, "--out", tmp_path / "out")
    run_cli("export", run, tmp_path / "a.onnx")
    run_cli(
        "train",
        "--from",
        run,
        "--data",
        synthetic_polyp_dataset,
        "--work-dir",
        tmp_path / "tuned",
        "--epochs",
        1,
        "--steps",
        1,
    )
    run_cli("train", "--resume", "--work-dir", run)
    get_cli_error("convert", run / "best.pth", "--out", tmp_path / "converted")
    assert not marker.exists()
    torch.load(run / "best.pth", weights_only=False)
    assert marker.exists()


def write_torchscript_archive(path):
    """Write a checkpoint to `path` with constants.pkl, which identifies a TorchScript archive."""
    torch.save({"w": torch.ones(2)}, path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"{path.stem}/constants.pkl", pickle.dumps(()))


def test_reader_opens_legacy_files_and_rejects_other_containers(tmp_path):
    marker, path = tmp_path / "marker", tmp_path / "a.pth"
    torch.save(
        {"w": torch.ones(2), "x": PicklePayload(marker)}, path, _use_new_zipfile_serialization=False
    )
    assert read_torch_file(path)["w"].tolist() == [1, 1]
    for write_file in (
        lambda: path.write_bytes(pickle.dumps(PicklePayload(marker))),
        lambda: write_torchscript_archive(path),
        lambda: path.write_bytes(b""),
    ):
        write_file()
        with pytest.raises(UserError, match="not a readable checkpoint"):
            read_torch_file(path)
    assert not marker.exists()


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("is_zip", [False, True])
def test_reader_opens_files_that_weights_only_rejects(tmp_path, protocol, is_zip):
    path, marker = tmp_path / "a.pth", tmp_path / "marker"
    extras = [defaultdict(dict, step={}), deque([1]), PicklePayload(marker)]
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    torch.save({"w": torch.ones(2), "extras": extras}, path, **options)
    assert read_torch_file(path)["w"].tolist() == [1, 1]
    assert not marker.exists()


def test_upstream_loader_accepts_only_allowlisted_objects(tmp_path):
    path = str(tmp_path / "a.pth")
    torch.save(
        {"meta": {"cfg": "code", "config": "code"}, "log": HistoryBuffer([1.0, 3.0], [1, 1])}, path
    )
    checkpoint = CheckpointLoader.load_checkpoint(path)
    assert (checkpoint["meta"], checkpoint["log"].mean()) == ({}, 2)
    torch.save({"x": PicklePayload(tmp_path / "marker")}, path)
    with pytest.raises(pickle.UnpicklingError):
        CheckpointLoader.load_checkpoint(path)
    assert not (tmp_path / "marker").exists()
