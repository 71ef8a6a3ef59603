"""Exact, sorted top-k that reads its input once, for k up to 2048.

Deal a row into lanes like cards: element i goes to lane i % LANES. One pass keeps each lane's best
value, where it was, and its second-best value. Pick a bar that k lane bests reach. Whatever beats
the bar is a lane's best, or lies in a *dirty* lane, whose second best beats the bar too. Dirty
lanes are few, about k * k / (2 * LANES) on shuffled data, and only they are read again.

A *job* is a row, or one span of a long row. Merging the spans' winners gives the row's.
"""

import torch
import triton
import triton.language as tl

from gpulab.kernels.backend import card
from gpulab.kernels.compat import FUSION, steps
from gpulab.kernels.overlap import overlaps, take_turn
from gpulab.kernels.topk.keys import NAN_KEY, NO_KEY, to_key, to_value
from gpulab.kernels.topk.plans import one_read_plan
from gpulab.kernels.topk.pool import append, by_thread, keep_best, pack, unpack
from gpulab.kernels.topk.sort import merge

NAN_WINS = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def locate(
    job: tl.tensor, stride: tl.tensor, n: tl.tensor, span: tl.tensor, spans: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The offset of the job's row, the job's first index in that row, and its size."""
    first = (job % spans).to(tl.int64) * span
    size = tl.where(job % spans == spans - 1, n - first, span)  # the last span takes the remainder
    return (job // spans).to(tl.int64) * stride, first, size.to(tl.int32)


@triton.jit
def scan(
    x: tl.tensor, size: tl.tensor, at: tl.tensor, STEP: tl.constexpr, STAGES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Best key, its index and second-best key of x[at::STEP]. No thread talks to another."""
    whole = size // STEP * STEP  # start from the ragged end, so that the loop needs no mask
    ragged = at < size - whole
    best = tl.load(x + whole + at, mask=ragged, other=float("-inf"))
    best = to_value(to_key(best))  # one bit pattern for NaN, the same that tl.maximum returns
    second = tl.full(at.shape, float("-inf"), tl.float32)
    origin = tl.where(ragged, whole, 0)
    for start in steps(0, whole, STEP, num_stages=STAGES):
        value = tl.load(x + start + at)
        second = tl.maximum(second, tl.minimum(best, value), NAN_WINS)
        new = tl.maximum(best, value, NAN_WINS)
        changed = new.to(tl.int32, bitcast=True) != best.to(tl.int32, bitcast=True)
        best, origin = new, tl.where(changed, start, origin)
    key = to_key(best)
    return key, origin + at, tl.minimum(to_key(second), key)  # floats do not order -0.0 and 0.0


@triton.jit
def scan_lanes(
    x: tl.tensor, summary: tl.tensor,
    stride: tl.tensor, n: tl.tensor, span: tl.tensor, spans: tl.tensor,
    LANES: tl.constexpr, WIDTH: tl.constexpr, FOLD: tl.constexpr, STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """For too few jobs to fill the GPU. Reads WIDTH lanes of a job; writes three words for each."""
    take_turn(OVERLAP)
    job, part = tl.program_id(0) // (LANES // WIDTH), tl.program_id(0) % (LANES // WIDTH)
    row, first, size = locate(job, stride, n, span, spans)
    lane = part * WIDTH + tl.arange(0, WIDTH)
    at = tl.arange(0, FOLD)[:, None] * LANES + lane[None, :]  # FOLD threads share a lane
    keys, indices, seconds = scan(x + row + first, size, at, FOLD * LANES, STAGES)
    key, flipped = unpack(tl.max(pack(keys, ~indices), 0))  # a tie goes to the lowest index
    second = tl.max(tl.where(indices == ~flipped[None, :], seconds, keys), 0)
    summary += job * 3 * LANES + lane
    tl.store(summary, key)
    tl.store(summary + LANES, ~flipped)
    tl.store(summary + 2 * LANES, second)


@triton.jit
def reread(
    x: tl.tensor, size: tl.tensor, pool: tl.tensor, count: tl.tensor,
    dirty: tl.tensor, n_dirty: tl.tensor, bar: tl.tensor, k: tl.tensor,
    LANES: tl.constexpr, CAP: tl.constexpr, TILE: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pool whatever else beats the bar in the dirty lanes. Returns the pool's size, at most CAP."""
    work = n_dirty * tl.cdiv(size, LANES)
    for start in steps(0, work, TILE):
        j = start + tl.arange(0, TILE)
        pooled = tl.load(dirty + j % n_dirty)  # the index of the lane's best
        at = j // n_dirty * LANES + (pooled & (LANES - 1))
        unseen = (j < work) & (at < size) & (at != pooled)
        key = to_key(tl.load(x + at, mask=unseen, other=float("-inf")))
        count = append(pool, count, pack(key, at), key > bar, THREADS)
        tl.debug_barrier()
        if count > CAP:  # a higher bar keeps the pool exact: k items still reach it
            slot = tl.max_contiguous(tl.arange(0, 2 * TILE), 1)  # one to a thread, as in by_thread
            keys, indices = unpack(tl.load(pool + slot, mask=slot < count, other=NO_KEY))
            tl.debug_barrier()
            bar, count = keep_best(pool, keys, indices, size, bar, k, CAP, THREADS)
            tl.debug_barrier()
    return count


@triton.jit(do_not_specialize=["k"])
def select_winners(
    x: tl.tensor, summary: tl.tensor, pool: tl.tensor, dirty: tl.tensor,
    values: tl.tensor, indices: tl.tensor,
    stride: tl.tensor, n: tl.tensor, span: tl.tensor, spans: tl.tensor, k: tl.tensor,
    LANES: tl.constexpr, CAP: tl.constexpr, TILE: tl.constexpr, THREADS: tl.constexpr,
    STAGES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One program per job. Reads the job, or its summary, and writes its k largest in order."""
    take_turn(OVERLAP)
    row, first, size = locate(tl.program_id(0), stride, n, span, spans)
    job = tl.program_id(0).to(tl.int64)
    x, pool, dirty = x + row + first, pool + job * (TILE + CAP), dirty + job * CAP

    # 1. Summarise the lanes, unless scan_lanes has.
    lane = tl.arange(0, LANES)
    if summary is None:
        key, index, second = scan(x, size, lane, LANES, STAGES)
    else:
        summary += job * 3 * LANES + lane
        key, second = tl.load(summary), tl.load(summary + 2 * LANES)
        index = tl.load(summary + LANES).to(tl.int32)
    key, index = by_thread(key, THREADS), by_thread(index, THREADS)

    # 2. Set the bar, pool the lane bests that reach it, and list the dirty lanes.
    bar, count = keep_best(pool, key, index, size, tl.min(key), k, (k + CAP) // 2, THREADS)
    n_dirty = append(dirty, 0, index, by_thread(second, THREADS) > bar, THREADS)
    tl.debug_barrier()

    # 3. Read the dirty lanes again.
    count = reread(x, size, pool, count, dirty, n_dirty, bar, k, LANES, CAP, TILE, THREADS)

    # 4. Sort the pool and write its first k.
    rank = tl.arange(0, CAP)
    items = tl.load(pool + rank, mask=rank < count, other=NO_KEY)
    won, where = unpack(tl.sort(items, descending=True))
    value = tl.load(x + where, mask=won == NAN_KEY, other=to_value(won))  # a NaN's own bits
    tl.store(values + job * k + rank, value, mask=rank < k)
    tl.store(indices + job * k + rank, first + where, mask=rank < k)


def select(x: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The k largest values of each row of x, in descending order, and their indices."""
    rows, n = x.shape
    plan = one_read_plan(rows, n, k, card(x.device))
    spans, spread = plan.spans, plan.spread
    span = n // (32 * spans) * 32  # every span starts as well aligned as its row
    jobs, layout = rows * spans, (x.stride(0), n, span, spans)
    # Not for spans: their merge measures slower when it may launch early.
    overlap = spread is not None and overlaps(x)

    summary = None
    if spread:
        summary = x.new_empty(jobs, 3, plan.lanes, dtype=torch.uint32)
        scan_lanes[(jobs * plan.lanes // spread.width,)](
            x, summary, *layout, plan.lanes, spread.width, spread.fold, spread.stages, overlap,
            num_warps=spread.warps, launch_pdl=overlap, **FUSION,
        )  # fmt: skip
    pool = x.new_empty(jobs, plan.tile + plan.cap, dtype=torch.uint64)
    dirty = x.new_empty(jobs, plan.cap, dtype=torch.int32)
    winners = x.new_empty(rows, spans * k), x.new_empty(rows, spans * k, dtype=torch.int64)
    select_winners[(jobs,)](
        x, summary, pool, dirty, *winners, *layout, k,
        plan.lanes, plan.cap, plan.tile, 32 * plan.warps, plan.stages, overlap,
        num_warps=plan.warps, launch_pdl=overlap, **FUSION,
    )  # fmt: skip
    return winners if spans == 1 else merge(winners, run=k, ways=spans, keep=k)
