"""Stubs for the slow side work of a training run, in tests that do not check it."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest


@contextmanager
def skip_slow_output():
    """Disable curves.png, yapf's formatting of config.py, and mmengine's `gc.collect` per dataset.

    These steps account for over half the duration of a one-step run.
    """
    with (
        patch("enformer_mm.engine.hooks.draw_curves"),
        patch("mmengine.config.config.FormatCode", lambda source, **options: (source, False)),
        patch("mmengine.dataset.base_dataset.gc"),
    ):
        yield


@pytest.fixture(autouse=True)
def fast_training():
    """Apply `skip_slow_output` to each test of a module that imports this fixture."""
    with skip_slow_output():
        yield
