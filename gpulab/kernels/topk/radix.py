"""Radix select as PyTorch does it on long rows: four histogram passes and a gather.

A row is cut into blocks of `span` elements. In each pass every block counts one digit of its keys,
and the row's histograms are summed. Who sums them is the `strategy`; nothing else differs.
"""

import torch
import triton
import triton.language as tl

from gpulab.kernels.backend import card
from gpulab.kernels.compat import FUSION, steps
from gpulab.kernels.topk.keys import NO_KEY, to_key
from gpulab.kernels.topk.plans import Strategy, block_span
from gpulab.kernels.topk.pool import append, by_thread
from gpulab.kernels.topk.reference import SHIFTS, Passes
from gpulab.kernels.topk.sort import sort_winners

TILE = 2048  # elements that a block holds in registers at a time
WARPS = 4


@triton.jit
def locate(
    x: tl.tensor, stride: tl.tensor, n: tl.tensor, span: tl.tensor, blocks: tl.tensor
) -> tuple[tl.tensor, ...]:
    """This block's number, its row, its first index in the row, its data and its size."""
    block = tl.program_id(0).to(tl.int64)  # a billion 4-byte keys outgrow 32-bit offsets
    row, first = block // blocks, block % blocks * span
    return block, row, first, x + row * stride + first, tl.minimum(n - first, span).to(tl.int32)


@triton.jit
def load_keys(data: tl.tensor, at: tl.tensor, size: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    keys = to_key(tl.load(data + at, mask=at < size))
    return by_thread(tl.where(at < size, keys, NO_KEY), THREADS)


@triton.jit
def add_counts(counts: tl.tensor, digit: tl.tensor, amount: tl.tensor, mask: tl.tensor) -> None:
    """counts[digit] += amount. An atomic add is 32 bits wide, so it reaches a pair of counts."""
    pairs = counts.to(tl.pointer_type(tl.int32))
    tl.atomic_add(pairs + (digit >> 1), amount << ((digit & 1) * 16), mask=mask, sem="relaxed")


@triton.jit
def block_histogram(
    data: tl.tensor, counts: tl.tensor, size: tl.tensor, prefix: tl.tensor, shift: tl.tensor,
    TILE: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """Count one digit of the keys that match the prefix. Reads `size` floats, writes 256 counts."""
    tl.store(counts + tl.arange(0, 256), 0)
    tl.debug_barrier()  # all zeros are written before any thread adds to them
    histogram = tl.zeros([256], tl.int32)
    for start in steps(0, size, TILE):
        key = load_keys(data, start + tl.arange(0, TILE), size, THREADS)
        digit = (key >> shift & 0xFF).to(tl.int32)
        running = (key >> shift >> 8 == prefix) & (key != NO_KEY)
        contenders = tl.sum(running.to(tl.int32))
        if contenders > TILE // 16:
            histogram += tl.histogram(digit, 256, mask=running)
        elif contenders > 0:  # tl.histogram can cost as much for a few keys as for all
            add_counts(counts, digit, tl.full([TILE], 1, tl.int32), running)
    add_counts(counts, tl.arange(0, 256), histogram, histogram > 0)


@triton.jit
def sum_histograms(
    counts: tl.tensor, row: tl.tensor, blocks: tl.tensor, COUNT: tl.constexpr, UNROLL: tl.constexpr
) -> tl.tensor:
    """Add up a row's histograms, UNROLL at a time. Reads 512 bytes for each block of the row."""
    counts += row * blocks * 256 + tl.arange(0, 256)[None, :]
    total = tl.zeros([UNROLL, 256], COUNT)
    for start in steps(0, blocks, UNROLL):
        block = start + tl.arange(0, UNROLL)[:, None]
        total += tl.load(counts + block * 256, mask=block < blocks, other=0)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["blocks", "shift"])
def count_digits(
    x: tl.tensor, prefixes: tl.tensor, counts: tl.tensor, totals: tl.tensor, finished: tl.tensor,
    stride: tl.tensor, n: tl.tensor, span: tl.tensor, blocks: tl.tensor, shift: tl.tensor,
    TILE: tl.constexpr, THREADS: tl.constexpr, LAST_BLOCK_SUMS: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """One program per block. Reads the block's floats and writes 256 16-bit counts."""
    block, row, _, data, size = locate(x, stride, n, span, blocks)
    prefix = tl.load(prefixes + row).to(tl.uint32)
    block_histogram(data, counts + block * 256, size, prefix, shift, TILE, THREADS)
    if LAST_BLOCK_SUMS:
        tl.debug_barrier()  # every thread's counts are written before the block says so
        if tl.atomic_add(finished + row, 1) % blocks == blocks - 1:
            total = sum_histograms(counts, row, blocks, totals.dtype.element_ty, UNROLL)
            tl.store(totals + row * 256 + tl.arange(0, 256), total)


@triton.jit(do_not_specialize=["blocks"])
def sum_counts(
    counts: tl.tensor, totals: tl.tensor, blocks: tl.tensor, UNROLL: tl.constexpr
) -> None:
    """One program per row. Reads each of the row's histograms once and writes their sum."""
    row = tl.program_id(0).to(tl.int64)
    total = sum_histograms(counts, row, blocks, totals.dtype.element_ty, UNROLL)
    tl.store(totals + row * 256 + tl.arange(0, 256), total)


@triton.jit(do_not_specialize=["blocks"])
def choose_digit(
    counts: tl.tensor, totals: tl.tensor, prefixes: tl.tensor, ranks: tl.tensor,
    next_prefixes: tl.tensor, next_ranks: tl.tensor, above: tl.tensor, tied: tl.tensor,
    blocks: tl.tensor, EVERY_BLOCK_SUMS: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """One program per block. Finds the k-th key's digit, and counts this block's keys above it."""
    block = tl.program_id(0).to(tl.int64)
    row, digit = block // blocks, tl.arange(0, 256)
    if EVERY_BLOCK_SUMS:
        total = sum_histograms(counts, row, blocks, totals.dtype.element_ty, UNROLL)
    else:
        total = tl.load(totals + row * 256 + digit)
    rank = tl.load(ranks + row)
    chosen = tl.sum((tl.sum(total) - tl.cumsum(total, 0) >= rank).to(tl.int32))

    mine = tl.load(counts + block * 256 + digit).to(tl.int32)
    tl.atomic_add(above + block, tl.sum(tl.where(digit > chosen, mine, 0)), sem="relaxed")
    tl.store(tied + block, tl.sum(tl.where(digit == chosen, mine, 0)))
    if block % blocks == 0:  # all the row's blocks agree, so one speaks for them
        tl.store(next_prefixes + row, tl.load(prefixes + row) * 256 + chosen)
        tl.store(next_ranks + row, rank - tl.sum(tl.where(digit > chosen, total, 0)))
        if EVERY_BLOCK_SUMS:
            tl.store(totals + row * 256 + digit, total)


@triton.jit(do_not_specialize=["blocks", "k"])
def gather_winners(
    x: tl.tensor, kth_keys: tl.tensor, above: tl.tensor, tied: tl.tensor, winners: tl.tensor,
    stride: tl.tensor, n: tl.tensor, span: tl.tensor, blocks: tl.tensor, k: tl.tensor,
    TILE: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """One program per block. Reads its floats again, and writes the indices of its winners.

    Keys above the k-th come first, then ties until there are k. `above` and `tied` are running sums
    over a row's blocks, so each block knows where to write.
    """
    block, row, first, data, size = locate(x, stride, n, span, blocks)
    kth_key = tl.load(kth_keys + row).to(tl.uint32)
    slot = tl.load(above + block - 1, mask=first > 0, other=0)
    tie_slot = tl.load(tied + block - 1, mask=first > 0, other=0)
    tie_slot += tl.load(above + (row + 1) * blocks - 1)
    winners += row * k
    for start in steps(0, size, TILE):
        at = start + tl.arange(0, TILE)
        key = load_keys(data, at, size, THREADS)
        top, index = tl.max(key), first + by_thread(at, THREADS)
        if top > kth_key:
            slot += append(winners + slot, 0, index, key > kth_key, THREADS)
        if (top >= kth_key) & (tie_slot < k):
            room = tl.minimum(k - tie_slot, TILE).to(tl.int32)
            tie_slot += append(winners + tie_slot, 0, index, key == kth_key, THREADS, room)


def find_kth_key(x: torch.Tensor, k: int, strategy: Strategy) -> tuple[Passes, torch.Tensor]:
    """Run the four passes. Also returns each block's keys above and at the k-th key, counted."""
    rows, n = x.shape
    span = block_span(rows, n, card(x.device))
    blocks = triton.cdiv(n, span)
    counts = x.new_empty(rows, blocks, 256, dtype=torch.int16)
    totals = x.new_empty(len(SHIFTS), rows, 256, dtype=torch.int32 if n < 2**31 else torch.int64)
    tallies = x.new_zeros(2, rows, blocks, dtype=torch.int64)
    prefix, finished = (x.new_zeros(rows, dtype=torch.int64) for _ in range(2))
    rank = torch.full_like(prefix, k)
    # A warp sums four histograms at a time. Only a kernel of its own can afford 32 warps for that.
    shared_warps, own_warps = (1, 1) if blocks <= 16 else (WARPS, 32)
    for total, shift in zip(totals, SHIFTS, strict=True):
        count_digits[(rows * blocks,)](
            x, prefix, counts, total, finished, x.stride(0), n, span, blocks, shift,
            TILE, 32 * WARPS, strategy == "last block", 4 * WARPS, num_warps=WARPS, **FUSION,
        )  # fmt: skip
        if strategy == "own kernel":
            sum_counts[(rows,)](counts, total, blocks, 4 * own_warps, num_warps=own_warps, **FUSION)
        next_prefix, next_rank = torch.empty_like(prefix), torch.empty_like(rank)
        warps = shared_warps if strategy == "every block" else 1
        choose_digit[(rows * blocks,)](
            counts, total, prefix, rank, next_prefix, next_rank, *tallies, blocks,
            strategy == "every block", 4 * warps, num_warps=warps, **FUSION,
        )  # fmt: skip
        prefix, rank = next_prefix, next_rank
    return Passes(totals, prefix), tallies


def select(x: torch.Tensor, k: int, strategy: Strategy) -> tuple[torch.Tensor, torch.Tensor]:
    """The k largest values of each row of x, in descending order, and their indices."""
    rows, n = x.shape
    passes, tallies = find_kth_key(x, k, strategy)
    span, blocks = block_span(rows, n, card(x.device)), tallies.shape[-1]
    winners = x.new_empty(rows, k, dtype=torch.int64)
    gather_winners[(rows * blocks,)](
        x, passes.kth_key, *tallies.cumsum(-1), winners, x.stride(0), n, span, blocks, k,
        TILE, 32 * WARPS, num_warps=WARPS, **FUSION,
    )  # fmt: skip
    return sort_winners(x.gather(1, winners), winners)
