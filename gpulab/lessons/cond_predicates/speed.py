"""The lesson's experiments: a timeline of host and GPU, and steps timed by the wall clock."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch.export import Dim, ExportedProgram
from torch.profiler import ProfilerActivity, profile

from gpulab import BranchGraphs, MoveCondPredicateToCpuPass
from gpulab.lab import bench, figures, recording
from gpulab.lab.experiment import Cost, Experiment, Knob
from gpulab.lab.timing import Timing, time_wall
from gpulab.lessons.cond_predicates import models

WIDTHS = (128, 256, 512, 1024, 2048)
TIMELINE_LAYERS, TIMELINE_BATCH = 4, 4096
UPSTREAM = f"{bench.PEER}upstream fix, AOTInductor"
LOOKS = {
    "flag on the GPU": figures.BUG,
    "flag on the CPU": figures.FIX,
    "BranchGraphs": figures.OURS,
    "torch": figures.BUG,
    UPSTREAM: figures.FIX,
}


@functools.lru_cache(maxsize=1)  # exporting takes seconds, and the weights take GPU memory
def decoders(layers: int, width: int) -> tuple[dict[str, Any], ExportedProgram]:
    """The decoder before and after the pass, ready to run, and its program after the pass."""
    model, inputs = models.decoder(layers, width, 8, "cuda")
    program = torch.export.export(model, inputs, dynamic_shapes=({0: Dim.DYNAMIC}, None))
    before, program = program.module(), MoveCondPredicateToCpuPass()(program)
    return {"flag on the GPU": before, "flag on the CPU": program.module()}, program


def steps_of(runners: dict[str, Any], width: int, batch: int) -> dict[str, Callable[[], object]]:
    inputs = [torch.randn(rows, width, device="cuda") for rows in (batch, models.SOURCE_LENGTH)]
    return {label: functools.partial(runner, *inputs) for label, runner in runners.items()}


def decoder_cost(layers: int, width: int, batch: int) -> Cost:
    weights, operations = 16 * layers * width**2, 4 * layers * batch * width**2
    # A GPU does about 20 float32 operations in the time that it moves a byte. Some ten steps run.
    return Cost(memory=2 * weights + 64 * batch * width, traffic=10 * (weights + operations // 20))


def trace_step(width: int, flag: str) -> dict[str, list[list[float]]]:
    """The start and length, in µs, of each launch, wait and kernel of one step."""
    runners = decoders(TIMELINE_LAYERS, width)[0]
    step = steps_of(runners, width, TIMELINE_BATCH)[f"flag on the {flag}"]
    step()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiled:
        for _ in range(2):  # only the second is kept: the first pays for starting the profiler
            torch.cuda.synchronize()
            step()
        torch.cuda.synchronize()
    lanes: dict[str, list[Any]] = {"launches": [], "waits": [], "kernels": []}
    for event in profiled.events():
        if event.device_type.name == "CUDA":
            lanes["kernels"].append(event.time_range)
        elif event.name == "cudaStreamSynchronize":
            lanes["waits"].append(event.time_range)
        elif "Launch" in event.name or "Memcpy" in event.name:
            lanes["launches"].append(event.time_range)
    for spans in lanes.values():
        spans.sort(key=lambda span: span.start)
        del spans[: len(spans) // 2]
    zero = min(span.start for span in lanes["launches"])
    return {
        lane: [[round(span.start - zero, 1), round(span.elapsed_us(), 1)] for span in spans]
        for lane, spans in lanes.items()
    }


def draw_timeline(figure: Figure, lanes: dict[str, list[Any]], width: int, flag: str) -> None:
    figure.set_size_inches(8, 3.8)
    axes = figures.plain_axes(figure, left=0.18)
    end = max(start + length for start, length in lanes["kernels"])
    for height, (lane, look) in enumerate(
        {"kernels": figures.OURS, "waits": figures.BUG, "launches": figures.FLOOR}.items()
    ):
        axes.broken_barh(lanes[lane], (height - 0.3, 0.6), color=look.color, linewidth=0.3)
    axes.set_yticks(range(3), ["GPU computes", "host waits", "host launches"])
    axes.set(xlabel="µs since the step began", xlim=(0, 1.02 * end), ylim=(-0.5, 2.5))
    busy, waited = (sum(length for _, length in lanes[lane]) for lane in ("kernels", "waits"))
    finding = f"The host waits {len(lanes['waits'])} times, {waited:,.0f} µs in all."
    figures.headline(figure, f"{finding} The GPU is idle for {1 - busy / end:.0%} of the step")


timeline = Experiment(
    name="timeline",
    knobs=(Knob("width", WIDTHS, 2048), Knob("flag", ("GPU", "CPU"), "GPU", menu=True)),
    cost=lambda width, flag: decoder_cost(TIMELINE_LAYERS, width, TIMELINE_BATCH),
    compute=trace_step,
    draw=draw_timeline,
)


def time_steps(layers: int, width: int, batch: int) -> dict[str, Timing]:
    runners, program = decoders(layers, width)
    runners = runners | {"BranchGraphs": BranchGraphs(program)}  # not kept, as graphs hold memory
    return time_wall(steps_of(runners, width, batch))


def draw_steps(figure: Figure, sweep: dict[int, dict[str, Timing]], batch: int, **_: int) -> None:
    looks = {label: LOOKS[label] for label in sweep[batch]}
    figures.time_curves(figure, sweep, looks, "batch (log scale)")
    slow, moved, graphs = (timing["ms"] for timing in sweep[batch].values())
    gains = f"moving the flag {slow / moved:.2f} times, with graphs too {slow / graphs:.2f} times"
    figures.headline(figure, f"Speed-up at batch {batch:,}: {gains}")


stepping = Experiment(
    name="stepping",
    knobs=(
        Knob("layers", (1, 2, 4, 8, 12), 4),
        Knob("width", WIDTHS, 1024),
        Knob("batch", (8, 64, 512, 2048, 8192), 512),
    ),
    cost=decoder_cost,
    compute=time_steps,
    draw=draw_steps,
    sweep="batch",
)

# What builds the model, and its layers, width and batch.
MODELS = {
    "12 layers, 8 × 512": (models.stack, 12, 512, 8),
    "deep: 48 layers": (models.stack, 48, 512, 8),
    "wide: 8 × 4096": (models.stack, 12, 4096, 8),
    "tiny: 2 layers, 1 × 32": (models.stack, 2, 32, 1),
    "decoder: 12 layers, 8 × 512": (models.decoder, 12, 512, 8),
}


def compiled_ahead(program: ExportedProgram, model: str) -> Any:
    """The program under AOTInductor. A build takes about a minute, so it is kept."""
    identity = repr([model, str(program), recording.this_machine()])
    path = (
        Path.home() / ".cache" / "gpulab" / f"{hashlib.sha256(identity.encode()).hexdigest()}.pt2"
    )
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=str(draft))
        draft.replace(path)
    return torch._inductor.aoti_load_package(str(path))


def time_branches(model: str) -> dict[str, Timing]:
    build, layers, width, batch = MODELS[model]
    with torch.random.fork_rng([torch.cuda.current_device()]):
        torch.manual_seed(0)  # a kept build holds these same weights
        module, inputs = build(layers, width, batch, "cuda")
    program = torch.export.export(module, inputs)
    # On these models our pass moves exactly what upstream's does.
    before, program = program.module(), MoveCondPredicateToCpuPass()(program)
    runners = {
        "torch": before,
        UPSTREAM: compiled_ahead(program, model),
        "flag on the CPU": program.module(),
        "BranchGraphs": BranchGraphs(program),
    }
    for runner in runners.values():
        torch.testing.assert_close(runner(*inputs), before(*inputs), rtol=1e-2, atol=1e-2)
    steps = {label: functools.partial(runner, *inputs) for label, runner in runners.items()}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # right only while no flag changes
        steps["flag on the CPU"]()
    timings = time_wall({"floor": graph.replay}, 200)
    for label, step in steps.items():
        timings |= time_wall({label: step}, 200)
    return timings


def draw_branches(figure: Figure, timings: dict[str, Timing], model: str) -> None:
    figures.time_bars(figure, timings, LOOKS)
    ratio = timings[UPSTREAM]["ms"] / timings["BranchGraphs"]["ms"]
    figures.headline(figure, f"BranchGraphs is {ratio:.1f} times as fast as the upstream fix")


branches = Experiment(
    name="branches",
    knobs=(Knob("model", tuple(MODELS), next(iter(MODELS)), menu=True),),
    cost=lambda model: decoder_cost(*MODELS[model][1:]),
    compute=time_branches,
    draw=draw_branches,
    subject="BranchGraphs",
)


def print_speed_table() -> None:
    recorded = recording.default(branches.name)
    columns = {
        "torch": "as exported",
        UPSTREAM: "upstream fix",
        "BranchGraphs": "ours",
        "floor": "floor",
    }
    rows = [
        point["settings"]
        | {
            title: f"{1000 * point['results'][label]['ms']:,.0f}"
            for label, title in columns.items()
        }
        for point in recorded.points
    ]
    print(bench.markdown_table(rows))
    print(f"\nMicroseconds a step, {recorded.source}.")
