"""Tests of run and study files that a user has edited, or that a killed job has left."""

import subprocess
import sys

import pytest
from mmengine.config import Config

from enformer_mm.checkpoints.model import open_model
from enformer_mm.checkpoints.runs import RunDirectory
from enformer_mm.checkpoints.stored_config import save_config
from enformer_mm.checkpoints.study import StudyDirectory
from enformer_mm.configuration.loading import load_config
from enformer_mm.data.split_list import write_split
from enformer_mm.errors import UserError


@pytest.fixture
def cfg():
    return Config({"name": "tiny", "model": {"type": "Tiny"}, "total_batch_size": 8})


@pytest.fixture
def saved_run(tmp_path, cfg):
    save_config(RunDirectory(tmp_path), cfg)
    return RunDirectory(tmp_path)


def test_save_config_replaces_unedited_config_without_backup(saved_run, cfg):
    saved_run.config.write_bytes(saved_run.config.read_bytes().replace(b"\n", b"\r\n"))
    saved_run.require_no_conflicting_files()
    cfg.total_batch_size = 4
    save_config(saved_run, cfg)
    assert list(saved_run.path.iterdir()) == [saved_run.config]
    assert load_config(saved_run.config).total_batch_size == 4


def test_save_config_keeps_or_backs_up_edited_config(saved_run, cfg):
    edited_text = saved_run.config.read_text() + "# A comment by the user.\n"
    saved_run.config.write_text(edited_text)
    with pytest.raises(UserError, match="would be replaced"):
        saved_run.require_no_conflicting_files()
    saved_run.require_no_conflicting_files(resume=True)
    save_config(saved_run, cfg)
    assert saved_run.config.read_text() == edited_text

    cfg.total_batch_size = 4
    save_config(saved_run, cfg)
    saved_run.config.write_text("a syntax error")
    save_config(saved_run, cfg)
    assert (saved_run.path / "config_backup.py").read_text() == edited_text
    assert (saved_run.path / "config_backup-2.py").read_text() == "a syntax error"
    assert load_config(saved_run.config).total_batch_size == 4


@pytest.mark.parametrize("value", ["/data/{{fileDirname}}", "{{{$HOME:x}}}", "\\{{_base_.x}}"])
def test_saved_config_preserves_template_syntax_in_values(saved_run, cfg, value):
    cfg.model.path = value
    save_config(saved_run, cfg)
    assert load_config(saved_run.config).model.path == value


def test_run_directory_accepts_only_generated_split_list(tmp_path):
    run = RunDirectory(tmp_path)
    write_split(run.splits, {"train": [], "val": [], "test": []})
    run.require_no_conflicting_files()
    run.splits.write_text('{"train": ["a.png"], "test": ["b.png"]}')
    with pytest.raises(UserError, match="would be replaced"):
        run.require_no_conflicting_files(resume=True)


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (b'{"data_root": "C:\\scans"}', "not valid JSON"),
        (b'{"data_root": "\xe9"}', "not valid JSON"),
        (b'["data"]', "JSON object"),
        (b"{}", "JSON object"),
        (b'{"data_root": "data", "group_by": 3}', "group_by=3 must be of type str"),
        (b'{"data_root": "data", "split_seed": -1}', "split_seed=-1"),
        (b'{"data_root": "data", "negative": "clean"}', "unknown key 'negative'"),
    ],
)
def test_study_rejects_invalid_data_options(tmp_path, contents, expected):
    study = StudyDirectory(tmp_path)
    study.data.write_bytes(contents)
    with pytest.raises(UserError, match=f"data.json: .*{expected}"):
        study.read_data_options()


def test_open_model_rejects_study_with_deleted_fold(tmp_path):
    study = StudyDirectory(tmp_path)
    study.pooled.mkdir()
    study.get_run(1).path.mkdir()
    for path in (
        study.folds,
        study.get_manifest_path(1),
        study.get_manifest_path(2),
        study.get_run(1).best,
    ):
        path.touch()
    with pytest.raises(UserError, match="not all of its folds"):
        open_model(tmp_path)


def test_error_at_interpreter_exit_reaches_stderr():
    program = (
        "import atexit; atexit.register(lambda: 1 / 0)\n"
        "from enformer_mm.process import configure_cli_process; configure_cli_process()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ZeroDivisionError" in result.stderr
