"""`gpulab.topk`, and the torch op behind it."""

import operator
from typing import Any

import torch

from gpulab.kernels.backend import interpreting
from gpulab.kernels.ops import define
from gpulab.kernels.topk import dispatch
from gpulab.kernels.topk.layout import Winners
from gpulab.kernels.topk.radix_calls import radix_passes, radix_topk

__all__ = ["radix_passes", "radix_topk", "topk"]


def _fake(x: torch.Tensor, k: int, dim: int, largest: bool, sort: bool) -> Winners:
    values, indices = torch.topk(x, k, dim, largest, sort)
    return values, indices


def _keep_indices(ctx: Any, inputs: tuple[Any, ...], output: Winners) -> None:
    ctx.shape, ctx.dim = inputs[0].shape, inputs[2]
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, grad: torch.Tensor, _: Any) -> tuple[torch.Tensor | None, ...]:
    spread = grad.new_zeros(ctx.shape).scatter(ctx.dim, ctx.saved_tensors[0], grad)
    return spread, None, None, None, None


def _composed(op: Any, x: torch.Tensor, k: int, dim: int, *order: bool) -> Winners:
    indices = op(x.detach(), k, dim, *order)[1]
    return x.gather(dim, indices), indices


_op = define(
    "topk",
    "(Tensor x, SymInt k, int dim, bool largest, bool sort) -> (Tensor, Tensor)",
    dispatch.select, _fake, _keep_indices, _backward, _composed,
)  # fmt: skip


def topk(
    input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> torch.return_types.topk:
    """`torch.topk`, in about one read of the input. Every NaN ranks above +inf.

    Off the GPU this is `torch.topk` itself, unless TRITON_INTERPRET=1.
    """
    if not (
        isinstance(input, torch.Tensor) and (input.is_cuda or (input.is_cpu and interpreting()))
    ):
        return torch.topk(input, k, dim, largest, sorted)
    if not torch.compiler.is_compiling():  # where k may be a symbol
        k, dim = operator.index(k), operator.index(dim)
    return torch.return_types.topk(_op(input, k, dim, largest, sorted))
