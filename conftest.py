"""Picks the mode before any test can import Triton, and sets nbval and hypothesis up."""

from pathlib import Path

import pytest
import torch
from hypothesis import settings

from gpulab.lab import modes

MODE = modes.activate()

# The interpreter is about a thousand times slower than a GPU.
examples = 60 if MODE == "gpu" else 12
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=examples)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.option.nbval_sanitize_with = str(Path(__file__).with_name("tests") / "nbval.cfg")


def pytest_runtest_setup(item):
    torch.manual_seed(0)  # so that no test depends on which ones its process ran before
    if item.get_closest_marker("gpu") and MODE != "gpu":
        pytest.skip("needs gpu mode")
    if item.get_closest_marker("triton") and MODE == "reference":
        pytest.skip("needs Triton")
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("needs --slow")
