"""Checks a call's inputs against an exported program, and works out its symbolic sizes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from gpulab.passes.graphs import attribute, placeholders
from gpulab.runtime.halves import Size


class Shapes:
    """What follows from one set of input shapes. Slow to build, so built once for each."""

    def __init__(self, module: GraphModule, ranges: dict[Any, Any], inputs: Sequence[Any]) -> None:
        self.symbols: dict[Any, int] = {}
        self.sizes: dict[Size, int] = {}
        for node, given in zip(placeholders(module), inputs, strict=True):
            expected = node.meta.get("val")
            if not self._fits(expected, given, ranges):
                raise ValueError(
                    f"The input `{node.name}` is {_describe(given)}, but the program was exported "
                    f"for {_describe(expected)}. Export with dynamic_shapes to let a size vary."
                )
        for guards in module.graph.find_nodes(op="call_module", target="_guards_fn"):
            attribute(guards)(*inputs)

    def _fits(self, expected: Any, given: Any, ranges: dict[Any, Any]) -> bool:
        if isinstance(expected, torch.Tensor):
            if not isinstance(given, torch.Tensor):
                return False
            if (given.dtype, given.dim()) != (expected.dtype, expected.dim()):
                return False
            sizes = zip(expected.shape, given.shape, strict=True)
            return all(self._fits(*pair, ranges) for pair in sizes)
        if not isinstance(expected, torch.SymInt):
            return bool(expected == given)
        import sympy  # slow to import, and only dynamic shapes need it

        formula = expected.node.expr.subs(self.symbols)
        for symbol in formula.free_symbols:
            unknown = sympy.Dummy(integer=True)  # export's own symbols rule out a size of 0
            for solution in sympy.solve(formula.subs(symbol, unknown) - given, unknown):
                self.symbols[symbol] = int(solution)
        # Export traces a dynamic size as 2 or more, and lets 0 and 1 pass at run time.
        bounds = ranges.get(expected.node.expr)
        allowed = bounds is None or (
            given <= bounds.upper and (given >= bounds.lower or bounds.lower <= 2)
        )
        return bool(allowed and formula.subs(self.symbols) == given)

    def size_of(self, size: Size) -> int:
        if size not in self.sizes:
            value = size.value
            if isinstance(value, torch.SymInt):
                value = value.node.expr.subs(self.symbols)
                if value.free_symbols:
                    raise ValueError(
                        f"The size `{size.name}` does not follow from the inputs' shapes, "
                        "so BranchGraphs cannot know it before the GPU has run."
                    )
            self.sizes[size] = int(value)
        return self.sizes[size]


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return repr(value)
