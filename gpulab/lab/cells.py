"""Helpers for notebook cells: run GPU code in any mode, read a profile, show the package's code."""

import ast
import contextlib
import inspect
import io
import os
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.display import display
from torch.profiler import profile

from gpulab.kernels.backend import card
from gpulab.lab import recording
from gpulab.lab.course import PACKAGE
from gpulab.lab.errors import LabError
from gpulab.lab.figures import duration
from gpulab.lab.modes import device, mode, release_gpu

RECORD_TO = "GPULAB_RECORD_TO"  # `gpulab record` sets this for the notebooks that it runs
# What a cell can need: its name in messages, and whether this machine has it.
NEEDS: dict[str, tuple[str, Callable[[], bool]]] = {
    "gpu": ("a GPU", lambda: mode() == "gpu"),
    "hopper": ("a Hopper GPU", lambda: mode() == "gpu" and card(device()).capability == (9, 0)),
    "triton": ("Triton", lambda: mode() != "reference"),
    "posix_fallocate": ("posix_fallocate", lambda: hasattr(os, "posix_fallocate")),
}


def run(function: Callable[[], Any], needs: str = "gpu") -> Any:
    """Call `function` if this machine can. Otherwise replay what it printed and returned."""
    name, code = f"cell_{function.__name__}", inspect.getsource(function)
    need, is_here = NEEDS[needs]
    if is_here():
        printed = io.StringIO()
        try:
            with contextlib.redirect_stdout(printed):
                returned = function()
        finally:
            print(printed.getvalue(), end="")
            release_gpu()
        where = "in Triton's interpreter" if needs == "triton" else "on this machine"
        source = recording.live_source() if mode() == "gpu" else f"run now {where}"
        if folder := os.environ.get(RECORD_TO):
            results = {"code": code, "printed": printed.getvalue(), "returned": returned}
            recording.save(Path(folder), name, [{"settings": {}, "results": results}])
    else:
        if not recording.find(name):
            raise LabError(
                f"{function.__name__} needs {need}, "
                "and the course has no recording of a function with that name."
            )
        recorded = recording.default(name)
        results, source = recorded.results({}), recorded.source
        source += f", as this needs {need}" * (mode() == "gpu")
        print(results["printed"], end="")
        returned = results["returned"]
        if ast.dump(ast.parse(code)) != ast.dump(ast.parse(results["code"])):
            print(
                "You changed this function, but this mode cannot run it. Above is the original's."
            )
    print(f"[source: {source}]")
    return returned


def print_kernels(profiled: profile, most: int = 6) -> dict[str, dict[str, float]]:
    """Print a profile's GPU kernels, the costliest first. Returns each one's launches and ms."""
    kernels: dict[str, dict[str, float]] = {}
    for event in profiled.events():
        if event.device_type.name == "CUDA":
            kernel = kernels.setdefault(_short_name(event.name), {"launches": 0, "ms": 0})
            kernel["launches"] += 1
            kernel["ms"] += event.device_time / 1000
    total = sum(kernel["ms"] for kernel in kernels.values())
    ranked = sorted(kernels.items(), key=lambda item: -item[1]["ms"])
    rows = ranked[:most]
    if rest := [kernel for _, kernel in ranked[most:]]:
        rows.append((f"({len(rest)} more)", {key: sum(k[key] for k in rest) for key in rest[0]}))
    print(f"{'kernel':<34}{'launches':>9}{'GPU time':>11}{'share':>7}")
    for name, kernel in rows:
        ms = kernel["ms"]
        print(f"{name[:33]:<34}{kernel['launches']:>9}{duration(ms):>11}{ms / total:>7.0%}")
    return dict(ranked)


def _short_name(signature: str) -> str:
    """A C++ kernel's name, without its return type, namespaces, templates and parameters."""
    bare = re.sub(r"^void |^std::enable_if<.*?>::type |\(anonymous namespace\)::", "", signature)
    parts = re.split(r"[<(]", bare)[0].strip().split("::")
    return "::".join(parts[-2:]) if parts[-1] == "kernel" else parts[-1]  # "kernel" says nothing


def show_source(file: str, *names: str) -> None:
    """Show definitions from a package file. It is read, not imported, so needs no Triton."""
    text = (PACKAGE / file).read_text(encoding="utf-8")
    lines, pieces = text.replace("  # fmt: skip", "").splitlines(), []
    for name in names:
        node: Any = ast.parse(text)
        for part in name.split("."):
            (node,) = (child for child in node.body if getattr(child, "name", None) == part)
        first = min(piece.lineno for piece in [node, *node.decorator_list])
        pieces.append(textwrap.dedent("\n".join(lines[first - 1 : node.end_lineno])))
    code = "\n\n\n".join(pieces)
    markdown = f"From `gpulab/{file}`:\n\n```python\n{code}\n```"
    display({"text/markdown": markdown, "text/plain": code}, raw=True)
