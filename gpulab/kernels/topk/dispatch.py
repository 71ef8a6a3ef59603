"""Runs one top-k call: checks it, looks up its plan, and hands it to that plan's kernels."""

import functools
import math
import operator
from typing import cast

import torch

from gpulab.kernels.backend import card, load, uses_triton
from gpulab.kernels.topk import plans
from gpulab.kernels.topk.layout import Layout, Winners, layout_of

DTYPES = {
    torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    torch.float16, torch.bfloat16, torch.float32, torch.float64,
}  # fmt: skip
MODULES = {plans.Rounds: "topk.rounds", plans.Lanes: "topk.one_read", plans.Sample: "topk.sample"}
MERGE_SORT_LIMIT = 2**19  # winners in all. Past that, torch's radix sort is faster


def checked_k(shape: tuple[int, ...], k: int, dim: int) -> int:
    """Raises the types of error that torch.topk does."""
    sizes, k = shape or (1,), operator.index(k)
    if not -len(sizes) <= dim < len(sizes):
        raise IndexError(f"dim={dim} is out of range for a tensor of {len(shape)} dimensions.")
    if k < 0:
        raise RuntimeError(f"k={k} is negative.")
    if k > sizes[dim]:
        raise RuntimeError(
            f"k={k} is larger than dimension {dim % len(sizes)}, which has {sizes[dim]} elements."
        )
    return k


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, aligned: bool,
    device: torch.device, k: int, dim: int, sort: bool,
) -> tuple[Layout, plans.Plan, int] | None:  # fmt: skip
    """None if there is nothing to choose, or if torch has an error to raise for the dtype."""
    if not (checked_k(shape, k, dim) and shape and 0 not in shape and dtype in DTYPES):
        return None
    at = layout_of(shape, strides, dim % len(shape), dtype.itemsize, aligned)
    return at, plans.choose_plan(at, k, sort, card(device)), dim % len(shape)


def select(x: torch.Tensor, k: int, dim: int, largest: bool, sort: bool) -> Winners:
    planned = _plan(x.shape, x.stride(), x.dtype, not x.data_ptr() % 16, x.device, k, dim, sort)
    if planned is None or not uses_triton(x):
        return torch.topk(x, k, dim, largest, sort)
    at, plan, dim = planned
    values, indices = run(x, at, plan, k, dim, largest, sort)
    if dim == len(at.batch):
        return values, indices
    return values.movedim(-1, dim).contiguous(), indices.movedim(-1, dim).contiguous()


def run(
    x: torch.Tensor, at: Layout, plan: plans.Plan, k: int, dim: int, largest: bool, sort: bool
) -> Winners:
    """The winners, along the last dimension."""
    if module := MODULES.get(type(plan)):
        values, indices = load(module).select(x, at, plan, k, largest)
        if not sort or getattr(plan, "sorts", True):
            return values, indices
    elif isinstance(plan, plans.Zoom):
        # The peaks are signed keys, so their own top k is the winners'.
        indices = load("topk.zoom").winners(
            x, at, plan, k, largest, lambda peaks: select(peaks, k, -1, True, False)[1]
        )
        values = x.movedim(dim, -1).gather(-1, indices)
    else:
        values, indices = _by_torch(x, k, dim, largest)
    if not sort:
        return values, indices
    if at.rows * max(k, 128) <= MERGE_SORT_LIMIT:
        return cast(Winners, load("topk.sort").sort_winners(values, indices, largest))
    if values.is_floating_point():  # on CUDA, torch sorts a NaN by its sign bit
        values.nan_to_num_(math.nan, math.inf, -math.inf)
    indices = indices.gather(-1, values.argsort(dim=-1, descending=largest))
    return x.movedim(dim, -1).gather(-1, indices), indices


def _by_torch(x: torch.Tensor, k: int, dim: int, largest: bool) -> Winners:
    if k == x.shape[dim]:
        rows = x.movedim(dim, -1).clone(memory_format=torch.contiguous_format)
        return rows, torch.arange(k, device=x.device).expand_as(rows).contiguous()
    values, indices = (part.movedim(dim, -1) for part in x.topk(k, dim, largest, sorted=False))
    return values.contiguous(), indices.contiguous()
