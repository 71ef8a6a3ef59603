"""Our attention kernel as a torch op, and the pass that puts it into an exported step."""

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.nn.functional import scaled_dot_product_attention

from gpulab.kernels.ops import LIBRARY
from gpulab.kernels.sizes import power_of_2


def fits(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> bool:
    """Whether the kernel can take these: one query, in float32, with the heads side by side."""
    width = query.shape[-1]
    return (
        (query.dtype, bias.dtype, query.shape[2], width)
        == (torch.float32, torch.float32, 1, power_of_2(width))
        and (keys.shape, keys.stride()) == (values.shape, values.stride())
        and query.stride()[1::2] == keys.stride()[1::2] == (width, 1)
        and bias.stride(-1) == 1
    )


def _attend(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    if not (query.is_cuda and fits(query, keys, values, bias)):  # the interpreter would be too slow
        return scaled_dot_product_attention(query, keys, values, bias, scale=1.0).contiguous()
    from gpulab.lessons.capstone import one_query

    return one_query.attend(query, keys, values, bias)


LIBRARY.define("attend(Tensor query, Tensor keys, Tensor values, Tensor bias) -> Tensor")
LIBRARY.impl("attend", _attend, "CompositeExplicitAutograd")
torch.library.register_fake("gpulab::attend", lambda query, *_: query.new_empty(query.shape))


def use_our_attention(program: ExportedProgram) -> ExportedProgram:
    """Changes a step from `export_step` in place, and returns it."""
    theirs = torch.ops.aten.scaled_dot_product_attention.default
    for node in program.graph.find_nodes(op="call_function", target=theirs):
        node.target, node.kwargs = torch.ops.gpulab.attend.default, {}  # ours has T5's scale of 1
    program.graph_module.recompile()
    return program
