import gc
import importlib.util
import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

# No test may need the network, or weights that happen to be cached.
os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(Path(tempfile.gettempdir(), "enformer-no-hub")))
os.environ.pop("HF_HUB_CACHE", None)
os.environ["XDG_CACHE_HOME"] = str(Path(tempfile.gettempdir(), "enformer-test-cache"))
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from helpers import SMALL_CPU_OPTIONS, run_cli
from hypothesis import settings

from enformer_mm.data.synthetic import draw_polyp_set, generate_class_dataset

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Exclude the imported libraries' objects from garbage collection, which mmengine forces."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Triton would report its frozen objects as leaks.


@pytest.fixture(scope="session", autouse=True)
def disable_fsync():
    with patch("os.fsync"):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def real_data_directory():
    if not os.environ.get("ENFORMER_TEST_DATA"):
        pytest.skip("set ENFORMER_TEST_DATA to the directory of real images")
    return Path(os.environ["ENFORMER_TEST_DATA"])


@pytest.fixture(scope="session")
def reference_checkpoints(real_data_directory):
    """Return the imported module that writes checkpoints in the published checkpoints' format."""
    path = real_data_directory.parent / "reference" / "make_checkpoint.py"
    spec = importlib.util.spec_from_file_location("make_checkpoint", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def synthetic_polyp_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "polyps"
    draw_polyp_set(directory, 70)
    return directory


@pytest.fixture(scope="session")
def synthetic_class_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "findings"
    generate_class_dataset(directory, 15)
    return directory


@pytest.fixture(scope="session")
def seg_run(tmp_path_factory, synthetic_polyp_dataset):
    """Return the run directory of a trained and tested segmentor."""
    run = tmp_path_factory.mktemp("runs") / "seg"
    run_cli(
        "train",
        "demo_seg",
        "--data",
        synthetic_polyp_dataset,
        "--work-dir",
        run,
        "--epochs",
        8,
        *SMALL_CPU_OPTIONS,
    )
    run_cli("test", run, "--data", synthetic_polyp_dataset, "--device", "cpu")
    return run


@pytest.fixture(scope="session")
def cls_run(tmp_path_factory, synthetic_class_dataset):
    run = tmp_path_factory.mktemp("runs") / "cls"
    run_cli(
        "train",
        "demo_cls",
        "--data",
        synthetic_class_dataset,
        "--work-dir",
        run,
        "--epochs",
        3,
        *SMALL_CPU_OPTIONS,
    )
    run_cli("test", run, "--data", synthetic_class_dataset, "--device", "cpu")
    return run


@pytest.fixture(scope="module")
def chromium_browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def browser_page(chromium_browser):
    with chromium_browser.new_context() as context:
        yield context.new_page()
