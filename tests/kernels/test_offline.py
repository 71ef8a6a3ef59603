"""What can be known about the GPU's side without a GPU: it compiles, and its memory is bounded."""

import itertools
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

from gpulab.kernels.topk import dispatch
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

    modules = [path.read_text() for path in PACKAGE.rglob("*.py")]
    source = "".join(text for text in modules if "\nimport triton.language" in text)
    kernels = set(re.findall(r"@triton.jit.*\ndef (\w+)", source))
    launched = {
        name for name in kernels if re.search(rf"{name}\[|@static\n.*\ndef {name}\(", source)
    }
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


@settings(max_examples=600)
@given(
    of_any_magnitude(14),
    of_any_magnitude(31),
    of_any_magnitude(13) | of_any_magnitude(31),
    st.sampled_from([torch.int8, torch.bfloat16, torch.float32, torch.float64]),
    st.booleans(),
)
@example(98, 16_385, 1, torch.float32, False)
@example(1, 2**20 + 1, 2048, torch.float32, False)
@example(10_000, 2049, 2049, torch.int8, True)
def test_scratch_memory_is_bounded(rows, n, k, dtype, columns):
    """What torch.topk and torch.sort hold inside shows only on a GPU, where test_topk checks it."""
    import triton

    x, k = torch.empty((n, rows) if columns else (rows, n), dtype=dtype, device="meta"), min(k, n)
    no_launch = mock.patch.object(
        triton.KernelInterface, "__getitem__", lambda *_: lambda *args, **options: None
    )
    on_a_gpu = mock.patch.object(dispatch, "uses_triton", lambda tensor: True)
    with no_launch, on_a_gpu, PeakMemory(x) as memory:
        dispatch.select(x, k, 0 if columns else 1, True, True)
    output = (8 + x.itemsize) * rows * k
    assert output <= memory.peak < output + 0.02 * x.nbytes + 4 * output + 10_000 * rows + 10**6


@pytest.mark.parametrize("rows", [1, 64, 4096])
@pytest.mark.parametrize("growing", ["n", "k"])
def test_a_changing_length_or_k_does_not_keep_compiling(rows, growing):
    """Over thousands of calls, count the different constants that the kernels get."""
    import triton

    variants = set()

    def note(kernel, grid):
        constant = [
            hint is triton.language.constexpr for hint in kernel.fn.__annotations__.values()
        ]
        return lambda *args, **options: variants.add(
            (kernel.fn, *itertools.compress(args, constant))
        )

    launch = mock.patch.object(triton.KernelInterface, "__getitem__", note)
    with launch, mock.patch.object(dispatch, "uses_triton", lambda tensor: True):
        for step in range(1, 2000):
            n, k = (2048 + 61 * step, 2048) if growing == "n" else (128_256, step)
            dispatch.select(torch.empty(rows, n, device="meta"), k, -1, True, True)
    assert 1 < len(variants) <= 24
