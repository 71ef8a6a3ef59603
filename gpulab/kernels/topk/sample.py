"""Top-k for k up to a few thousand: guess a bar from a sample, and pool what beats it in one read.

The guess errs low, so that the pool almost surely gets between k items and its capacity. If it
does not, the bar is found exactly, and slowly. The result is exact either way.
"""

import torch
import triton
import triton.language as tl

from gpulab.kernels.compat import static, steps
from gpulab.kernels.sizes import ceil_div
from gpulab.kernels.topk.keys import (
    key_of,
    score_key,
    score_of,
    scores_are_floats,
    spare_bits,
    to_value,
    worst,
)
from gpulab.kernels.topk.layout import Layout, Winners
from gpulab.kernels.topk.plans import Sample
from gpulab.kernels.topk.pool import by_thread, keep_best, pack, raise_bar, write_winners
from gpulab.kernels.topk.rows import address, align, row_start


@triton.jit
def guess_bar(
    x: tl.tensor, step: tl.tensor, n: tl.tensor, rank: tl.tensor,
    SAMPLE: tl.constexpr, LARGEST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """About the rank-th best key of a sample: one element, at a hashed place, from each stretch."""
    stretch = tl.arange(0, SAMPLE).to(tl.uint32)
    noise = stretch * 0x9E3779B1
    noise = (noise ^ noise >> 15) * 0x85EBCA6B
    noise = (noise ^ noise >> 13) * 0xC2B2AE35
    at = (stretch.to(tl.uint64) * n + (noise.to(tl.uint64) * n >> 32)) // SAMPLE
    key = key_of(tl.load(address(x, at.to(tl.int32), step)), LARGEST)
    coarse = key >> spare_bits(x.dtype.element_ty)
    bar = raise_bar(coarse, tl.min(coarse), rank, rank + rank // 16)
    return tl.min(tl.where(coarse >= bar, key, 2**key.dtype.primitive_bitwidth - 1))


@triton.jit
def exact_bar(
    x: tl.tensor, step: tl.tensor, n: tl.tensor, k: tl.tensor, guess: tl.tensor,
    THREADS: tl.constexpr, LARGEST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The k-th best key, one bit and one read of the row at a time."""
    bar = guess * 0
    bit = bar + (1 << bar.dtype.primitive_bitwidth - 1)
    while bit > 0:
        reach = tl.zeros([4 * THREADS], tl.int32)
        for start in steps(0, n, 4 * THREADS):
            at = start + tl.arange(0, 4 * THREADS)
            key = key_of(tl.load(address(x, at, step), mask=at < n), LARGEST)
            reach += ((at < n) & (key >= bar + bit)).to(tl.int32)
        bar, bit = tl.where(tl.sum(reach) >= k, bar + bit, bar), bit >> 1
    return bar


@triton.jit
def load_tile(
    x: tl.tensor, step: tl.tensor, skew: tl.tensor, size: tl.tensor, start: tl.tensor,
    TILE: tl.constexpr, LARGEST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    at = start + tl.arange(0, TILE)
    if (start >= skew) & (start + TILE <= size):  # a ragged mask would make every load narrow
        value = tl.load(address(x, at, step))
    else:
        inside = (at >= skew) & (at < size)
        value = tl.load(address(x, at, step), mask=inside, other=worst(x.dtype.element_ty, LARGEST))
    return value


@triton.jit
def as_bits(wanted: tl.tensor, THREADS: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """One word for each thread, with a bit for each of its elements."""
    flags = tl.reshape(by_thread(wanted, THREADS, VECTOR), [wanted.numel // THREADS, THREADS])
    return tl.sum(tl.where(flags, (1 << tl.arange(0, flags.shape[0])).to(tl.uint32)[:, None], 0), 0)


@triton.jit
def list_bits(
    pool: tl.tensor, count: tl.tensor, room: tl.tensor, first: tl.tensor, bits: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pool the index of each set bit. Unlike `append`, it spends nothing on the other elements."""
    THREADS: tl.constexpr = bits.numel
    mine = bits - (bits >> 1 & 0x55555555)  # count the ones: in pairs, then fours, then bytes
    mine = (mine & 0x33333333) + (mine >> 2 & 0x33333333)
    mine = (((mine + (mine >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)
    slot = count + tl.cumsum(mine, 0) - mine
    first += tl.arange(0, THREADS) * VECTOR
    for _ in steps(0, tl.max(mine), 1):
        others = bits & (bits - 1)
        lowest = (bits - others).to(tl.float32)  # its exponent says which bit that is
        bit = (lowest.to(tl.int32, bitcast=True) >> 23) - 127
        at = first + (bit & -VECTOR) * THREADS + (bit & (VECTOR - 1))
        tl.store(pool + slot, at, mask=(bits != 0) & (slot < room))
        bits, slot = others, slot + 1
    return count + tl.sum(mine)


@triton.jit
def sift(
    x: tl.tensor, step: tl.tensor, n: tl.tensor, pool: tl.tensor, room: tl.tensor,
    bar: tl.tensor, k: tl.tensor,
    TILE: tl.constexpr, THREADS: tl.constexpr, VECTOR: tl.constexpr, SKEWED: tl.constexpr,
    LARGEST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pool the indices that beat the bar, then ties until there are k. Returns their number."""
    x, skew = align(x, SKEWED)
    size, count = n + skew, tl.zeros([], tl.int32)
    limit = to_value(bar) if scores_are_floats(x.dtype.element_ty, LARGEST) else bar
    ahead = load_tile(x, step, skew, size, count, TILE, LARGEST)
    for start in steps(0, tl.where(limit == limit, size, 0), TILE):  # nothing beats a NaN
        wins = as_bits(~(score_of(ahead, LARGEST) <= limit), THREADS, VECTOR)  # true for a NaN
        ahead = load_tile(x, step, skew, size, start + TILE, TILE, LARGEST)
        count = list_bits(pool, count, room, start - skew, wins, VECTOR)
    done = tl.zeros([], tl.int32)
    while (count < k) & (done < size):
        at = done + tl.arange(0, TILE)
        score = score_of(load_tile(x, step, skew, size, done, TILE, LARGEST), LARGEST)
        tied = (at >= skew) & (at < size) & ((score == limit) | (score_key(score) == bar))
        count = list_bits(pool, count, k, done - skew, as_bits(tied, THREADS, VECTOR), VECTOR)
        count, done = tl.minimum(count, k), done + TILE
    return count


@static
@triton.jit(do_not_specialize=["n", "k", "rank"])
def select_by_sample(
    x: tl.tensor, starts: tl.tensor, pool: tl.tensor, values: tl.tensor, indices: tl.tensor,
    stride: tl.tensor, step: tl.tensor, n: tl.tensor, k: tl.tensor, rank: tl.tensor,
    room: tl.tensor,
    SAMPLE: tl.constexpr, CAP: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr,
    THREADS: tl.constexpr, VECTOR: tl.constexpr, SKEWED: tl.constexpr,
    LARGEST: tl.constexpr, SORTED: tl.constexpr,
) -> None:  # fmt: skip
    """One program per row. Reads the row, and writes its best k."""
    row = tl.program_id(0).to(tl.int64)
    x, pool = row_start(x, starts, stride, row), pool + row * tl.maximum(room, tl.cdiv(k, 8) * 16)
    if SAMPLE == 0:  # the whole row fits in registers
        EACH: tl.constexpr = 1 if SKEWED else VECTOR
        key = by_thread(key_of(load_tile(x, step, 0, n, 0, CAP, LARGEST), LARGEST), THREADS, EACH)
        index = by_thread(tl.arange(0, CAP), THREADS, EACH)
        real = index < n
    else:
        bar = guess_bar(x, step, n, rank, SAMPLE, LARGEST)
        count = sift(x, step, n, pool, room, bar, k, TILE, THREADS, VECTOR, SKEWED, LARGEST)
        if (count < k) | (count > room):
            bar = exact_bar(x, step, n, k, bar, THREADS, LARGEST)
            count = sift(x, step, n, pool, room, bar, k, THREADS, THREADS, 1, False, LARGEST)
        tl.debug_barrier()
        slot = tl.arange(0, CAP // THREADS)[:, None] * THREADS + tl.arange(0, THREADS)
        real = tl.reshape(slot < count, [CAP])
        index = tl.load(pool + tl.minimum(tl.reshape(slot, [CAP]), count - 1))
        key = key_of(tl.load(address(x, index, step), mask=real), LARGEST)
        tl.debug_barrier()
    pool = pool.to(tl.pointer_type(tl.uint64))  # from here on it holds the winners, with their keys
    coarse = tl.where(real, key >> spare_bits(x.dtype.element_ty), 0)
    lowest = tl.min(tl.where(real, coarse, 2**key.dtype.primitive_bitwidth - 1))
    keep_best(pool, coarse, pack(key, index), real, lowest, k, k, THREADS)
    tl.debug_barrier()
    write_winners(x, step, 0, pool, k, values + row * k, indices + row * k, k, K, LARGEST, SORTED)


def select(x: torch.Tensor, at: Layout, plan: Sample, k: int, largest: bool) -> Winners:
    values, indices = at.new_winners(x, k)
    pool = x.new_empty(at.rows * max(plan.room, ceil_div(k, 8) * 16), dtype=torch.int32)
    select_by_sample[(at.rows,)](
        x, at.starts(x), pool, values, indices, at.stride, at.step, at.n, k,
        plan.rank, plan.room, plan.sample, plan.cap, plan.winners, plan.tile, 32 * plan.warps,
        at.vector, at.skewed, largest, plan.sorts, num_warps=plan.warps, maxnreg=plan.registers,
    )  # fmt: skip
    return values, indices
