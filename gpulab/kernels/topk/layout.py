"""Sees a tensor of any rank and strides as rows along one dimension, without copying it."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch

type Winners = tuple[torch.Tensor, torch.Tensor]  # values and indices, each (*batch, k)


class Layout(NamedTuple):
    batch: tuple[int, ...]  # the sizes of the other dimensions
    strides: tuple[int, ...]  # and their strides
    rows: int
    n: int
    stride: int | None  # between rows, if they are evenly spaced
    step: int | None  # between a row's elements, unless they are adjacent
    skewed: bool  # adjacent, but a row may start off a multiple of 16 bytes
    itemsize: int
    vector: int  # elements that a thread loads at once

    def starts(self, x: torch.Tensor) -> torch.Tensor | None:
        """Each row's offset, if no single stride gives it."""
        if self.stride is not None:
            return None
        starts = x.new_zeros((), dtype=torch.int64)
        for size, stride in zip(self.batch, self.strides, strict=True):
            starts = starts[..., None].add(torch.arange(size, device=x.device), alpha=stride)
        return starts

    def new_winners(self, x: torch.Tensor, k: int) -> Winners:
        values = x.new_empty(*self.batch, k)
        return values, torch.empty_like(values, dtype=torch.int64)


def layout_of(
    shape: tuple[int, ...], strides: tuple[int, ...], dim: int, itemsize: int, aligned: bool
) -> Layout:
    batch, apart = (tuple(both[:dim] + both[dim + 1 :]) for both in (shape, strides))
    moving = [pair for pair in zip(batch, apart, strict=True) if pair[0] != 1]
    even = all(outer == size * inner for (_, outer), (size, inner) in pairwise(moving))
    stride = (moving[-1][1] if moving else 0) if even else None
    step = None if strides[dim] == 1 else strides[dim]
    # Triton trusts a stride only if it is a multiple of 16.
    skewed = step is None and not (aligned and stride is not None and stride % 16 == 0)
    vector = 16 // itemsize if step is None else 1
    rows, n = math.prod(batch), shape[dim]
    return Layout(batch, apart, rows, n, stride, step, skewed, itemsize, vector)
