import contextlib
import linecache
import textwrap

import pytest
import torch

from gpulab import lab
from gpulab.lab import recording


@pytest.fixture
def cell():
    """Runs code as a notebook's cell would, and returns the last thing that it defined."""

    def run(code):
        triton, tl = lab.import_triton()
        namespace = {"__name__": "__main__", "torch": torch, "triton": triton, "tl": tl}
        code, file = textwrap.dedent(code), f"cell-{hash(code)}.py"
        linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)
        exec(compile(code, file, "exec"), namespace)
        return list(namespace.values())[-1]

    return run


@pytest.fixture
def toy_machine(monkeypatch, tmp_path):
    """An empty working folder, on a machine whose recordings say that it has a Toy GPU."""
    machine = {"gpu": "Toy GPU", "torch": "2.11", "triton": "3.6"}
    monkeypatch.setattr(recording, "this_machine", lambda: machine)
    monkeypatch.setattr(recording, "provenance", lambda: machine)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def forbid_waits():
    @contextlib.contextmanager
    def forbid():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return forbid
