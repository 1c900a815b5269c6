import subprocess
import sys

import numpy as np
from helpers import to_strings

import enformer_mm as em
from enformer_mm.checkpoints.model import open_model
from enformer_mm.data.synthetic import generate_frame
from enformer_mm.files.images import read_image, write_image
from enformer_mm.inference import cached_backend


def test_shipped_model_fits_wheel_size_limit():
    assert open_model("polyp-v1").path.stat().st_size < 30e6


def test_cached_graph_runs_without_torch_and_is_rebuilt_if_corrupt(tmp_path, monkeypatch):
    write_image(frame_path := tmp_path / "a.png", generate_frame(np.random.default_rng(0))[0])
    expected = em.Predictor("polyp-v1", "cpu")(frame_path).probabilities
    # Start from a copy of the graph that the whole test session shares.
    shared_path = cached_backend._get_cache_path(open_model("polyp-v1"))
    (cache_directory := tmp_path / "cache/enformer_mm").mkdir(parents=True)
    graph_path = shared_path.copy_into(cache_directory)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    program = (
        "import sys, enformer_mm as em\n"
        "em.predict('polyp-v1', 'a.png', out='out', device='cpu')\n"
        "assert not {'torch', 'mmengine'} & sys.modules.keys()"
    )
    subprocess.run(to_strings(sys.executable, "-c", program), cwd=tmp_path, check=True)
    graph_path.write_bytes(graph_path.read_bytes()[:1000])
    assert np.array_equal(em.Predictor("polyp-v1", "cpu")(frame_path).probabilities, expected)
    assert graph_path.stat().st_size > 1000


def test_int8_graph_matches_pytorch_on_real_frames(real_data_directory):
    paths = sorted((real_data_directory / "neopolyp/images").iterdir())[:12]
    models = ("polyp-v1", open_model("polyp-v1").to_torch_model())
    int8_masks, float32_masks = (
        [prediction.mask for prediction in em.Predictor(model, "cpu")(paths)] for model in models
    )
    intersection = sum((a & b).sum() for a, b in zip(int8_masks, float32_masks, strict=True))
    assert 2 * intersection / sum(mask.sum() for mask in int8_masks + float32_masks) > 0.97


def test_shipped_model_excludes_resized_training_image(tmp_path, real_data_directory):
    for name, directory in (("seen", "TrainDataset"), ("new", "TestDataset/Kvasir")):
        for subdirectory in ("images", "masks"):
            path = min((real_data_directory / "polyp" / directory / subdirectory).glob("*.jpg"))
            write_image(
                tmp_path / f"data/{subdirectory}/{name}.png", read_image(path)[::-2, ::2].copy()
            )
    scores = em.test("polyp-v1", data=tmp_path / "data", out=tmp_path / "out", device="cpu")
    assert (scores.sets["data"]["images"], scores.protocol["left_out"]) == (1, {"data": 1})
