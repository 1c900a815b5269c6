"""Tests that the int8 graph's cache key depends on the source files that build the graph."""

import shutil

from enformer_mm.inference import cached_backend


def test_cache_key_changes_with_builder_sources_only(tmp_path, monkeypatch):
    original_digest = cached_backend._compute_builder_digest()
    assert all(
        any(cached_backend._PACKAGE_DIRECTORY.glob(pattern))
        for pattern in cached_backend._BUILDER_SOURCES
    )
    ignore = shutil.ignore_patterns("__pycache__", "*.safetensors")
    package_directory = shutil.copytree(
        cached_backend._PACKAGE_DIRECTORY, tmp_path / "package", ignore=ignore
    )
    monkeypatch.setattr(cached_backend, "_PACKAGE_DIRECTORY", package_directory)
    (package_directory / "cli/predict.py").write_text("")
    digests = [cached_backend._compute_builder_digest()]
    assert digests == [original_digest]
    for name in ("deployment/quantization.py", "seg/models/blocks.py"):
        (package_directory / name).write_text("")
        digests.append(cached_backend._compute_builder_digest())
    assert len(set(digests)) == 3
