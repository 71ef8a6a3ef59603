"""The attention kernel for a decode step, which has one query for each row and head."""

import torch
import triton
import triton.language as tl

from gpulab.kernels.compat import static, steps

TILE, WARPS = 128, 4


@static
@triton.jit
def attend_kernel(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, bias: tl.tensor, out: tl.tensor,
    query_row: tl.tensor, cache_row: tl.tensor, cache_place: tl.tensor,
    bias_row: tl.tensor, bias_head: tl.tensor, places: tl.tensor,
    WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program per row and head. Reads the keys and values in use, and writes WIDTH floats."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = head * WIDTH + tl.arange(0, WIDTH)
    q = tl.load(query + row * query_row + column)
    bias += row * bias_row + head * bias_head
    peak, total, mix = -1e30, 0.0, tl.zeros([WIDTH], tl.float32)
    for start in steps(0, places, TILE):
        place = start + tl.arange(0, TILE)
        score = tl.load(bias + place, mask=place < places, other=float("-inf"))
        in_use = score[:, None] > float("-inf")
        at = row * cache_row + place[:, None] * cache_place + column
        key, value = tl.load(keys + at, in_use, 0.0), tl.load(values + at, in_use, 0.0)
        score += tl.sum(key * q, 1)
        # Softmax subtracts the highest score. When a tile raises it, the sums so far shrink.
        highest = tl.maximum(peak, tl.max(score))
        weight, shrink = tl.exp(score - highest), tl.exp(peak - highest)
        mix = mix * shrink + tl.sum(value * weight[:, None], 0)
        peak, total = highest, total * shrink + tl.sum(weight)
    tl.store(out + row * tl.num_programs(1) * WIDTH + column, mix / tl.where(total == 0, 1, total))


def attend(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    """For the layout that `attention.fits` checks."""
    rows, heads, places, width = keys.shape
    out, bias = query.new_empty(query.shape), bias.expand(rows, heads, 1, places)
    strides = query.stride(0), keys.stride(0), keys.stride(2), bias.stride(0), bias.stride(1)
    attend_kernel[rows, heads](
        query, keys, values, bias, out, *strides, places, width, TILE, num_warps=WARPS
    )
    return out
