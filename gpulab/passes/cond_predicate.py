"""Moves the predicates of torch.cond and torch.while_loop to the CPU, where that is safe."""

import copy
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from gpulab.passes.exact import COPY_OPS, NEW_OPS
from gpulab.passes.graphs import on_gpu, op_name, outputs, tensors
from gpulab.passes.placement import Decision, Placement

CPU = torch.device("cpu")


class MoveCondPredicateToCpuPass:
    """Changes an exported program in place, and returns it. `report` then says what moved and why.

    The host chooses a branch, so a predicate on the GPU makes it wait for the GPU on every call.
    """

    def __init__(self) -> None:
        self.report: list[Decision] = []

    def __call__(self, program: ExportedProgram) -> ExportedProgram:
        _unshare_subgraphs(program.graph_module)
        placement = Placement(program)
        self.report, moving = placement.decide()
        _move_state(program, [name for node, name in placement.state.items() if node in moving])
        for node in [node for node in moving if _crosses_devices(node)]:
            _keep_copying(node)
        for node in moving:
            _run_on_cpu(node)
        for node, call in placement.calls.items():
            if isinstance(values := node.meta.get("val"), list | tuple):
                produced = zip(values, outputs(call.producers[0]), strict=True)
                node.meta["val"] = tuple(_to_cpu(v) if out in moving else v for v, out in produced)
        for module in program.graph_module.modules():
            if isinstance(module, GraphModule):
                module.recompile()
        return program


def _unshare_subgraphs(module: GraphModule) -> None:
    """A module that `program.module()` made earlier holds the same ones, and must not change."""
    for name, child in module.named_children():
        if isinstance(child, GraphModule):
            own = GraphModule(child, copy.deepcopy(child.graph))
            own.meta = dict(child.meta)
            _unshare_subgraphs(own)
            setattr(module, name, own)


def _move_state(program: ExportedProgram, names: list[str]) -> None:
    """Copy whole storages, so that names which shared memory still do. The module keeps its own."""
    copies: dict[torch.UntypedStorage, torch.Tensor] = {}
    # Programs derived from one another share this dict, and it has no public setter.
    program._constants = dict(program.constants)
    for name in names:
        tensor = program.constants[name].detach()
        storage = tensor.untyped_storage()
        if storage not in copies:
            whole = tensor.as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
            # torch 2.11 loads a one-byte CPU storage into Python's one shared bytes object of that
            # value, so that saved flags would all become one. A second byte prevents it.
            copies[storage] = whole.to(CPU, copy=True).repeat(2 if storage.nbytes() == 1 else 1)
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        program.constants[name] = copies[storage].view(tensor.dtype).as_strided(*layout)


def _crosses_devices(node: Node) -> bool:
    return op_name(node) in COPY_OPS and on_gpu(node) != on_gpu(node.args[0])


def _keep_copying(node: Node) -> None:
    """Within one device `.to` returns its input, which a later write would then change."""
    node.target, node.args = torch.ops.aten._to_copy.default, node.args[:1]
    node.kwargs = {"dtype": tensors(node)[0].dtype}


def _run_on_cpu(node: Node) -> None:
    node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _to_cpu)
    if factory := NEW_OPS.get(op_name(node)):  # its first argument may stay on the GPU
        node.target, node.args = factory, node.args[1:]
        node.kwargs = {"dtype": tensors(node)[0].dtype, "device": CPU}
    if "val" in node.meta:
        node.meta["val"] = map_aggregate(node.meta["val"], _to_cpu)


def _to_cpu(value: Any) -> Any:
    if isinstance(value, torch.device):
        return CPU
    return value.to(CPU) if isinstance(value, torch.Tensor) else value
