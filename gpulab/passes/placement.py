"""Decides, for each predicate of an exported program, whether it can be computed on the CPU.

Values that an op or a subgraph call ties together must stay on one device. So a predicate moves
with everything that is tied to it, or not at all, and one value that cannot move pins the rest.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from gpulab.passes.exact import NEW_OPS, is_exact
from gpulab.passes.graphs import (
    SIZE_OPS,
    all_nodes,
    call_of,
    on_gpu,
    op_name,
    outputs,
    placeholders,
    tensors,
)

MAX_ELEMENTS = 1024  # up to here, an op costs the CPU less than a launch does


class Decision(NamedTuple):
    node: str  # the cond or while_loop
    outcome: Literal["moved", "stayed", "already on the CPU"]
    buffers: tuple[str, ...]  # those that moved, or that the predicate reads on the GPU
    reason: str

    def __str__(self) -> str:
        return f"{self.node}: {self.outcome}. {self.reason}".strip()


class Placement:
    def __init__(self, program: ExportedProgram) -> None:
        self.ties: defaultdict[Node, list[Node]] = defaultdict(list)
        self.pins: dict[Node, str] = {}
        self.state: dict[Node, str] = {}  # placeholders of parameters, buffers and constants
        self.names = {node: name for name, node in all_nodes(program.graph_module)}
        self.calls = {node: call for node in self.names if (call := call_of(node))}
        self._read_signature(program)
        self._tie_calls()

    def _tie(self, values: Iterable[Any]) -> None:
        nodes = [value for value in values if isinstance(value, Node)]
        for node in nodes:
            self.ties[node] += nodes

    def _read_signature(self, program: ExportedProgram) -> None:
        signature, stored = program.graph_signature, program.state_dict | program.constants
        by_storage = defaultdict(list)
        inputs = placeholders(program.graph_module)
        for node, spec in zip(inputs, signature.input_specs, strict=True):
            if spec.target is None or not isinstance(stored.get(spec.target), torch.Tensor):
                self.pins[node] = f"the input `{node.name}`"
                continue
            self.state[node] = spec.target
            if stored[spec.target].layout == torch.strided:
                by_storage[stored[spec.target].untyped_storage()].append(node)
            if spec.kind == InputKind.PARAMETER:
                self.pins[node] = f"the parameter `{spec.target}`"
            elif spec.target in program.state_dict:
                self.pins[node] = f"the persistent buffer `{spec.target}`, which checkpoints hold"
        for aliases in by_storage.values():
            self._tie(aliases)

        by_target = {target: node for node, target in self.state.items()}
        for value, out in zip(outputs(program.graph_module), signature.output_specs, strict=True):
            if out.kind == OutputKind.BUFFER_MUTATION:
                self._tie([value, by_target[str(out.target)]])
            elif isinstance(value, Node):
                self.pins.setdefault(value, f"`{value.name}`, which the caller gets")

    def _tie_calls(self) -> None:
        for node, call in self.calls.items():
            for group in zip(call.operands, *map(placeholders, call.subgraphs), strict=True):
                self._tie(group)
            for slot, produced in enumerate(zip(*map(outputs, call.producers), strict=True)):
                taken = [
                    u for u in node.users if u.target is operator.getitem and u.args[1] == slot
                ]
                self._tie([*produced, *taken, *call.operands[: call.carried][slot : slot + 1]])

        followed = {sub.graph for call in self.calls.values() for sub in call.subgraphs}
        for node, name in self.names.items():
            if "." in name and node.graph not in followed and node.op in ("placeholder", "output"):
                for edge in node.all_input_nodes or [node]:
                    self.pins[edge] = f"`{name}`, inside an operator that this pass does not know"

    def decide(self) -> tuple[list[Decision], set[Node]]:
        """A decision for each predicate, and all the nodes that move."""
        decisions, moving = [], set[Node]()
        for node, call in self.calls.items():
            if call.predicate is not None:
                decision, nodes = self._decide(self.names[node], call.predicate)
                decisions.append(decision)
                moving.update(nodes)
        return decisions, moving

    def _decide(self, name: str, predicate: Any) -> tuple[Decision, Iterable[Node]]:
        # The predicate may be a CPU value that is itself read from the GPU, as by .item().
        start = [predicate] if isinstance(predicate, Node) else []
        read = _reach(start, lambda node: [] if on_gpu(node) else self._sources(node))
        upstream = _reach(filter(on_gpu, read), lambda node: filter(on_gpu, self._sources(node)))
        if not upstream:
            return Decision(name, "already on the CPU", (), ""), ()
        buffers = self._buffers(upstream)

        def inputs_first(node: Node) -> bool:
            """An input or a parameter explains more than the op that reads it."""
            return node.op != "placeholder" or node not in self.pins

        for node in sorted(upstream, key=inputs_first):
            if pin := self._pin(node):
                return Decision(name, "stayed", buffers, f"It depends on {pin}."), ()
        tied = _reach(upstream, self._neighbours)
        for node in sorted(tied, key=inputs_first):
            if pin := self._pin(node):
                user = node
                while node not in upstream:  # walk back to the op that first leads away
                    user, node = user if node.op == "placeholder" else node, tied[node]
                reason = f"GPU code also uses it: `{self.names[user]}` ties it to {pin}."
                return Decision(name, "stayed", buffers, reason), ()
        listed = ", ".join(f"`{buffer}`" for buffer in buffers) or "constants"
        return Decision(name, "moved", self._buffers(tied), f"It depends only on {listed}."), tied

    def _buffers(self, nodes: Iterable[Node]) -> tuple[str, ...]:
        return tuple(sorted(self.state[node] for node in nodes if node in self.state))

    def _sources(self, node: Node) -> list[Node]:
        """The values that `node` is computed from, or is the same as."""
        if op_name(node) in SIZE_OPS:
            return []
        inputs = node.all_input_nodes[op_name(node) in NEW_OPS :]
        return [source for source in inputs if source not in self.calls] + self.ties[node]

    def _neighbours(self, node: Node) -> list[Node]:
        users = node.users if on_gpu(node) else ()
        return [*filter(on_gpu, self._sources(node))] + [
            user
            for user in users
            if user.op != "output" and user not in self.calls and op_name(user) not in SIZE_OPS
        ]

    def _pin(self, node: Node) -> str | None:
        """Why this one node cannot move, whatever it is tied to."""
        if node in self.pins and on_gpu(node):
            return self.pins[node]
        sizes = [tensor.numel() for tensor in tensors(node)]
        if any(not isinstance(size, int) or size > MAX_ELEMENTS for size in sizes):
            return f"`{self.names[node]}`, which may have more than {MAX_ELEMENTS} elements"
        if node.op != "placeholder" and not is_exact(node):
            return f"`{self.names[node]}`, whose result may differ on the CPU"
        return None


def _reach(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> dict[Node, Node]:
    """Every node that can be reached, nearest first, with the node that it was reached from."""
    reached = {node: node for node in start}
    queue = list(reached)
    for node in queue:
        for neighbour in step(node):
            if neighbour not in reached:
                reached[neighbour] = node
                queue.append(neighbour)
    return reached
