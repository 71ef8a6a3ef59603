"""Runs an exported program with one CUDA graph for each path through its branches."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from gpulab.passes.graphs import all_nodes, on_gpu, outputs, placeholders, tensors
from gpulab.passes.placement import Placement
from gpulab.runtime import halves
from gpulab.runtime.shapes import Shapes


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    slots: list[torch.Tensor]  # the memory that the graph reads: GPU inputs, then uploads
    written: list[int]  # which of those inputs the program changes in place
    results: Sequence[Any]


class BranchGraphs:
    """Call it like `program.module()`, for inference. Every predicate must be on the CPU.

    It keeps the `max_graphs` most recently used graphs, in one memory pool. Like a CUDA graph, it
    serves one thread and one stream at a time.
    """

    def __init__(self, program: ExportedProgram, max_graphs: int = 32) -> None:
        if max_graphs < 1:
            raise ValueError(f"max_graphs must be at least 1, not {max_graphs}.")
        _refuse_gpu_predicates(program)
        module = self._module = program.module()
        halves.refuse_gpu_reads(module)
        self._host_half, self._gpu_half = (halves.half(module, gpu) for gpu in (False, True))
        self._in_spec, self._out_spec = program.call_spec
        self._ranges = program.range_constraints
        self._gpu_inputs = [on_gpu(node) for node in placeholders(module)]
        self._gpu_outputs = [
            isinstance(n, torch.fx.Node) and halves.gpu_work(n) for n in outputs(module)
        ]

        devices = {t.device for _, node in all_nodes(module) for t in tensors(node) if not t.is_cpu}
        if len(devices) > 1:
            raise ValueError(f"A CUDA graph runs on one GPU, but the program uses {len(devices)}.")
        self._stream = None
        if devices and torch.cuda.is_available():
            from gpulab.runtime import capture_stream  # it needs CUDA's libraries

            self._borrowed = capture_stream.borrow(devices.pop(), self)
            self._stream = self._borrowed.stream  # the default stream cannot be captured
            self._pool = torch.cuda.graph_pool_handle()
        self._max_graphs = max_graphs
        self._graphs: OrderedDict[Any, Captured] = OrderedDict()
        self._shapes: dict[Any, Shapes] = {}

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    def get_buffer(self, name: str) -> torch.Tensor:
        """The program's own tensor. Change it in place, as with `.fill_(True)`, to flip a flag."""
        return self._module.get_buffer(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._flatten(args, kwargs)
        signature = tuple(
            (x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else x for x in inputs
        )
        shapes = self._shapes.get(signature) or self._check(signature, inputs)
        with torch.no_grad():
            log = halves.Writer(shapes.size_of)
            on_host = self._host_half(log, *inputs)
            if self._stream is None:
                on_device = self._gpu_half(halves.Reader(log.path, log.uploads), *inputs)
            else:
                on_device = self._run_graph(signature, log, inputs)
            results = [
                gpu_result.clone() if gpu else host_result  # the next replay reuses that memory
                for gpu, gpu_result, host_result in zip(
                    self._gpu_outputs, on_device, on_host, strict=True
                )
            ]
        return self._out_spec.unflatten(results)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        try:
            inputs: list[Any] = self._in_spec.flatten_up_to((args, kwargs))
        except ValueError as error:
            raise TypeError(f"Pass the arguments as they were passed to export. {error}") from None
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs):
            raise ValueError(
                "BranchGraphs computes no gradients. Detach the input, or use no_grad."
            )
        return inputs

    def _check(self, signature: Any, inputs: list[Any]) -> Shapes:
        for node, x in zip(placeholders(self._module), inputs, strict=True):
            if (
                self._stream
                and tensors(node)
                and getattr(x, "device", None) != tensors(node)[0].device
            ):
                raise ValueError(
                    f"The input `{node.name}` must be a tensor on {tensors(node)[0].device}."
                )
        if len(self._shapes) >= 4 * self._max_graphs:
            self._shapes.clear()
        self._shapes[signature] = Shapes(self._module, self._ranges, inputs)
        return self._shapes[signature]

    def _run_graph(self, signature: Any, log: halves.Writer, inputs: list[Any]) -> Sequence[Any]:
        sources = [x for x, gpu in zip(inputs, self._gpu_inputs, strict=True) if gpu] + log.uploads
        key = (signature, *log.path, *(upload.shape for upload in log.uploads))
        if captured := self._graphs.get(key):
            self._graphs.move_to_end(key)
            for slot, source in zip(captured.slots, sources, strict=True):
                slot.copy_(source, non_blocking=True)
            captured.graph.replay()
            results = captured.results
        else:
            captured, results = self._run_and_capture(log.path, sources)
            self._graphs[key] = captured
            if len(self._graphs) > self._max_graphs:  # only now: a pool dies with its last graph
                self._graphs.popitem(last=False)
        for index in captured.written:
            sources[index].copy_(captured.slots[index])
        return results

    def _run_and_capture(
        self, path: list[Any], sources: list[torch.Tensor]
    ) -> tuple[Captured, Sequence[Any]]:
        """The warm-up that a capture needs is this call's real run. Capturing runs nothing."""
        stream = self._stream
        assert stream is not None
        with torch.inference_mode(False), torch.no_grad():  # so that the slots count their writes
            slots = [source.to(stream.device, non_blocking=True, copy=True) for source in sources]
        count = sum(self._gpu_inputs)
        remaining = iter(slots)
        inputs = [next(remaining) if gpu else None for gpu in self._gpu_inputs]
        versions = [slot._version for slot in slots[:count]]

        def run() -> Any:
            return self._gpu_half(halves.Reader(path, slots[count:]), *inputs)

        caller, graph = torch.cuda.current_stream(stream.device), torch.cuda.CUDAGraph()
        stream.wait_stream(caller)
        self._borrowed.reserve_workspaces()
        with torch.cuda.stream(stream):
            results = run()
            caller.wait_stream(stream)
            graph.capture_begin(self._pool)
            try:
                captured_results = run()
            finally:
                graph.capture_end()
        written = [
            index for index, version in enumerate(versions) if slots[index]._version != version
        ]
        return Captured(graph, slots, written, captured_results), results


def _refuse_gpu_predicates(program: ExportedProgram) -> None:
    for decision in Placement(program).decide()[0]:
        problem = (
            f"The predicate of `{decision.node}` is on the GPU, where a CUDA graph cannot read it."
        )
        if decision.outcome == "moved":
            raise ValueError(
                f"{problem} Run gpulab.MoveCondPredicateToCpuPass on the program first."
            )
        if decision.outcome == "stayed":
            raise ValueError(f"{problem} {decision.reason}")
