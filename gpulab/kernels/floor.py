"""The read floor: a kernel that only reads its input. Nothing that needs every value is faster."""

import torch
import triton
import triton.language as tl

from gpulab.kernels.compat import FUSION

BLOCK = 4096


@triton.jit
def read_kernel(x: tl.tensor, peaks: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Reads BLOCK values and writes their maximum, without which the compiler drops the read."""
    block = tl.program_id(0).to(tl.int64)
    at = block * BLOCK + tl.arange(0, BLOCK)
    tl.store(peaks + block, tl.max(tl.load(x + at, mask=at < n, other=float("-inf"))))


def read(x: torch.Tensor) -> torch.Tensor:
    """Read a contiguous float tensor once. Returns the maximum of each block."""
    peaks = x.new_empty(triton.cdiv(x.numel(), BLOCK))
    read_kernel[(len(peaks),)](x, peaks, x.numel(), BLOCK, num_warps=8, **FUSION)
    return peaks
