"""00_start: blocks, a first kernel, honest timing and bandwidth."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from gpulab.lab import figures
from gpulab.lab.exercise import Exercise, equals
from gpulab.lab.experiment import Cost, Experiment, Knob, View
from gpulab.lab.sandbox import Case
from gpulab.lab.timing import Timing, time_gpu


def block_offsets(n: int, BLOCK: int) -> torch.Tensor:
    return torch.arange(math.ceil(n / BLOCK) * BLOCK).view(-1, BLOCK)


def draw_blocks(figure: Figure, offsets: torch.Tensor, n: int, BLOCK: int) -> None:
    axes, masked = figures.plain_axes(figure), offsets >= n
    colors = ListedColormap([figures.OURS.color, "#DDDDDD"])
    axes.pcolormesh(masked, cmap=colors, vmin=0, vmax=1, edgecolors="white")
    for offset in offsets.flatten().tolist():
        block, place = divmod(offset, BLOCK)
        color = "white" if offset < n else "black"
        axes.text(place + 0.5, block + 0.5, offset, ha="center", va="center", size=8, color=color)
    axes.set_yticks(torch.arange(len(offsets)) + 0.5, [str(row) for row in range(len(offsets))])
    axes.set(xticks=[], ylim=(max(len(offsets), 4), 0), ylabel="block (its program id)")
    axes.set_xlabel("the offsets that each block computes; grey ones lie past the end")
    finding = f"Blocks needed: {len(offsets)}. Offsets that the mask must hide: {int(masked.sum())}"
    figures.headline(figure, finding)


blocks = View(
    name="blocks",
    knobs=(Knob("n", (5, 16, 17, 40, 64, 90), 40), Knob("BLOCK", (8, 16, 32), 16, menu=True)),
    compute=block_offsets,
    draw=draw_blocks,
    source="model",
)


def time_reading(n: int) -> dict[str, Timing]:
    from gpulab.kernels import floor

    x = torch.randn(n, device="cuda")
    return {"floor": time_gpu(lambda: floor.read(x)), "torch": time_gpu(x.sum)}


def draw_reading(figure: Figure, sweep: dict[int, dict[str, Timing]], n: int) -> None:
    named = {stop: {"floor": at["floor"], "x.sum()": at["torch"]} for stop, at in sweep.items()}
    looks = {"floor": figures.FLOOR, "x.sum()": figures.TORCH}
    figures.time_curves(figure, named, looks, "float32 values read (log scale)")
    rate = 4 * n / sweep[n]["floor"]["ms"] / 1e6
    finding = f"Reading {figures.short_number(n)} floats runs at {rate:,.{int(rate < 10)}f} GB/s"
    figures.headline(figure, finding)


reading = Experiment(
    name="reading",
    knobs=(Knob("n", tuple(10**power for power in range(3, 10)), 10**8),),
    cost=lambda n: Cost(memory=5 * n, traffic=8 * n),
    compute=time_reading,
    draw=draw_reading,
    sweep="n",
    subject="floor",
)

count_blocks = Exercise(
    cases=lambda: ({"n": n, "block": block} for n in (1, 4, 5, 8, 1025) for block in (4, 1024)),
    judge=equals(lambda n, block: len(range(0, n, block))),
    hints=(
        "n // block rounds down, and leaves the last few elements without a block.",
        "n // block + 1 is one too many when block divides n. Round up instead.",
    ),
    solution="""
        def count_blocks(n, block):
            return (n + block - 1) // block
    """,
)


def addition_cases() -> Iterator[Case]:
    for n in (1, 5, 1024, 1025, 5000):
        x = torch.arange(1.0, n + 1)
        yield {"x": x, "y": 10 * x, "out": torch.full((n,), math.nan)}


add_torch = Exercise(
    cases=addition_cases,
    output="out",
    judge=equals(lambda x, y, out: x + y),
    hints=(
        "This block's offsets are block * 1024 + torch.arange(1024).",
        "Keep only the offsets below len(x), then index all three tensors with them.",
    ),
    solution="""
        def add_torch(x, y, out):
            for block in range((len(x) + 1023) // 1024):
                offsets = block * 1024 + torch.arange(1024)
                offsets = offsets[offsets < len(x)]
                out[offsets] = x[offsets] + y[offsets]
    """,
)

add_triton = replace(
    add_torch,
    triton=True,
    hints=(
        "Start as `double` does: compute this block's offsets, and the mask offsets < n.",
        "Load from x + offsets and from y + offsets. Both loads and the store need the mask.",
    ),
    solution="""
        def add_triton(x, y, out):
            @triton.jit
            def add(x, y, out, n, BLOCK: tl.constexpr):
                offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
                mask = offsets < n
                total = tl.load(x + offsets, mask=mask) + tl.load(y + offsets, mask=mask)
                tl.store(out + offsets, total, mask=mask)

            add[(triton.cdiv(len(x), 1024),)](x, y, out, len(x), BLOCK=1024)
    """,
)


@dataclass(repr=False)
class PretendGpu:
    """A queue and a clock, in milliseconds, that behave as a GPU's do."""

    kernel_ms: float
    compile_ms: float = 0
    busy_until: float = 0
    now: float = 0

    def launch(self) -> None:
        self.now += self.compile_ms + 0.001
        self.busy_until, self.compile_ms = max(self.busy_until, self.now) + self.kernel_ms, 0

    def synchronize(self) -> None:
        self.now = max(self.now, self.busy_until)

    def clock(self) -> float:
        return self.now

    def __repr__(self) -> str:
        return f"a pretend GPU whose kernel takes {self.kernel_ms} ms"


def judge_stopwatch(result: Any, gpu: PretendGpu) -> str | None:
    if not isinstance(result, int | float):
        return f"Return the milliseconds as a number, not {result!r}."
    if result < 0.98 * gpu.kernel_ms:
        return f"You measured {result:.3f} ms. Had the kernel finished when you read the clock?"
    if result > 1.02 * gpu.kernel_ms:
        return f"You measured {result:.3f} ms. That includes compiling, or an earlier launch."
    return None


stopwatch = Exercise(
    cases=lambda: ({"gpu": gpu} for gpu in (PretendGpu(2), PretendGpu(5, compile_ms=900))),
    judge=judge_stopwatch,
    hints=(
        "gpu.launch() returns at once. Call gpu.synchronize() before you read the clock.",
        "The first launch also compiles. Launch once and wait for it, and only then start timing.",
    ),
    solution="""
        def stopwatch(gpu):
            gpu.launch()  # warm up
            gpu.synchronize()
            start = gpu.clock()
            gpu.launch()
            gpu.synchronize()
            return gpu.clock() - start
    """,
)

bytes_moved = Exercise(
    cases=lambda: ({"n": n} for n in (1, 1000)),
    judge=lambda result, n: (
        None
        if result == (2 + 2 + 3) * 4 * n
        else f"{result!r} is not it. Count each kernel's reads and its write, at 4 bytes a value."
    ),
    hints=(
        "There are three operations, so three kernels: 1.702 * x, the sigmoid, and the product.",
        "The first two read one tensor and write one. The product reads two and writes one.",
    ),
    solution="""
        def bytes_moved(n):
            return (2 + 2 + 3) * 4 * n  # one kernel for the whole line would move 2 * 4 * n
    """,
)
