"""Calls a learner's function with guard values around its tensors, and a kernel in a child process.

One forgotten mask corrupts the interpreter's heap, or leaves the CUDA context unusable.
"""

import ctypes
import linecache
import mmap
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch

from gpulab.kernels.sizes import ceil_div

type Case = dict[str, Any]  # arguments by name, in order

GUARD = 8192  # elements on each side of a tensor
TIMEOUT_SECONDS = 60


class Outcome(NamedTuple):
    result: Any = None
    failure: str | None = None


def attempt(answer: Callable[..., Any], case: Case, output: str | None, device: str) -> Outcome:
    """Call `answer` on guarded copies. The result is what it returns, or the argument `output`."""
    arguments, guards = dict(case), []
    # Each tensor has its own guard value, or copying one's guard onto another's would not show.
    for marker, (name, value) in enumerate(case.items(), start=90):
        if isinstance(value, torch.Tensor):
            padded = value.new_full((value.numel() + 2 * GUARD,), marker, device=device)
            arguments[name] = padded[GUARD:-GUARD].view(value.shape).copy_(value)
            guards.append((name, marker, padded))
    try:
        returned = answer(*arguments.values())
        for name, marker, padded in guards:
            if (padded[:GUARD] != marker).any() or (padded[-GUARD:] != marker).any():
                return Outcome(failure=f"It wrote outside `{name}`. Does every store have a mask?")
        return Outcome(arguments[output].to("cpu", copy=True) if output else returned)
    except Exception as error:
        cause = f"\n{error.__cause__}" if error.__cause__ else ""
        return Outcome(failure=f"It raised {type(error).__name__}: {error}{cause}")


class _KernelPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        triton = sys.modules.get("triton")
        if triton and isinstance(value, triton.KernelInterface):  # defined in another cell
            return triton.jit, (value.fn,)
        return super().reducer_override(value)


def attempt_in_child(
    answer: Callable[..., Any], cases: list[Case], output: str | None, device: str, **variables: str
) -> Iterator[Outcome]:
    """Like `attempt` for each case, up to the first failure. A crash or a hang is one."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Triton reads a kernel's text, which for a notebook's cell exists only in this cache.
        cells = {file: entry for file, entry in linecache.cache.items() if entry[1:2] == (None,)}
        with (folder / "job").open("wb") as job:
            pickle.dump(cells, job)
            _KernelPickler(job).dump((answer, cases, output, device))
        command = [sys.executable, "-m", __name__, name]
        try:
            child = subprocess.run(
                command,
                capture_output=True,
                text=True,
                timeout=TIMEOUT_SECONDS,
                env=os.environ | variables,
            )
            print(child.stdout[-2000:], end="")
            ending = f"It crashed (status {child.returncode}). "
            ending += f"Does every load and store have a mask?\n{child.stderr[-500:]}"
        except subprocess.TimeoutExpired:
            ending = f"It was still running after {TIMEOUT_SECONDS} s. Does every loop end?"
        for number in range(len(cases)):
            path = folder / str(number)
            finished = path.exists()
            yield Outcome(*pickle.loads(path.read_bytes())) if finished else Outcome(failure=ending)


def in_another_process(function: Callable[[], Any], **environment: str) -> Any:
    """What `function` returns, or its error as text. A GPU fault ends only that process."""
    (outcome,) = attempt_in_child(function, [{}], None, "cuda", **environment)
    return outcome.failure or outcome.result


def _before_a_wall(value: Any) -> Any:
    """A copy that ends where unreadable memory starts. Guard values cannot show a stray read."""
    if not isinstance(value, torch.Tensor):
        return value
    room = ceil_div(value.nbytes, mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), dtype=torch.uint8)
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + room), mmap.PAGESIZE, 0)
    return memory[room - value.nbytes : room].view(value.dtype).view(value.shape).copy_(value)


def _serve(folder: Path) -> None:
    with (folder / "job").open("rb") as job:
        linecache.cache.update(pickle.load(job))
        answer, cases, output, device = pickle.load(job)
    for number, case in enumerate(cases):
        outcome = attempt(answer, case, output, device)
        if device == "cpu" and not outcome.failure:
            answer(*map(_before_a_wall, case.values()))
        (folder / str(number)).write_bytes(pickle.dumps(tuple(outcome)))
        if outcome.failure:
            return


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
