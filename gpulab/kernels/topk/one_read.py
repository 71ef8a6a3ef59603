"""Exact, sorted top-k that reads its input once, for k up to a few hundred.

Deal a row into lanes like cards: element i goes to lane i % LANES. One pass keeps each lane's best
value, where it was, and its second-best value. Pick a bar that k lane bests reach. Whatever beats
the bar is a lane's best, or lies in a *dirty* lane, whose second best beats the bar too. Dirty
lanes are few, about k * k / (2 * LANES) on shuffled data, and only they are read again.

A *job* is a row, or one span of a long row. Merging the spans' winners gives the row's.
"""

import torch
import triton
import triton.language as tl

from gpulab.kernels.compat import static, steps
from gpulab.kernels.overlap import overlaps, take_turn
from gpulab.kernels.topk.keys import key_of, score_key, score_of, to_value, worst
from gpulab.kernels.topk.layout import Layout, Winners
from gpulab.kernels.topk.plans import Lanes
from gpulab.kernels.topk.pool import append, by_thread, keep_best, pack, unpack, write_winners
from gpulab.kernels.topk.rows import address, align, row_start
from gpulab.kernels.topk.sort import merge

NAN_WINS = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def locate(
    x: tl.tensor, starts: tl.tensor, stride: tl.tensor, step: tl.tensor, n: tl.tensor,
    spans: tl.tensor, job: tl.tensor, SKEWED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The job is data[skew:size], and data[0] has the index `first` in its row."""
    span = n // (32 * spans) * 32  # so that every span starts as well aligned as its row
    first = (job % spans).to(tl.int64) * span
    size = tl.where(job % spans == spans - 1, n - first, span)  # the last span takes the remainder
    data, skew = align(address(row_start(x, starts, stride, job // spans), first, step), SKEWED)
    return data, first - skew, skew, size.to(tl.int32) + skew


@triton.jit
def deal(
    best: tl.tensor, origin: tl.tensor, second: tl.tensor, score: tl.tensor, start: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Show each lane one more score, from the stretch of the row that begins at `start`."""
    second = tl.maximum(second, tl.minimum(best, score), NAN_WINS)
    new = tl.maximum(best, score, NAN_WINS)
    changed = new.to(tl.int32, bitcast=True) != best.to(tl.int32, bitcast=True)
    return new, tl.where(changed, start, origin), second


@triton.jit
def scan(
    x: tl.tensor, step: tl.tensor, skew: tl.tensor, size: tl.tensor, at: tl.tensor,
    STRETCH: tl.constexpr, STAGES: tl.constexpr, LARGEST: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Best key, its index and second-best key of x[at::STRETCH]. No thread talks to another."""
    WORST: tl.constexpr = worst(x.dtype.element_ty, LARGEST)
    # Take both ragged ends first, so that the loop needs no mask.
    end = tl.maximum(size // STRETCH, 1) * STRETCH
    head = tl.load(address(x, at, step), mask=(at >= skew) & (at < size), other=WORST)
    tail = tl.load(address(x, end + at, step), mask=at < size - end, other=WORST)
    best = score_of(head, LARGEST)
    second = tl.zeros_like(best)
    if best.dtype.is_floating():
        best = to_value(score_key(best))  # one bit pattern for NaN, the one that tl.maximum returns
        second += WORST
    origin = tl.where(at >= skew, 0, STRETCH)
    best, origin, second = deal(best, origin, second, score_of(tail, LARGEST), end)
    for start in steps(STRETCH, end, STRETCH, num_stages=STAGES):
        score = score_of(tl.load(address(address(x, start, step), at, step)), LARGEST)
        best, origin, second = deal(best, origin, second, score, start)
    key = score_key(best)
    return key, origin + at, tl.minimum(score_key(second), key)  # floats do not order -0.0 and 0.0


@static
@triton.jit
def scan_lanes(
    x: tl.tensor, starts: tl.tensor, summary: tl.tensor,
    stride: tl.tensor, step: tl.tensor, n: tl.tensor, spans: tl.tensor,
    LANES: tl.constexpr, WIDTH: tl.constexpr, FOLD: tl.constexpr, STAGES: tl.constexpr,
    SKEWED: tl.constexpr, LARGEST: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """For too few jobs to fill the GPU. Reads WIDTH lanes of a job; writes three words for each."""
    take_turn(OVERLAP)
    job, part = tl.program_id(0) // (LANES // WIDTH), tl.program_id(0) % (LANES // WIDTH)
    x, _, skew, size = locate(x, starts, stride, step, n, spans, job, SKEWED)
    lane = part * WIDTH + tl.arange(0, WIDTH)
    at = tl.arange(0, FOLD)[:, None] * LANES + lane[None, :]  # FOLD threads share a lane
    keys, indices, seconds = scan(x, step, skew, size, at, FOLD * LANES, STAGES, LARGEST)
    key, flipped = unpack(tl.max(pack(keys, ~indices), 0))  # a tie goes to the lowest index
    second = tl.max(tl.where(indices == ~flipped[None, :], seconds, keys), 0)
    summary += job * 3 * LANES + lane
    tl.store(summary, key)
    tl.store(summary + LANES, ~flipped)
    tl.store(summary + 2 * LANES, second)


@triton.jit
def reread(
    x: tl.tensor, step: tl.tensor, skew: tl.tensor, size: tl.tensor,
    pool: tl.tensor, count: tl.tensor, dirty: tl.tensor, n_dirty: tl.tensor,
    bar: tl.tensor, k: tl.tensor,
    LANES: tl.constexpr, CAP: tl.constexpr, TILE: tl.constexpr, THREADS: tl.constexpr,
    LARGEST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pool whatever else beats the bar in the dirty lanes. Returns the pool's size, at most CAP."""
    work = n_dirty * tl.cdiv(size, LANES)
    for start in steps(0, work, TILE):
        j = start + tl.arange(0, TILE)
        pooled = tl.load(dirty + j % n_dirty).to(tl.int32)  # the index of the lane's best
        at = j // n_dirty * LANES + (pooled & (LANES - 1))
        unseen = (j < work) & (at >= skew) & (at < size) & (at != pooled)
        key = key_of(tl.load(address(x, at, step), mask=unseen), LARGEST)
        count = append(pool, count, pack(key, at), unseen & (key > bar), THREADS)
        tl.debug_barrier()
        if count > CAP:  # a higher bar keeps the pool exact: k items still reach it
            slot = tl.max_contiguous(tl.arange(0, 2 * TILE), 1)  # one to a thread, as in by_thread
            items = tl.load(pool + slot, mask=slot < count, other=0)
            tl.debug_barrier()
            bar, count = keep_best(
                pool, unpack(items)[0], items, slot < count, bar, k, CAP, THREADS
            )
            tl.debug_barrier()
    return count


@static
@triton.jit(do_not_specialize=["k"])
def select_winners(
    x: tl.tensor, starts: tl.tensor, scratch: tl.tensor, values: tl.tensor, indices: tl.tensor,
    stride: tl.tensor, step: tl.tensor, n: tl.tensor, spans: tl.tensor, k: tl.tensor,
    LANES: tl.constexpr, CAP: tl.constexpr, TILE: tl.constexpr, THREADS: tl.constexpr,
    STAGES: tl.constexpr, VECTOR: tl.constexpr, SCANNED: tl.constexpr,
    SKEWED: tl.constexpr, LARGEST: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One program per job. Reads the job, or its summary, and writes its best k in order."""
    take_turn(OVERLAP)
    x, first, skew, size = locate(x, starts, stride, step, n, spans, tl.program_id(0), SKEWED)
    job = tl.program_id(0).to(tl.int64)

    # 1. Summarise the lanes, unless scan_lanes has.
    lane = tl.arange(0, LANES)
    if SCANNED:
        summary = scratch + job * 3 * LANES + lane
        key, second = tl.load(summary), tl.load(summary + 2 * LANES)
        index = tl.load(summary + LANES).to(tl.int32)
        scratch += tl.num_programs(0) * 3 * LANES
    else:
        key, index, second = scan(x, step, skew, size, lane, LANES, STAGES, LARGEST)
    key, second = by_thread(key, THREADS, VECTOR), by_thread(second, THREADS, VECTOR)
    index = by_thread(index, THREADS, VECTOR)

    # 2. Set the bar, pool the lane bests that reach it, and list the dirty lanes.
    dirty = scratch + job * (2 * TILE + 3 * CAP)
    pool, real = (dirty + CAP).to(tl.pointer_type(tl.uint64)), index < size
    bar, count = keep_best(
        pool, key, pack(key, index), real, tl.min(key), k, (k + CAP) // 2, THREADS
    )
    n_dirty = append(dirty, 0, index, second > bar, THREADS)
    tl.debug_barrier()

    # 3. Read the dirty lanes again.
    count = reread(
        x, step, skew, size, pool, count, dirty, n_dirty, bar, k, LANES, CAP, TILE, THREADS, LARGEST
    )

    # 4. Sort the pool and write its first k.
    values, indices = values + job * k, indices + job * k
    write_winners(x, step, first, pool, count, values, indices, k, CAP, LARGEST, True)


def select(x: torch.Tensor, at: Layout, plan: Lanes, k: int, largest: bool) -> Winners:
    spans, spread, jobs = plan.spans, plan.spread, at.rows * plan.spans
    overlap = spread is not None and overlaps(x)
    starts, sizes = at.starts(x), (at.stride, at.step, at.n, spans)
    scratch = x.new_empty(jobs * plan.words, dtype=torch.uint32)
    if spread:
        scan_lanes[(jobs * plan.lanes // spread.width,)](
            x, starts, scratch, *sizes, plan.lanes, spread.width, spread.fold, spread.stages,
            at.skewed, largest, overlap, num_warps=spread.warps, launch_pdl=overlap,
        )  # fmt: skip
    values, indices = at.new_winners(x, spans * k)
    select_winners[(jobs,)](
        x, starts, scratch, values, indices, *sizes, k,
        plan.lanes, plan.cap, plan.tile, 32 * plan.warps, plan.stages,
        4 if spread else min(at.vector, plan.lanes // (32 * plan.warps)), spread is not None,
        at.skewed, largest, overlap, num_warps=plan.warps, launch_pdl=overlap,
    )  # fmt: skip
    return (values, indices) if spans == 1 else merge((values, indices), k, spans, k, largest)
