"""Reads exported graphs: their control flow, and the device that each node's value is on."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

SIZE_OPS = {"sym_size", "sym_numel", "sym_stride", "sym_storage_offset"}
# Operators that call one subgraph once, and the position of that argument.
WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


class Call(NamedTuple):
    """A cond, a while_loop or a wrapper: a node that hands operands to subgraphs."""

    subgraphs: tuple[GraphModule, ...]  # a while_loop's are its test and its body
    operands: tuple[Any, ...]  # one for each placeholder of each subgraph
    producers: tuple[GraphModule, ...]  # the subgraphs whose outputs become the node's
    predicate: Any = None
    carried: int = 0  # how many leading operands a loop replaces with its body's outputs


def op_name(node: Node) -> str:
    """`add` for aten.add.Tensor, aten.add_.Scalar and Python's own add."""
    return getattr(node.target, "__name__", "").partition(".")[0].strip("_")


def attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def call_of(node: Node) -> Call | None:
    if getattr(node.target, "namespace", None) != "higher_order":
        return None
    name, args = op_name(node), list[Any](node.args)
    if name == "cond":
        branches = attribute(args[1]), attribute(args[2])
        return Call(branches, tuple(args[3]), branches, predicate=args[0])
    if name == "while_loop":
        test, body = attribute(args[0]), attribute(args[1])
        return Call((test, body), (*args[2], *args[3]), (body,), outputs(test)[0], len(args[2]))
    if name in WRAPPERS:
        wrapped, *operands = args[WRAPPERS[name] :]
        return Call((attribute(wrapped),), tuple(operands), (attribute(wrapped),))
    return None


def placeholders(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def outputs(module: GraphModule) -> list[Any]:
    returned = module.graph.output_node().args[0]
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def all_nodes(module: GraphModule) -> Iterator[tuple[str, Node]]:
    """Every node, those of subgraphs too, with a name such as `true_graph_0.cond`."""
    for path, subgraph in module.named_modules():
        if isinstance(subgraph, GraphModule):
            for node in subgraph.graph.nodes:
                yield f"{path}.{node.name}".lstrip("."), node


def tensors(node: Node) -> list[torch.Tensor]:
    """The stand-ins that export left for a node's value: shapes, dtypes and devices, no data."""
    found: list[Any] = []
    map_aggregate(node.meta.get("val"), found.append)
    return [value for value in found if isinstance(value, torch.Tensor)]


def on_gpu(value: Any) -> bool:
    return isinstance(value, Node) and any(not tensor.is_cpu for tensor in tensors(value))
