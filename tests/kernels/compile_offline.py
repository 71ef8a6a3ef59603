"""Compiles every kernel for one GPU generation, with no GPU. Prints what each compilation needs.

Run by test_offline.py in a process of its own, because the interpreter must be off.
"""

import json
import sys
import warnings

import torch
import triton
from triton.backends.compiler import GPUTarget

from gpulab.kernels import backend

generation = int(sys.argv[1])
backend.H100 = backend.Card(backend.H100.multiprocessors, divmod(generation, 10))


class NoDriver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", generation, 32)


def compile_instead_of_launching(kernel, grid):
    def launch(*args, **options):
        compiled = kernel.run(*args, grid=grid, warmup=True, **options)
        assert compiled.asm["cubin"]
        # A kernel that may start early must wait, or it reads what is not yet written.
        assert not options.get("launch_pdl") or "griddepcontrol.wait" in compiled.asm["ptx"]
        print(json.dumps([compiled.name, compiled.metadata.shared]))

    return launch


def main():
    from gpulab.kernels import floor, reduction
    from gpulab.kernels.rng import draw
    from gpulab.kernels.topk import dispatch, radix
    from gpulab.kernels.topk.plans import STRATEGIES

    with warnings.catch_warnings(action="ignore"):  # an old matplotlib warns as it loads
        from gpulab.lessons.capstone import one_query
        from gpulab.lessons.one_read_topk import fused

    triton.runtime.driver.set_active(NoDriver())
    triton.JITFunction.__getitem__ = compile_instead_of_launching
    floor.read(torch.empty(10**6, device="meta"))
    draw.fill_uniform(torch.empty(1000, device="meta"), 2**64 - 1, 0, 1024)
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.empty(2**32, dtype=dtype, device="meta")
        draw.drop(x, x, x.new_empty(2, dtype=torch.int64), 0, 0, 2.0)
    floor.move(torch.empty(10**6, device="meta"), torch.empty(10**5, device="meta"))
    dispatch.uses_triton = reduction.uses_triton = lambda tensor: True
    for dim, r_size in [(0, 1000), (1, 33), (1, 64)]:
        reduction.sum_axis(torch.empty(r_size, r_size, device="meta"), dim)
    for rows, n, k, dtype in [
        (9, 60, 4, torch.bfloat16),
        (3, 10**6 + 1, 100, torch.int8),
        (1, 10**8, 100, torch.float32),
        (1, 10**9, 100, torch.float32),
        (200, 2**17, 4096, torch.float32),
        (1, 10**9, 10**5, torch.float64),
    ]:
        dispatch.select(torch.empty(rows, n, dtype=dtype, device="meta"), k, -1, True, False)
    for strategy in STRATEGIES:
        radix.select(torch.empty(1, 10**8, device="meta"), 3000, strategy)
    radix.select(torch.empty(1, 2**32, device="meta"), 2**31, "own kernel")
    fused.peaks_in_one_kernel(torch.empty(512, 128_000, device="meta"), 100)
    query, cache = (torch.empty(2, 8, places, 64, device="meta") for places in (1, 128))
    one_query.attend(query, cache, cache, torch.empty(128, device="meta"))


main()
