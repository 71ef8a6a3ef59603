"""Cuts an exported program in two: what the host computes, and what the GPU does.

The host half runs first, and writes a log of each branch taken and each value that the GPU needs.
The GPU half makes no choices: it follows the log. So equal logs mean equal kernel launches.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from gpulab.passes.graphs import (
    SIZE_OPS,
    WRAPPERS,
    Call,
    all_nodes,
    attribute,
    call_of,
    on_gpu,
    op_name,
    tensors,
)

type Half = Callable[..., Any]  # (log, *inputs) -> outputs, with None for the other half's


class Writer:
    """The host half's log."""

    def __init__(self, size_of: Callable[[Any], int]) -> None:
        self.size_of = size_of
        self.path: list[Any] = []  # branches and numbers, which a CUDA graph cannot change
        self.uploads: list[torch.Tensor] = []

    def choose(self, predicate: Any) -> bool:
        self.path.append(taken := bool(predicate))
        return taken

    def send(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.uploads.append(value.clone())  # the host half may write to it later
        else:
            self.path.append(value)


class Reader:
    """The GPU half's log."""

    def __init__(self, path: Sequence[Any], uploads: Sequence[torch.Tensor]) -> None:
        self.path, self.uploads = iter(path), iter(uploads)

    def choose(self, _predicate: None) -> bool:
        return bool(next(self.path))

    def receive(self, is_tensor: bool) -> Any:
        return next(self.uploads if is_tensor else self.path)


def _cond(log: Writer | Reader, predicate: Any, if_true: Half, if_false: Half, *given: Any) -> Any:
    return (if_true if log.choose(predicate) else if_false)(log, *given)


def _loop(log: Writer | Reader, carried: int, test: Half, body: Half, *given: Any) -> Any:
    state, fixed = given[:carried], given[carried:]
    while True:
        predicate = test(log, *state, *fixed)
        if not log.choose(predicate[0] if isinstance(predicate, list | tuple) else predicate):
            return state
        state = body(log, *state, *fixed)


def gpu_work(node: Node) -> bool:
    """Whether the GPU half runs this node."""
    if node.target is operator.getitem and not call_of(source := node.all_input_nodes[0]):
        return gpu_work(source)  # attention, for one, returns CPU tensors among its outputs
    if node.op == "call_function" and node.meta.get("val") is None:
        return any(map(gpu_work, node.all_input_nodes[:1]))  # a check, or a write to a buffer
    return on_gpu(node)


def half(module: GraphModule, gpu: bool) -> Half:
    """One half of `module`, as generated Python. Subgraphs are cut in the same way."""
    graph, attributes = Graph(), dict[str, Any]()
    log = graph.placeholder("log")
    values: dict[Node, Any] = {}

    def constant(value: Any) -> Node:
        attributes[name := f"constant_{len(attributes)}"] = value
        return graph.get_attr(name)

    def argument(node: Node) -> Any:
        if gpu and _is_host_value(node):
            return graph.call_method("receive", (log, bool(tensors(node))))
        return values[node]

    def call_halves(node: Node, call: Call) -> Node:
        halves = [constant(half(subgraph, gpu)) for subgraph in call.subgraphs]
        operands = map_arg(call.operands, values.__getitem__)
        if op_name(node) in WRAPPERS:
            settings = node.args[: WRAPPERS[op_name(node)]]
            wrapper = constant(functools.partial(cast(Half, node.target), *settings))
            return graph.call_method("__call__", (wrapper, *halves, log, *operands))
        if op_name(node) == "while_loop":
            return graph.call_function(_loop, (log, call.carried, *halves, *operands))
        predicate = map_arg(call.predicate, values.__getitem__)
        return graph.call_function(_cond, (log, predicate, *halves, *operands))

    for node in module.graph.nodes:
        values[node] = None
        if node.op == "placeholder":
            values[node] = graph.placeholder(f"input_{len(values)}")
        elif node.op == "output":
            graph.output(map_arg(node.args[0], values.__getitem__))
        elif call := call_of(node):
            values[node] = call_halves(node, call)
        elif node.op == "get_attr" and (not tensors(node) or gpu_work(node) == gpu):
            values[node] = constant(attribute(node))
        elif node.op != "call_function":
            pass  # the other half's state, or the input guards, which run once for each new shape
        elif gpu_work(node) != gpu:
            if not gpu:
                for source in filter(_is_host_value, node.all_input_nodes):
                    graph.call_method("send", (log, values[source]))
        elif op_name(node) in SIZE_OPS and on_gpu(node.args[0]):
            values[node] = graph.call_method("size_of", (log, constant(Size(node))))
        else:
            arguments = {source: argument(source) for source in node.all_input_nodes}
            values[node] = graph.node_copy(node, arguments.__getitem__)
    return GraphModule(attributes, graph).forward


def _is_host_value(node: Node) -> bool:
    return not gpu_work(node) and not call_of(node) and node.meta.get("val") is not None


class Size:
    """A size of a GPU tensor, which the host works out from the inputs' shapes."""

    def __init__(self, node: Node) -> None:
        self.name, self.value = node.name, node.meta["val"]


def refuse_gpu_reads(module: GraphModule) -> None:
    """The host half runs first, so it can use nothing that the GPU computes."""
    for name, node in all_nodes(module):
        if node.op != "call_function" or call_of(node) or op_name(node) in SIZE_OPS:
            continue
        sources = [source for source in node.all_input_nodes if not call_of(source)]
        if gpu_work(node):
            subgraphs = [attribute(s) for s in sources if s.op == "get_attr" and not tensors(s)]
            inner = (n for s in subgraphs if isinstance(s, GraphModule) for _, n in all_nodes(s))
            if any(call and call.predicate is not None for call in map(call_of, inner)):
                raise ValueError(f"`{name}` has a branch inside, which BranchGraphs cannot follow.")
            sized_by_data = torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
            reads = sized_by_data and bool(node.meta.get("unbacked_bindings"))
        else:
            reads = any(map(gpu_work, sources))
        if reads:
            raise ValueError(
                f"`{name}` ({node.target}) makes the host wait for GPU data, "
                "which a CUDA graph cannot do. Compute it outside the exported program."
            )
