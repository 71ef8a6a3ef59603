"""A merge sort of winners, by their keys, so that every NaN ranks alike. Ties keep their order."""

import torch
import triton
import triton.language as tl

from gpulab.kernels.compat import static
from gpulab.kernels.overlap import overlaps, take_turn
from gpulab.kernels.sizes import ceil_div, power_of_2
from gpulab.kernels.topk.keys import NO_KEY, key_of
from gpulab.kernels.topk.layout import Winners

PART = 128  # elements to a program: few enough to compare every pair
PAIRS = 1024  # bisections that a program runs side by side
WARPS = 32
SORT_WAYS = 4


@static
@triton.jit(do_not_specialize=["size"])
def sort_parts(
    values: tl.tensor, indices: tl.tensor, new_values: tl.tensor, new_indices: tl.tensor,
    size: tl.tensor, PART: tl.constexpr, LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Sorts PART elements of a row. An element's place is the number of elements that beat it."""
    program, parts = tl.program_id(0).to(tl.int64), tl.cdiv(size, PART)
    first, at = program % parts * PART, tl.arange(0, PART)
    base, live = program // parts * size + first, first + at < size
    value = tl.load(values + base + at, mask=live)
    key = tl.where(live, key_of(value, LARGEST), NO_KEY)
    mine, other = key[None, :], key[:, None]
    beats = (other > mine) | ((other == mine) & (at[:, None] < at[None, :]))
    place = base + tl.sum(beats.to(tl.int32), 0)
    tl.store(new_values + place, value, mask=live)
    tl.store(new_indices + place, tl.load(indices + base + at, mask=live), mask=live)


@triton.jit
def count_ahead(
    values: tl.tensor, size: tl.tensor, starts: tl.tensor, run: tl.tensor, reach: tl.tensor,
    value: tl.tensor, at: tl.tensor, LARGEST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """How many elements of the sorted runs at `starts` beat each `value`, which lies at `at`."""
    key, starts = key_of(value, LARGEST)[None, :], starts[:, None]
    ahead = tl.zeros([starts.numel, value.numel], run.dtype)
    while reach > 0:  # one bisection for each pair of a run and a value
        probe = starts + ahead + reach - 1
        exists = (ahead + reach <= run) & (probe < size)
        other = key_of(tl.load(values + probe, mask=exists), LARGEST)
        beats = (other > key) | ((other == key) & (probe < at[None, :]))
        ahead, reach = tl.where(exists & beats, ahead + reach, ahead), reach // 2
    return tl.sum(ahead, 0)


@static
@triton.jit(do_not_specialize=["size", "run", "reach", "keep"])
def merge_runs(
    values: tl.tensor, indices: tl.tensor, new_values: tl.tensor, new_indices: tl.tensor,
    size: tl.tensor, run: tl.tensor, reach: tl.tensor, keep: tl.tensor,
    WAYS: tl.constexpr, PART: tl.constexpr, TILE: tl.constexpr, WIDE: tl.constexpr,
    LARGEST: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Places PART elements of a run among WAYS runs, and stops at the first that misses `keep`."""
    take_turn(OVERLAP)
    program = tl.program_id(0)
    if WIDE:
        program, run = program.to(tl.int64), run.to(tl.int64)
    parts, runs = tl.cdiv(run, PART), tl.cdiv(size, run)
    row, own = (program // parts // runs).to(tl.int64), program // parts % runs
    values, indices = values + row * size, indices + row * size
    group = own // WAYS * WAYS * run
    start = own * run + program % parts * PART
    stop = tl.minimum(tl.minimum(start + PART, (own + 1) * run), size)
    while start < stop:
        at = start + tl.arange(0, TILE)
        value, index = tl.load(values + at, mask=at < stop), tl.load(indices + at, mask=at < stop)
        starts = group + tl.arange(0, WAYS) * run
        place = group + count_ahead(values, size, starts, run, reach, value, at, LARGEST)
        kept = (at < stop) & (place < keep)
        tl.store(new_values + row * keep + place, value, mask=kept)
        tl.store(new_indices + row * keep + place, index, mask=kept)
        start = tl.where(tl.min(kept.to(tl.int32)) == 1, start + TILE, stop)


def merge(winners: Winners, run: int, ways: int, keep: int, largest: bool = True) -> Winners:
    """Merge each `ways` sorted runs of `run` elements into one. Returns a row's first `keep`."""
    values, indices = winners
    *batch, size = values.shape
    rows = values.numel() // size
    merged = values.new_empty(*batch, keep), indices.new_empty(*batch, keep)
    ways, overlap = power_of_2(ways), overlaps(values)
    merge_runs[(rows * ceil_div(size, run) * ceil_div(run, PART),)](
        *winners, *merged, size, run, 1 << run.bit_length() - 1, keep,
        ways, PART, min(PAIRS // ways, PART), size + ways * run >= 2**31, largest, overlap,
        num_warps=WARPS, launch_pdl=overlap,
    )  # fmt: skip
    return merged


def sort_winners(values: torch.Tensor, indices: torch.Tensor, largest: bool = True) -> Winners:
    """Sort each row of `values`, the best first, and `indices` with it. Both are contiguous."""
    size = values.shape[-1]
    winners = torch.empty_like(values), torch.empty_like(indices)
    programs = values.numel() // size * ceil_div(size, PART)
    sort_parts[(programs,)](values, indices, *winners, size, PART, largest)
    run = PART
    while run < size:
        winners, run = merge(winners, run, SORT_WAYS, size, largest), run * SORT_WAYS
    return winners
