"""07_persistent_reduction: masked lanes, XBLOCK, and Inductor's rule."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from gpulab.kernels.reduction import sum_axis
from gpulab.kernels.reduction.plans import Plan, inductor_persists, looped_plan, persistent_plan
from gpulab.kernels.sizes import power_of_2
from gpulab.lab import bench, figures, recording
from gpulab.lab.exercise import Exercise, equals
from gpulab.lab.experiment import Cost, Experiment, Knob, View
from gpulab.lab.timing import Timing, time_gpu

COLUMNS = 256 * 5536  # as in the pull request's test
UPSTREAM_MS = (0.857, 0.043)  # before and after, from the pull request
LOOP_RBLOCK = 2
ELEMENTS = 2**25  # 134 MB
INDUCTOR = f"{bench.PEER}Inductor"
LOOKS = {
    "floor": figures.FLOOR,
    "persistent": figures.BUG,
    "looped": figures.FIX,
    "torch": figures.TORCH,
    "our choice": figures.OURS,
}


def tile_of(size: int, lower: int, upper: int) -> tuple[int, int, int]:
    """The bounds, widened to hold the true size, and the persistent kernel's lanes."""
    return min(lower, size), max(upper, size), power_of_2(max(upper, size))


def draw_tile(figure: Figure, tile: tuple[int, int, int], size: int, **_: int) -> None:
    (lower, upper, lanes), axes = tile, figures.plain_axes(figure, right=0.7)
    live = (torch.arange(lanes) < size).expand(8, -1)
    colors = ListedColormap(["#DDDDDD", figures.OURS.color])
    axes.pcolormesh(live, cmap=colors, vmin=0, vmax=1, edgecolors="white", linewidth=0.3)
    axes.set(xlabel=f"r: lanes for any size from {lower} to {upper}; grey ones are masked")
    axes.set(ylabel="x: the sums of one program", yticks=[])
    for height, when in ((0.7, "old"), (0.4, "new")):
        persists = inductor_persists(lower, upper, "outer", new_rule=when == "new")
        look = LOOKS["persistent" if persists else "looped"]
        choice = "this persistent tile" if persists else "a loop instead"
        figure.text(
            0.73, height, f"the {when} rule picks\n{choice}", color=look.color, weight="bold"
        )
    figures.headline(figure, f"{size} of {lanes} lanes have work to do: {size / lanes:.0%}")


SIZE = Knob("size", (2, 6, 16, 33, 64), 6)
UPPER = Knob("upper", (8, 16, 32, 64, 128), 64)
masking = View(
    name="masking",
    knobs=(SIZE, Knob("lower", (2, 6, 9, 17, 33), 6), UPPER),
    compute=tile_of,
    draw=draw_tile,
    source="model",
)


def time_sums(matrix: torch.Tensor, dim: int, plans: dict[str, Plan | None]) -> dict[str, Timing]:
    from gpulab.kernels import floor

    expected = matrix.sum(dim)
    timings = {"floor": time_gpu(lambda: floor.move(matrix, expected.new_empty(len(expected))))}
    for label, plan in plans.items():
        torch.testing.assert_close(sum_axis(matrix, dim, plan), expected, rtol=1e-3, atol=1e-3)
        timings[label] = time_gpu(functools.partial(sum_axis, matrix, dim, plan))
    return timings


def time_tiles(size: int, upper: int, XBLOCK: int) -> dict[str, Timing]:
    plans: dict[str, Plan | None] = {
        "persistent": Plan(True, XBLOCK, power_of_2(max(upper, size))),
        "looped": Plan(False, XBLOCK, LOOP_RBLOCK),
    }
    return time_sums(torch.randn(size, COLUMNS, device="cuda"), 0, plans)


def draw_tiles(figure: Figure, sweep: dict[int, dict[str, Timing]], XBLOCK: int, **_: int) -> None:
    looks = {label: LOOKS[label] for label in sweep[XBLOCK]}
    figures.time_curves(figure, sweep, looks, "XBLOCK: sums to a program (log scale)")
    floor, persistent, looped = (timing["ms"] for timing in sweep[XBLOCK].values())
    floors = f"persistent takes {persistent / floor:.2f} floors, and looped {looped / floor:.2f}"
    figures.headline(figure, f"At XBLOCK = {XBLOCK}, {floors}")


tiles = Experiment(
    name="tiles",
    knobs=(SIZE, UPPER, Knob("XBLOCK", (1, 4, 16, 64, 256), 256)),
    cost=lambda size, upper, XBLOCK: Cost(5 * (size + 4) * COLUMNS, 1000 * size * COLUMNS),
    compute=time_tiles,
    draw=draw_tiles,
    sweep="XBLOCK",
)


def time_choices(axis: str, size: int) -> dict[str, Timing]:
    inner, others = axis == "inner", ELEMENTS // size
    matrix = torch.randn((others, size) if inner else (size, others), device="cuda")
    plans = {
        "persistent": persistent_plan(size, inner),
        "looped": looped_plan(others, size, inner),
        "our choice": None,
    }
    compiled = torch.compile(lambda x: x.sum(int(inner)), dynamic=False, fullgraph=True)
    settings: Any = torch.compiler.config
    with settings.patch(recompile_limit=len(sums.grid())):  # so that each stop compiles only once
        compiled(matrix)
    return time_sums(matrix, int(inner), plans) | {
        "torch": time_gpu(lambda: matrix.sum(int(inner))),
        INDUCTOR: time_gpu(lambda: compiled(matrix)),
    }


def draw_choices(figure: Figure, timings: dict[str, Timing], axis: str, size: int) -> None:
    figures.time_bars(figure, timings, LOOKS)
    ratio = timings["persistent"]["ms"] / timings["looped"]["ms"]
    winner = f"persistent is {1 / ratio:.2f}" if ratio < 1 else f"looped is {ratio:.2f}"
    figures.headline(figure, f"Summing an {axis} axis of {size:,}, {winner} times as fast")


sums = Experiment(
    name="sums",
    knobs=(
        Knob("axis", ("inner", "outer"), "inner", menu=True),
        Knob("size", (2, 3, 6, 17, 33, 64, 129, 256, 513, 1024), 33),
    ),
    cost=lambda axis, size: Cost(memory=16 * ELEMENTS, traffic=100 * ELEMENTS),
    compute=time_choices,
    draw=draw_choices,
    subject="our choice",
)


def compile_and_read(
    function: Callable[..., Any], inputs: list[torch.Tensor], choices: Any = None
) -> tuple[Callable[..., Any], str]:
    """Compile afresh, under these `choices` if given. Also returns the kernel's body."""
    from torch._inductor.utils import fresh_cache, run_and_get_code
    from torch._inductor.virtualized import V

    torch.compiler.reset()
    compiled = torch.compile(function, options={"compile_threads": 1})
    with fresh_cache(), V.set_choices_handler(choices) if choices else contextlib.nullcontext():
        _, (code,) = run_and_get_code(compiled, *inputs)
    (body,) = re.findall(r"@triton.jit\ndef .*?\n(.*?)\n'''", code, re.DOTALL)
    return compiled, body


def print_both_results() -> None:
    """The pull request's two times, beside our two kernels on a matrix of its shape."""
    recorded = recording.default(tiles.name)
    rows = [{"": "pull request", "persistent": f"{UPSTREAM_MS[0]}", "looped": f"{UPSTREAM_MS[1]}"}]
    for xblock in (1, 16, 64, 256):
        timings = recorded.results({"size": 6, "upper": 64, "XBLOCK": xblock})
        times = {label: f"{timings[label]['ms']:.3f}" for label in ("persistent", "looped")}
        rows.append({"": f"ours, XBLOCK = {xblock}"} | times)
    print(bench.markdown_table(rows))
    print(f"\nMilliseconds. Ours: {recorded.source}.")


def _bounds() -> Iterator[dict[str, int]]:
    pairs = itertools.combinations_with_replacement((2, 3, 4, 5, 6, 32, 33, 64, 65, 100), 2)
    return ({"lower": lower, "upper": upper} for lower, upper in pairs)


busy_share = Exercise(
    cases=lambda: ({"size": pair["lower"], "upper": pair["upper"]} for pair in _bounds()),
    judge=equals(lambda size, upper: size / power_of_2(upper)),
    hints=(
        "The lanes are `upper`, rounded up to a power of two. Of those, `size` have work.",
        "Start at 1 lane, and double it while it is below `upper`.",
    ),
    solution="""
        def busy_share(size, upper):
            lanes = 1
            while lanes < upper:
                lanes *= 2
            return size / lanes
    """,
)

better_rule = Exercise(
    cases=_bounds,
    judge=equals(lambda lower, upper: inductor_persists(lower, upper, "outer")),
    hints=(
        "The emptiest tile is the one at `lower`. More than half of its lanes must have work.",
        "That holds when both bounds round up to the same power of two. Keep the limit of 64 too.",
    ),
    solution="""
        def persists(lower, upper):
            lanes = 2 ** (upper - 1).bit_length()
            return upper <= 64 and lower > lanes / 2
    """,
)


def judge_groups(result: Any, lengths: list[int]) -> str | None:
    try:
        groups = [list(group) for group in result]
        same = sorted(itertools.chain(*groups)) == sorted(lengths)
    except TypeError:
        same = False
    if not same or [] in groups:
        return "Return a list of lists, none empty, that holds each length exactly once."
    for group in groups:
        if 2 * min(group) <= max(group):
            return f"A length of {min(group)} padded to {max(group)} is half padding, or more."
    fewest, longest = 0, float("inf")
    for length in sorted(lengths, reverse=True):
        if 2 * length <= longest:
            fewest, longest = fewest + 1, length
    return (
        None if len(groups) == fewest else f"That is {len(groups)} batches, and {fewest} will do."
    )


batches = Exercise(
    cases=lambda: (
        {"lengths": lengths}
        for lengths in ([6], [6, 64], [4, 8], [7, 9], [6, 10, 4, 15], [40, 6, 64, 5, 33, 20, 6])
    ),
    judge=judge_groups,
    hints=(
        "Go from the longest to the shortest, so that each batch starts with its longest.",
        "Start a new batch when a length is half of the current batch's longest, or less.",
    ),
    solution="""
        def batches(lengths):
            groups = []
            for length in sorted(lengths, reverse=True):
                if not groups or 2 * length <= groups[-1][0]:
                    groups.append([])
                groups[-1].append(length)
            return groups
    """,
)
