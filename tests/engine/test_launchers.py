"""Multi-process training and testing through the scripts in tools/."""

import os
import socket
import subprocess
import sys

import pytest
from forked import TIMEOUT_SECONDS, ForkedProcess, run_forked
from helpers import (
    REPOSITORY_ROOT,
    load_checkpoint,
    make_subprocess_environment,
    read_scores,
    to_strings,
)

TOOLS_DIRECTORY = REPOSITORY_ROOT / "tools"
SMALLEST_CPU_OPTIONS = ["--size=32", "--device=cpu"]


def run_script(*command, **variables):
    """Run `command` from the repository root, with the environment `variables` set."""
    environment = make_subprocess_environment(PYTHON=sys.executable, **variables)
    subprocess.run(
        to_strings(*command),
        cwd=REPOSITORY_ROOT,
        env=environment,
        timeout=TIMEOUT_SECONDS,
        check=True,
    )


def find_free_port():
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        return server_socket.getsockname()[1]


def has_logged_world_size(run, world_size):
    return any(f"GPU number: {world_size}" in log.read_text() for log in run.rglob("*.log"))


def assert_equal_scores(first_directory, second_directory):
    first_scores, second_scores = (
        read_scores(directory)["sets"]["polyps"]
        for directory in (first_directory, second_directory)
    )
    for key in ("images", "mDice", "wFm", "maxEm", "Dice"):
        assert first_scores[key] == pytest.approx(second_scores[key], abs=1e-5)


def test_enformer_lite_trains_in_four_processes_and_is_scored(tmp_path, synthetic_polyp_dataset):
    """Run dist_train.sh and test.py with one transformer block per stage and pretrained=False."""
    run = tmp_path / "run"
    options = ["--data", synthetic_polyp_dataset, "--device=cpu"]
    run_script(
        *("tools/dist_train.sh", "configs/enformer_lite.py", 4, *options, "--work-dir", run),
        *("--size=32", "--epochs=1", "--steps=1"),
        *("--cfg-options", "model.encoders.0.pretrained=False"),
        *("model.encoders.0.serial_depths=[1,1,1,1]", "total_batch_size=8"),
    )
    assert has_logged_world_size(run, 4)
    assert load_checkpoint(run / "best.pth")["meta"]["iter"] == 1
    run_script(sys.executable, "tools/test.py", run / "config.py", run / "best.pth", *options)
    scores = read_scores(run / "test")["sets"]["polyps"]
    assert scores["images"] == 7
    assert 0 <= scores["Dice"] <= 1


def test_dist_test_script_matches_one_process(tmp_path, seg_run, synthetic_polyp_dataset):
    model = [seg_run / "config.py", seg_run / "best.pth"]
    options = ["--data", synthetic_polyp_dataset, "--out", tmp_path, "--device=cpu"]
    run_script("tools/dist_test.sh", *model, 2, *options)
    assert_equal_scores(tmp_path, seg_run / "test")


def test_four_processes_match_one_process(tmp_path, seg_run, synthetic_polyp_dataset):
    options = ["--data", synthetic_polyp_dataset, "--out", tmp_path, "--device=cpu"]
    run_forked(TOOLS_DIRECTORY / "test.py", seg_run, "--processes=4", *options)
    assert_equal_scores(tmp_path, seg_run / "test")


def test_two_nodes_train_without_shared_storage(tmp_path, synthetic_polyp_dataset):
    port = find_free_port()

    def start_node(rank):
        return ForkedProcess(
            *(
                TOOLS_DIRECTORY / "train.py",
                "demo_seg",
                "--data",
                synthetic_polyp_dataset,
                "--epochs=2",
            ),
            *(*SMALLEST_CPU_OPTIONS, "--work-dir", tmp_path / str(rank)),
            NNODES=2,
            NODE_RANK=rank,
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=port,
        )

    with start_node(0) as first_node, start_node(1) as second_node:
        for node in (first_node, second_node):
            exit_code, _, stderr = node.wait_for_exit()
            assert exit_code == 0, stderr
    assert not list((tmp_path / "1").glob("*.pth"))
    assert load_checkpoint(tmp_path / "0/last.pth")["meta"]["iter"] == 2 * 56 // 8


def test_slurm_script_trains_with_mock_slurm_commands(tmp_path, synthetic_polyp_dataset):
    (tmp_path / "scontrol").write_text("#!/bin/sh\necho 127.0.0.1\n")
    (tmp_path / "srun").write_text(
        "#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\n"
        "export SLURM_NTASKS=2 SLURM_NODELIST=node\n"
        'SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &\nSLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!\n'
    )
    for name in ("scontrol", "srun"):
        (tmp_path / name).chmod(0o755)
    run_script(
        *("tools/slurm_train.sh", "partition", "job", "demo_seg", *SMALLEST_CPU_OPTIONS),
        *("--data", synthetic_polyp_dataset, "--work-dir", tmp_path / "run"),
        *("--epochs=1", "--steps=1"),
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        MASTER_PORT=find_free_port(),
    )
    assert has_logged_world_size(tmp_path / "run", 2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_launch_job_stops_all_gloo_threads():
    """Check that `launch_job` leaves no gloo thread, which could abort interpreter shutdown."""
    program = """
import gc, pathlib, torch, torch._dynamo, torch.distributed as dist
from enformer_mm.engine.launch import launch_job
from enformer_mm.engine.process_group import LaunchOptions

def create_reference_cycle():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    runner = [torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))]
    runner.append(runner)

gc.disable()
launch_job(create_reference_cycle, LaunchOptions())
print(sum("gloo" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
"""
    assert run_forked("-c", program).splitlines()[-1] == "0"


def test_single_process_group_does_not_import_torch():
    program = """
import sys
from enformer_mm.engine.launch import LaunchOptions, init_process_group, launch_job

assert launch_job(lambda: init_process_group(LaunchOptions()).gather_all(1), LaunchOptions()) == [1]
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
