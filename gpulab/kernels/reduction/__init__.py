"""Sums along one axis of a matrix, by a persistent or a looped kernel."""

import math

import torch

from gpulab.kernels.backend import load, uses_triton
from gpulab.kernels.reduction.plans import Plan, choose_plan
from gpulab.kernels.sizes import ceil_div

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def sum_axis(matrix: torch.Tensor, dim: int, plan: Plan | None = None) -> torch.Tensor:
    """`matrix.sum(dim)` for a contiguous float matrix, added up in float32. It has no gradient."""
    if matrix.dim() != 2 or not matrix.is_contiguous() or matrix.dtype not in DTYPES:
        raise ValueError(
            f"sum_axis needs a contiguous matrix of one of {DTYPES}, and got {matrix.dtype} "
            f"of shape {tuple(matrix.shape)} and strides {matrix.stride()}. Use torch.sum."
        )
    if matrix.requires_grad and torch.is_grad_enabled():
        raise ValueError("sum_axis computes no gradients. Detach the input, or use torch.sum.")
    r_size, x_size, inner = matrix.size(dim), matrix.size(1 - dim % 2), dim % 2 == 1
    plan = plan or choose_plan(x_size, r_size, inner)
    if plan.persistent and plan.rblock < r_size:
        raise ValueError(f"A persistent kernel with RBLOCK={plan.rblock} cannot hold {r_size}.")
    if not (matrix.numel() and uses_triton(matrix)):
        return matrix.sum(dim)
    out, sums = matrix.new_empty(x_size), load("reduction.sums")
    kernel, *unroll = (sums.persistent_sum,) if plan.persistent else (sums.looped_sum, plan.unroll)
    vector = math.gcd(matrix.shape[1], 16 // matrix.itemsize)
    sizes = x_size, r_size, plan.xblock, plan.rblock, inner, vector, *unroll
    kernel[(ceil_div(x_size, plan.xblock),)](matrix, out, *sizes, num_warps=plan.warps)
    return out
