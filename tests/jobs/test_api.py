import inspect
import subprocess
import sys

import nbclient
import nbformat
import pytest
from helpers import FORMAT_1_DIRECTORY, REPOSITORY_ROOT, make_subprocess_environment, to_strings

import enformer_mm as em
from enformer_mm.cli import COMMANDS

TRAIN_TWICE_SCRIPT = """
import os, pathlib, random, sys, warnings, cv2, numpy as np, torch
import enformer_mm as em
from enformer_mm.data.synthetic import draw_polyp_set

def get_state():
    return (
        random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),
        list(warnings.filters), torch.get_num_threads(), cv2.getNumThreads(),
        torch.backends.cudnn.benchmark, os.environ.get("OMP_NUM_THREADS"),
    )

before = get_state()
for name, count, processes in (("a", 20, 1), ("b", 30, 2)):
    draw_polyp_set(data := pathlib.Path("data"), count)
    run = em.train("demo_seg", data=data, epochs=1, size=32, work_dir=name, processes=processes)
    scores = em.test(run, data=data, processes=processes)
    assert scores.sets["data"]["images"] + scores.protocol["left_out"]["data"] == count
    tuned = em.train(start_from=em.export(run, name + ".safetensors"), data=data, epochs=1)
    assert em.Predictor(tuned)("data/images/000.png").overlay().shape[2] == 3
    unchanged = [now == then for now, then in zip(get_state(), before)]
    assert all(unchanged), unchanged
"""


def test_script_trains_twice_and_keeps_its_global_state(tmp_path):
    """Run a script that starts worker processes and has no `__main__` guard."""
    (tmp_path / "script.py").write_text(TRAIN_TWICE_SCRIPT)
    subprocess.run(
        to_strings(sys.executable, "script.py"),
        cwd=tmp_path,
        env=make_subprocess_environment(),
        check=True,
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_a_documented_function(command):
    assert inspect.getdoc(getattr(em, command))


def test_results_render_as_escaped_html_tables(tmp_path):
    comparison = em.compare({"<b>": FORMAT_1_DIRECTORY / "seg/test"})
    assert "<td>&lt;b&gt;</td>" in comparison._repr_html_()
    with pytest.raises(em.UserError, match="no option named epoch"):
        em.train("demo_seg", epoch=1, work_dir=tmp_path)


def test_example_notebook_runs_without_warnings(tmp_path):
    notebook = nbformat.read(REPOSITORY_ROOT / "examples/tour.ipynb", 4)
    nbclient.NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any(
        "<th>mDice</th>" in output.get("data", {}).get("text/html", "") for output in outputs
    )
    assert not [output["text"] for output in outputs if "Warning" in output.get("text", "")]
