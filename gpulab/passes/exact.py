"""Which ops give the same bits on the CPU as on a GPU. One last bit can change a branch."""

import operator

import torch
from torch.fx import Node

from gpulab.passes.graphs import op_name, tensors

aten = torch.ops.aten
# These read only the dtype and device of their first argument. Each has a twin without it.
NEW_OPS = {
    "new_empty": aten.empty.memory_format,
    "new_full": aten.full.default,
    "new_ones": aten.ones.default,
    "new_zeros": aten.zeros.default,
}
COPY_OPS = {"to", "to_copy", "type_as"}
EXACT_OPS = NEW_OPS.keys() | COPY_OPS | {
    "empty", "empty_like", "full", "full_like", "ones", "ones_like", "scalar_tensor", "zeros",
    "zeros_like", "lift_fresh_copy",
    "alias", "cat", "clone", "contiguous", "copy", "detach", "expand", "fill", "flatten", "flip",
    "getitem", "index", "index_select", "masked_fill", "permute", "reshape", "roll", "select",
    "select_scatter", "slice", "slice_scatter", "split", "split_with_sizes", "squeeze", "stack",
    "unbind", "unsqueeze", "view", "where", "zero",
    "all", "any", "count_nonzero", "eq", "equal", "ge", "gt", "le", "lt", "ne",
    "and", "iand", "ior", "ixor", "or", "xor", "lshift", "rshift",
    "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor",
    "logical_and", "logical_not", "logical_or", "logical_xor",
    "assert_async", "assert_tensor_metadata", "is_nonzero", "item", "local_scalar_dense",
}  # fmt: skip
INTEGER_OPS = {
    "abs", "amax", "amin", "arange", "clamp", "clamp_max", "clamp_min", "cumsum", "div",
    "floor_divide", "fmod", "max", "maximum", "min", "minimum", "prod", "remainder", "sign", "sum",
}  # fmt: skip
# One rounding each, so exact in float32 and float64 too. With `alpha`, a GPU fuses two into one.
BASIC_OPS = {"add", "mul", "neg", "rsub", "sub"}


def is_exact(node: Node) -> bool:
    if node.target is not operator.getitem and getattr(node.target, "namespace", "") != "aten":
        return False
    values = [tensor for source in (node, *node.all_input_nodes) for tensor in tensors(source)]
    floats = {value.dtype for value in values if value.is_floating_point() or value.is_complex()}
    if op_name(node) in INTEGER_OPS:
        return not floats
    if op_name(node) in BASIC_OPS:
        fused = "alpha" in node.kwargs or len(node.args) > 2
        return not floats or (floats <= {torch.float32, torch.float64} and not fused)
    return op_name(node) in EXACT_OPS
