"""Top-k's entry points: they check the arguments and choose the kernels or plain torch."""

import functools
import operator
from collections.abc import Callable

import torch

from gpulab.kernels.backend import uses_triton
from gpulab.kernels.topk import reference
from gpulab.kernels.topk.plans import ONE_READ_MAX_K, STRATEGIES, Strategy

type Select = Callable[[torch.Tensor, int], tuple[torch.Tensor, torch.Tensor]]


def topk(
    input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> torch.return_types.topk:
    """`torch.topk` for the largest float32 values along the last dimension. NaN ranks first.

    Reads the input once for k up to 2048, and uses radix select above. The result is always sorted.
    On a CPU tensor this is `torch.topk` itself, unless TRITON_INTERPRET=1.
    """
    if not uses_triton(input):
        return torch.topk(input, k, dim, largest, sorted)
    from gpulab.kernels.topk import one_read

    rank = max(input.dim(), 1)
    if not -rank <= dim < rank:
        raise IndexError(f"dim={dim} is out of range for a tensor of {input.dim()} dimensions.")
    if dim % rank != rank - 1:
        raise NotImplementedError(
            f"gpulab.topk selects along the last dimension only, not dim={dim}. Use torch.topk."
        )
    if not largest:
        raise NotImplementedError("gpulab.topk does not cover largest=False. Use torch.topk.")
    if k > ONE_READ_MAX_K:
        return radix_topk(input, k)
    return _select_rows(one_read.select, input, k)


def radix_topk(
    input: torch.Tensor, k: int, strategy: Strategy = "own kernel"
) -> torch.return_types.topk:
    """Top-k by PyTorch's radix select. `strategy` says who sums the blocks' histograms."""
    if strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {STRATEGIES}, not {strategy!r}.")
    if not uses_triton(input):
        return _select_rows(reference.select, input, k)
    from gpulab.kernels.topk import radix

    return _select_rows(functools.partial(radix.select, strategy=strategy), input, k)


def radix_passes(input: torch.Tensor, k: int) -> reference.Passes:
    """Each pass's histogram and the k-th key, for every row of `input`."""
    rows = _as_rows(input, k)
    if k == 0:
        raise ValueError("There is no 0th largest value: k must be at least 1.")
    if not uses_triton(input):
        return reference.passes(rows, k)
    from gpulab.kernels.topk import radix

    with torch.cuda.device_of(input):
        return radix.find_kth_key(rows, k, "own kernel")[0]


def _as_rows(input: torch.Tensor, k: int) -> torch.Tensor:
    """`input` as a matrix with adjacent columns. A view where there is one, otherwise a copy."""
    if input.dtype != torch.float32:
        raise NotImplementedError(
            f"gpulab's top-k covers float32 only, not {input.dtype}. Use torch.topk, or .float()."
        )
    n = input.shape[-1] if input.dim() else 1
    if operator.index(k) < 0:
        raise RuntimeError(f"k={k} is negative.")
    if k > n:
        last = max(input.dim() - 1, 0)
        raise RuntimeError(f"k={k} is larger than dimension {last}, which has {n} elements.")
    rows = input.detach().resolve_neg().reshape(input.shape[:-1].numel(), n)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _select_rows(select: Select, input: torch.Tensor, k: int) -> torch.return_types.topk:
    rows, k = _as_rows(input, k), operator.index(k)
    if input.dim() == 0:
        values, indices = input.clone(), torch.zeros_like(input, dtype=torch.int64)
        return torch.return_types.topk((values, indices))
    shape = (*input.shape[:-1], k)
    if k == 0 or len(rows) == 0:
        values, indices = input.new_empty(shape), input.new_empty(shape, dtype=torch.int64)
    else:
        with torch.cuda.device_of(input):  # Triton launches on the current device
            values, indices = (result.view(shape) for result in select(rows, k))
    if input.requires_grad:
        values = input.gather(-1, indices)
    return torch.return_types.topk((values, indices))
