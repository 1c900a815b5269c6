import subprocess
import sys

import pytest
from helpers import (
    get_cli_error,
    make_rectangle_mask,
    read_csv_rows,
    run_cli,
    save_image,
    to_strings,
    write_mask_dataset,
)

from enformer_mm.cli import COMMANDS


def test_light_commands_import_no_torch(tmp_path):
    write_mask_dataset(tmp_path / "data", "abc")
    for name in "abc":
        save_image(tmp_path / f"maps/{name}.png", make_rectangle_mask())
    program = (
        "import sys; from enformer_mm.cli import main\n"
        "for line in ('check data', 'score maps data --out out', 'compare out', 'config'): "
        "main(line.split())\n"
        "assert not {'torch', 'mmengine', 'matplotlib'} & sys.modules.keys()"
    )
    assert (
        subprocess.run(
            to_strings(sys.executable, "-c", program), cwd=tmp_path, check=False
        ).returncode
        == 0
    )


def test_error_output_has_no_triton_leak_report(tmp_path):
    pytest.importorskip("triton")
    program = "import triton; from enformer_mm.cli import main; main(['check', 'absent'])"
    process = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert process.stderr.startswith(b"Error: ")
    assert b"leaked" not in process.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_command_prints_its_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_cli(command, "--help")
    assert f"usage: enformer {command}" in capsys.readouterr().out


def test_sweep_writes_a_table_and_skips_finished_runs(tmp_path, synthetic_polyp_dataset):
    sweep = [
        "sweep",
        "demo_seg",
        "--data",
        synthetic_polyp_dataset,
        "--out",
        tmp_path,
        "--train=--epochs 1 --steps 1 --size 32",
    ]
    run_cli(*sweep, "--seeds", 0)
    first = (tmp_path / "demo_seg/seed0/test/scores.json").stat().st_mtime_ns
    run_cli(*sweep, "--seeds", 0, 1)
    assert (tmp_path / "demo_seg/seed0/test/scores.json").stat().st_mtime_ns == first
    assert "other data or options" in get_cli_error(*sweep[:-1])
    (row,) = read_csv_rows(tmp_path / "tables/scores.csv")
    assert row["source"] == "2 seeds"
    assert float(row["mDice_sd"]) > 0
