"""Top-k of short rows: hold several rows in registers, and take each one's maximum k times."""

import torch
import triton
import triton.language as tl

from gpulab.kernels.compat import static, steps
from gpulab.kernels.sizes import ceil_div
from gpulab.kernels.topk.keys import key_of, spare_bits
from gpulab.kernels.topk.layout import Layout, Winners
from gpulab.kernels.topk.plans import Rounds
from gpulab.kernels.topk.rows import address, row_start


@triton.jit
def take_rounds(
    source: tl.tensor, column: tl.tensor, n: tl.tensor, k: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, LARGEST: tl.constexpr, WIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each row's best k columns, and whether two rivals looked alike.

    An item is a key with its column in the low bits: beside it if WIDE, and otherwise over it.
    """
    key = key_of(tl.load(source, mask=column < n), LARGEST)
    key = key.to(tl.uint64) * N if WIDE else key // N * N
    items = tl.where(column < n, key | (N - 1 - column).to(key.dtype), 0)
    last = tl.zeros([source.shape[0]], items.dtype)
    alike = last != 0
    winners = tl.zeros([source.shape[0], K], tl.int32)
    for place in steps(0, k + 1, 1):
        # Subtraction wraps, so the items below the last winner come out on top, still in order.
        best = last + tl.max(tl.max(items - last[:, None, None], 1), 1)
        alike |= best // N == last // N
        won = N - 1 - (best % N).to(tl.int32)
        winners, last = tl.where(tl.arange(0, K) == place, won[:, None], winners), best
    return winners, tl.max(alike.to(tl.int32))


@static
@triton.jit(do_not_specialize=["rows", "k"])
def select_by_rounds(
    x: tl.tensor, starts: tl.tensor, values: tl.tensor, indices: tl.tensor,
    stride: tl.tensor, step: tl.tensor, rows: tl.tensor, n: tl.tensor, k: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Reads ROWS rows, WIDTH columns at a time, and writes each one's best k in order."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    x = row_start(x, starts, stride, tl.minimum(row, rows - 1))
    column = tl.arange(0, N // WIDTH)[None, :, None] * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    source = address(x[:, None, None], column, step)
    winners, alike = take_rounds(source, column, n, k, N, K, LARGEST, False)
    if 1 << spare_bits(x.dtype.element_ty) < N:  # noqa: SIM102 (this one is decided at compile time)
        if alike:  # the columns covered bits that may matter: rare, unless there are ties
            winners, alike = take_rounds(source, column, n, k, N, K, LARGEST, True)
    at = row[:, None] * k + tl.arange(0, K)
    kept = (row[:, None] < rows) & (tl.arange(0, K) < k)
    tl.store(values + at, tl.load(address(x[:, None], winners, step), mask=kept), mask=kept)
    tl.store(indices + at, winners, mask=kept)


def select(x: torch.Tensor, at: Layout, plan: Rounds, k: int, largest: bool) -> Winners:
    values, indices = at.new_winners(x, k)
    select_by_rounds[(ceil_div(at.rows, plan.rows),)](
        x, at.starts(x), values, indices, at.stride, at.step, at.rows, at.n, k,
        *plan, largest, num_warps=1,
    )  # fmt: skip
    return values, indices
