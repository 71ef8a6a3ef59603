"""Radix select in plain torch: the same steps as the kernels, and what they are tested against."""

from typing import NamedTuple

import torch

SHIFTS = (24, 16, 8, 0)  # where each pass's digit lies in the key


class Passes(NamedTuple):
    """What radix select learns about each row."""

    histograms: torch.Tensor  # (4, rows, 256): digit counts of the keys still in the running
    kth_key: torch.Tensor  # (rows,)


def to_keys(x: torch.Tensor) -> torch.Tensor:
    """Keys from 0 to 2^32 - 1 that sort like the float32 values, held in int64."""
    bits = x.view(torch.int32).long() & 0xFFFFFFFF
    keys = torch.where(bits >> 31 == 1, bits ^ 0xFFFFFFFF, bits ^ 0x80000000)
    return keys.masked_fill(x.isnan(), 0xFFFFFFFF)


def to_values(keys: torch.Tensor) -> torch.Tensor:
    bits = torch.where(keys >> 31 == 1, keys ^ 0x80000000, keys ^ 0xFFFFFFFF)
    return bits.to(torch.int32).view(torch.float32)


def passes(x: torch.Tensor, k: int) -> Passes:
    """Find the k-th largest key of each row of x, one 8-bit digit at a time."""
    keys = to_keys(x)
    prefix = keys.new_zeros(len(x), 1)
    rank = torch.full_like(prefix, k)
    histograms = keys.new_zeros(len(SHIFTS), len(x), 256)
    for histogram, shift in zip(histograms, SHIFTS, strict=True):
        head = keys >> shift
        histogram.scatter_add_(1, head & 0xFF, (head >> 8 == prefix).long())
        above = histogram.sum(1, keepdim=True) - histogram.cumsum(1)
        digit = (above >= rank).sum(1, keepdim=True)
        prefix, rank = prefix * 256 + digit, rank - above.gather(1, digit)
    return Passes(histograms, prefix.squeeze(1))


def select(x: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The k largest values of each row of x, in descending order, and their indices."""
    keys, kth_key = to_keys(x), passes(x, k).kth_key[:, None]
    above, tied = keys > kth_key, keys == kth_key
    wins = above | (tied & (tied.cumsum(1) <= k - above.sum(1, keepdim=True)))
    indices = wins.nonzero()[:, 1].view(len(x), k)
    order = keys.gather(1, indices).argsort(descending=True, stable=True)
    indices = indices.gather(1, order)
    return x.gather(1, indices), indices
