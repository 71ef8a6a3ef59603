"""What can be known about the GPU's side without a GPU: it compiles, and its memory is bounded."""

import json
import os
import re
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from gpulab.kernels.topk.plans import ONE_READ_MAX_K
from gpulab.lab.course import PACKAGE

pytestmark = pytest.mark.triton

# T4, A100, RTX 30 and A10, RTX 40 and L4, H100, B200, RTX 50.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@pytest.mark.parametrize("generation", SHARED_KIB)
def test_every_kernel_compiles_and_fits(generation):
    script = Path(__file__).with_name("compile_offline.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    del environment[
        "TRITON_DEFAULT_FP_FUSION"
    ]  # a practitioner has not set it, and gets no warning
    command = [sys.executable, "-W", "error::UserWarning", script, str(generation)]
    printed = subprocess.check_output(command, env=environment, text=True)
    compiled = [json.loads(line) for line in printed.splitlines()]

    source = "".join(path.read_text() for path in (PACKAGE / "kernels").rglob("*.py"))
    kernels = set(re.findall(r"@triton.jit.*\ndef (\w+)", source))
    launched = {name for name in kernels if f"{name}[" in source}
    assert {name for name, _ in compiled} == launched
    assert max(shared for _, shared in compiled) <= 1024 * SHARED_KIB[generation]


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made inside held at once."""

    def __init__(self, existing):
        super().__init__()
        self.live, self.peak = {id(existing.untyped_storage()): 0}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for tensor in result if isinstance(result, list | tuple) else [result]:
            storage = tensor.untyped_storage()
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def of_any_magnitude(largest_power):
    return st.floats(0, largest_power).map(lambda power: int(2**power))


@settings(max_examples=400)
@given(of_any_magnitude(14), of_any_magnitude(31), of_any_magnitude(12) | of_any_magnitude(31))
@example(98, 16_385, 1)
@example(1, 2**20 + 1, 2048)
@example(1, 811_008, 2049)
@example(10_000, 2049, 2049)
def test_scratch_memory_is_bounded(rows, n, k):
    import triton

    from gpulab.kernels.topk import one_read, radix

    x, k = torch.empty(rows, n, device="meta"), min(k, n)
    no_launch = mock.patch.object(
        triton.KernelInterface, "__getitem__", lambda *_: lambda *args, **options: None
    )
    with no_launch, PeakMemory(x) as memory:
        one_read.select(x, k) if k <= ONE_READ_MAX_K else radix.select(x, k, "own kernel")
    output = 12 * rows * k
    assert output <= memory.peak < output + 0.02 * x.nbytes + 4 * output + 10_000 * rows + 10**6
