"""How a top-k call is cut into GPU programs. Plain arithmetic, so lessons use it without Triton."""

import math
from typing import Literal, NamedTuple

from gpulab.kernels.backend import Card
from gpulab.kernels.sizes import ceil_div, power_of_2
from gpulab.kernels.topk.layout import Layout

type Strategy = Literal["last block", "every block", "own kernel"]
STRATEGIES: tuple[Strategy, ...] = ("last block", "every block", "own kernel")
SAMPLE_MAX_K = 4096
MAX_CANDIDATES = 16_384  # that one program holds in registers
MAX_SPANS = 128


def block_span(rows: int, n: int, card: Card) -> int:
    """Elements to a radix-select block, by PyTorch's rule: 4 to 64 for each of 256 threads."""
    resident_threads = card.multiprocessors * 6 * 256
    return 256 * min(max(ceil_div(rows * n, resident_threads), 4), 64)


class Rounds(NamedTuple):
    columns: int
    winners: int
    rows: int  # to a warp
    width: int  # columns that a row's threads load at once


class Spread(NamedTuple):
    """Sizes for `scan_lanes`, which spreads one job's scan over many programs."""

    width: int  # lanes to a program
    fold: int  # threads to a lane
    warps: int
    stages: int


class Lanes(NamedTuple):
    spans: int  # jobs to a row
    lanes: int
    cap: int  # items sorted at the end: k and some room, as a power of two
    tile: int  # dirty elements re-read at a time
    warps: int
    stages: int  # loads in flight
    spread: Spread | None

    @property
    def words(self) -> int:
        """A job's scratch: its lanes' summary, its dirty lanes, and its pool of 8-byte items."""
        return (3 * self.lanes if self.spread else 0) + self.cap + 2 * (self.tile + self.cap)


class Sample(NamedTuple):
    sample: int  # 0 if the whole row is a candidate
    rank: int  # of the bar in the sample
    room: int  # items that the pool holds
    cap: int  # candidates in registers
    winners: int
    tile: int
    warps: int
    sorts: bool
    registers: int  # left alone, the compiler takes so many that few programs fit


class Zoom(NamedTuple):
    sizes: tuple[int, ...]  # of a group, at each level


type Plan = Rounds | Lanes | Sample | Zoom | None


def choose_plan(at: Layout, k: int, sort: bool, card: Card) -> Plan:
    """The rule. None leaves the selecting to torch, where k is too near n to skip much."""
    narrow = at.itemsize <= 4  # a key and its index fit 64 bits
    if narrow and at.n <= 512 and k <= 32 and k * power_of_2(at.n) <= 8192:
        return rounds_plan(at, k)
    few_rows = 3 * at.rows < card.multiprocessors
    most_k = 512 if few_rows and at.n > 2**16 else 256
    if narrow and k <= most_k and at.n >= (16 if k <= 128 else 128) * k:
        return lanes_plan(at, k, card)
    if k <= SAMPLE_MAX_K:
        plan = sample_plan(at, k, sort and narrow, card)
        if plan and not (few_rows and at.n > 2**18):  # it has only one program to a row
            return plan
        return zoom_plan(at, k, max(16 * k, 2**15))
    in_place = at.step is None and (at.rows == 1 or at.stride == at.n)  # or torch may copy it
    if at.n < (32 if in_place else 4) * k or (in_place and at.rows * at.n < 2**25):
        return None
    return zoom_plan(at, k, max(8 * k, 2**21 // at.rows))


def spare_bytes(at: Layout) -> int:
    """A row's share of the documented bound on scratch memory, apart from 4 times its output."""
    return at.n * at.itemsize // 50 + 9000 + 990_000 // at.rows


def rounds_plan(at: Layout, k: int) -> Rounds:
    columns = power_of_2(at.n)
    # Few threads to a row need few shuffles. With few rows, more threads finish sooner.
    threads = min(max(columns // (8 if at.rows <= 2048 else 16 if at.itemsize == 4 else 32), 1), 32)
    vector = at.vector if not at.skewed and at.n % 16 == 0 else 1
    if vector == 1:  # or the compiler would lay the threads out along the columns
        threads = max(threads, 2)
    return Rounds(columns, power_of_2(k), 32 // threads, min(threads * vector, columns))


def lanes_plan(at: Layout, k: int, card: Card) -> Lanes:
    """The most parallel plan whose scratch memory keeps the bound."""
    winners = (8 + at.itemsize) * k
    # A long row gets a job for each multiprocessor, and more if those would be very long.
    spans = 1 if at.n <= 2**20 else max(card.multiprocessors // at.rows, ceil_div(at.n, 2**23))
    spans = min(spans, MAX_SPANS)
    while True:
        plan = _plan_jobs(at.rows * spans, at.n // spans, k, card)._replace(spans=spans)
        if spans * (4 * plan.words + winners) <= spare_bytes(at) + 5 * winners:
            return plan
        if spans == 1:
            return plan._replace(spread=None)
        spans //= 2


def _plan_jobs(jobs: int, size: int, k: int, card: Card) -> Lanes:
    waves = jobs / card.multiprocessors
    spread = waves < 0.75 and size > 2**14
    cap = max(16, power_of_2(k + k // 8 if k <= 256 else k))
    deep = size > 2**18

    # Finishing costs in proportion to the lanes, and re-reading to k * k * size / lanes^2.
    scale = 2 if waves > 16 and size > 2**16 else 1.4
    lanes = power_of_2(math.ceil(scale * math.cbrt(k * k * size)))
    if waves < 3:  # few programs must keep many loads in flight
        lanes = max(2048, 16 * cap) if not deep else 8192 if size > 2**21 else max(4096, 16 * cap)
    lanes = max(min(max(lanes, 128), 8192, power_of_2(size) // 8), 2 * cap)
    warps = 1 if lanes < 512 else max(2, lanes // 512)
    tile = max(cap, warps * (128 if deep else 64))
    alone = waves < 1.5
    stages = {2048: 8 if alone else 3, 4096: 6 if alone else 4}.get(lanes, 3 if warps > 1 else 1)
    return Lanes(1, lanes, cap, tile, warps, stages, _spread(jobs, lanes) if spread else None)


def _spread(jobs: int, lanes: int) -> Spread:
    """Fold threads onto each lane until the GPU has about 2^17 elements in hand at a time."""
    fold = min(64, power_of_2(ceil_div(2**17, jobs * lanes)))
    if fold == 1:
        return Spread(width=256, fold=1, warps=2, stages=12)
    return Spread(width=1024 // fold, fold=fold, warps=4, stages=4)


def sample_plan(at: Layout, k: int, sort: bool, card: Card, hits: int = 64) -> Sample | None:
    """Sample until about `hits` winners are in it. None if the pool would not fit registers."""
    sample = max(min(power_of_2(ceil_div(hits * at.n, k)), 8192, power_of_2(at.n) // 8), 1)
    rank = _almost_surely_above(k * sample / at.n)
    room = ceil_div(_almost_surely_above(rank + rank // 16) * at.n, 16 * sample) * 16
    cap = power_of_2(max(room, 64))
    if cap >= at.n or at.n <= 2048:
        sample, room, cap = 0, ceil_div(k, 16) * 16, power_of_2(max(at.n, 64))
    if cap > MAX_CANDIDATES:
        return None
    warps = max(cap // 512, sample // 512, 1)
    if at.rows < 2 * card.multiprocessors:  # each row can have more of the GPU
        most = 32 if at.rows <= card.multiprocessors else 16
        warps = max(warps, min(power_of_2(at.n) // 1024, most))
    tile = 32 * warps * (32 if at.itemsize <= 4 else 16)
    registers = 80 if sample and warps <= 8 else 64
    cap = max(cap, 64 * warps)
    # One program sorts a large k slowly, and compiles slowly too. `sort.py` uses the whole GPU.
    sort = sort and k <= (512 if at.rows < card.multiprocessors else 2048)
    return Sample(sample, rank, room, cap, power_of_2(k), tile, warps, sort, registers)


def _almost_surely_above(mean: float) -> int:
    """A random count with this mean gets there less than once in a million times."""
    return math.ceil(mean + 5 * math.sqrt(mean) + 6)


def zoom_plan(at: Layout, k: int, wanted: int) -> Zoom:
    """Groups get smaller by as much as `wanted` candidates a level allow."""
    room = 2 * k + 2 + spare_bytes(at) // max(at.itemsize, 4)
    most = min(wanted, room + (3 * k if k > SAMPLE_MAX_K else 0))
    fan = 1 << (most // (k + 1)).bit_length() - 1
    sizes = [power_of_2(ceil_div(at.n, most))]
    while sizes[-1] > 1:
        sizes.append(max(sizes[-1] // fan, 1))
    return Zoom(tuple(sizes))
