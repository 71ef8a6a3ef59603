"""How a top-k call is cut into GPU programs. Plain arithmetic, so lessons use it without Triton."""

import functools
from typing import Literal, NamedTuple

from gpulab.kernels.backend import Card

type Strategy = Literal["last block", "every block", "own kernel"]
STRATEGIES: tuple[Strategy, ...] = ("last block", "every block", "own kernel")
ONE_READ_MAX_K = 2048
MAX_SPANS = 128


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_2(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def block_span(rows: int, n: int, card: Card) -> int:
    """Elements to a radix-select block, by PyTorch's rule: 4 to 64 for each of 256 threads."""
    resident_threads = card.multiprocessors * 6 * 256
    return 256 * min(max(ceil_div(rows * n, resident_threads), 4), 64)


class Spread(NamedTuple):
    """Sizes for `scan_lanes`, which spreads one job's scan over many programs."""

    width: int  # lanes to a program
    fold: int  # threads to a lane
    warps: int
    stages: int


class OneReadPlan(NamedTuple):
    spans: int  # jobs to a row
    lanes: int
    cap: int  # items sorted at the end: k and some room, as a power of two
    tile: int  # dirty elements re-read at a time
    warps: int
    stages: int  # loads in flight
    spread: Spread | None

    def scratch_per_row(self, k: int) -> int:
        pool, dirty = 8 * (self.tile + self.cap), 4 * self.cap
        summary = 12 * self.lanes if self.spread else 0
        span_winners = 12 * k if self.spans > 1 else 0
        return self.spans * (pool + dirty + summary + span_winners)


@functools.lru_cache
def one_read_plan(rows: int, n: int, k: int, card: Card) -> OneReadPlan:
    """The most parallel plan whose scratch memory keeps the documented bound."""
    allowed = n * 4 // 50 + 4 * 12 * k + 10_000 + 990_000 // rows
    # A long row gets a job for each multiprocessor, and more if those would be very long.
    spans = 1 if n <= 2**20 else max(card.multiprocessors // rows, ceil_div(n, 2**23))
    spans = min(spans, MAX_SPANS)
    while True:
        plan = _plan_jobs(rows * spans, n // spans, k, card)._replace(spans=spans)
        if plan.scratch_per_row(k) <= allowed:
            return plan
        if spans == 1:
            return plan._replace(spread=None)
        spans //= 2


def _plan_jobs(jobs: int, size: int, k: int, card: Card) -> OneReadPlan:
    waves = jobs / card.multiprocessors
    spread = waves < 0.75 and size > 2**14
    cap = max(16, power_of_2(k + k // 8 if k <= 256 else k))

    # More lanes mean less to re-read, but more registers and a longer bisection.
    deep = size > 2**18
    lanes = 2048 * (2 if deep or waves > 16 else 1) * (2 if deep and not spread else 1)
    lanes = min(max(lanes, 16 * cap), 8192, power_of_2(size) // 8)
    lanes = max(lanes, 2 * cap)
    warps = max(1, lanes // 512)
    tile = max(cap, warps * (128 if deep else 64))

    # A program with a multiprocessor to itself needs more loads in flight to keep it busy.
    alone = waves < 1.5 and lanes <= 2048
    stages = 1 if warps == 1 else 8 if alone else 4 if lanes == 4096 else 3
    return OneReadPlan(1, lanes, cap, tile, warps, stages, _spread(jobs, lanes) if spread else None)


def _spread(jobs: int, lanes: int) -> Spread:
    """Fold threads onto each lane until the GPU has about 2^17 elements in hand at a time."""
    fold = min(64, power_of_2(ceil_div(2**17, jobs * lanes)))
    if fold == 1:
        return Spread(width=256, fold=1, warps=2, stages=12)
    return Spread(width=1024 // fold, fold=fold, warps=4, stages=4)
