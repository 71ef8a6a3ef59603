"""The lesson's experiments. They use random weights, with which no output ends early."""

import functools
import operator
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

import gpulab
from gpulab.kernels.backend import load
from gpulab.lab import bench, figures, recording
from gpulab.lab.experiment import Cost, Experiment, Knob
from gpulab.lab.timing import Timing, time_each, time_gpu, time_turns
from gpulab.lessons.capstone.attention import use_our_attention
from gpulab.lessons.capstone.decoding import Sampler, generate, graphed
from gpulab.lessons.capstone.encoder import Encode, graphed_encoder
from gpulab.lessons.capstone.step import export_step
from gpulab.lessons.capstone.weights import random_t5

INPUT_LENGTH, LONG_OUTPUT = 32, 64
RUNGS = {
    "as exported": figures.BUG,
    "+ flags on the CPU": figures.FIX,
    "+ BranchGraphs": figures.OURS,
    "+ gpulab.topk": figures.OURS,
    "+ sampler in a graph": figures.OURS,
    "+ our attention kernel": figures.OURS,
    "+ encoder in a graph": figures.OURS,
}
FRESH_CACHE, KEPT_CACHE = (f"{bench.PEER}compiled, {cache} cache" for cache in ("new", "kept"))


@functools.cache  # exporting takes seconds
def stand_in() -> tuple[Any, list[Any], Encode]:
    """The model, its step after each change to it, and its encoder as graphs."""
    model = random_t5().cuda()
    program = export_step(model)
    steps = [
        program.module(),
        gpulab.MoveCondPredicateToCpuPass()(program).module(),
        gpulab.BranchGraphs(program),
        gpulab.BranchGraphs(use_our_attention(program)),
    ]
    return model, steps, graphed_encoder(model)


@functools.cache
def samplers(k: int) -> list[Any]:
    return [Sampler(k), ours := Sampler(k, gpulab.topk), graphed(ours, stand_in()[0])]


def random_inputs(batch: int) -> dict[str, Tensor]:
    ids = torch.randint(2, 32000, (batch, INPUT_LENGTH), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids.cuda(), "attention_mask": torch.ones_like(ids).cuda()}


def decoding_cost(batch: int, length: int, **_: int) -> Cost:
    return Cost(memory=2 * 10**9, traffic=len(RUNGS) * length * (160 + 16 * batch) * 10**6)


def rungs(inputs: dict[str, Tensor], k: int) -> dict[str, Callable[..., Tensor]]:
    """For each rung, `generate` with every change up to it. Only `length` is left to give."""
    model, (exported, moved, graphs, with_kernel), encoder = stand_in()
    plain, our_topk, replayed = samplers(k)
    changes: list[dict[str, Any]] = [
        {"step": exported, "sample": plain}, {"step": moved}, {"step": graphs},
        {"sample": our_topk}, {"sample": replayed}, {"step": with_kernel}, {"encoder": encoder},
    ]  # fmt: skip
    return {
        rung: functools.partial(generate, model, inputs=inputs, **parts)
        for rung, parts in zip(RUNGS, accumulate(changes, operator.or_), strict=True)
    }


def time_rungs(batch: int, length: int, k: int) -> dict[str, Timing]:
    runs = rungs(random_inputs(batch), k)
    for run in runs.values():
        run(length=2)  # takes both paths, so it captures both graphs
    return time_turns({rung: functools.partial(runs[rung], length=length) for rung in runs}, 3)


def draw_rungs(figure: Figure, timings: dict[str, Timing], batch: int, length: int, k: int) -> None:
    axes, tokens = figures.plain_axes(figure, left=0.22), 1000 * batch * length
    rates = [tokens / timing["ms"] for timing in timings.values()]
    for place, (rung, timing) in enumerate(timings.items()):
        rate = rates[place]
        spread = [[rate - tokens / timing["high"]], [tokens / timing["low"] - rate]]
        bar = axes.barh(rung, rate, 0.6, xerr=spread, color=RUNGS[rung].color)
        gain = f", {rate / rates[place - 1]:.2f} × the bar above" if place else ""
        axes.bar_label(bar, [f"{rate:,.0f}{gain}"], padding=5)
    axes.invert_yaxis()
    axes.set(xlim=(0, 1.75 * max(rates)))
    axes.set(xlabel="tokens per second, encoder included (t5-small's sizes, random weights)")
    figures.headline(figure, f"Together they give {rates[-1] / rates[0]:.1f} times the tokens")


tuning = Experiment(
    name="tuning",
    knobs=(
        Knob("batch", (1, 2, 4, 8, 32), 1),
        Knob("length", (2, 4, 8, 16, 32), 8),
        Knob("k", (1, 5, 20, 50, 200), 50),
    ),
    cost=decoding_cost,
    compute=time_rungs,
    draw=draw_rungs,
)


def generators(model: Any, inputs: dict[str, Tensor]) -> dict[str, Callable[[], Tensor]]:
    """transformers' greedy `generate`: by default, and in its two compiled set-ups."""
    from transformers import CompileConfig, EncoderDecoderCache, StaticCache

    default = functools.partial(model.generate, **inputs, max_new_tokens=LONG_OUTPUT)
    compiled = functools.partial(default, compile_config=CompileConfig(dynamic=False))
    cache = EncoderDecoderCache(
        *(StaticCache(model.config, size) for size in (LONG_OUTPUT, INPUT_LENGTH))
    )

    def with_kept_cache() -> Any:  # at the same addresses, so its CUDA graph is kept too
        cache.reset()
        return compiled(past_key_values=cache)

    fresh = functools.partial(compiled, cache_implementation="static")
    return {"torch": default, KEPT_CACHE: with_kept_cache, FRESH_CACHE: fresh}


def time_generating(batch: int) -> dict[str, Timing]:
    model, inputs = stand_in()[0], random_inputs(batch)
    ours = functools.partial([*rungs(inputs, k=1).values()][-1], length=LONG_OUTPUT)
    runs, expected = generators(model, inputs) | {"gpulab": ours}, ours()
    for label, run in runs.items():
        run()  # a compiled one records its CUDA graph only on a later call
        agreement = (run().cpu() == expected).float().mean()
        assert agreement > 0.9, label  # not 1, as rounding may decide a near tie in some row
    fresh = runs.pop(FRESH_CACHE)  # apart, so that the graphs it records cannot slow the kept cache
    timings = time_turns(runs, 5) | {FRESH_CACHE: time_each(fresh)}
    # Whatever else it does, each step must read these weights.
    once = ("EncDecAttention.k", "EncDecAttention.v")
    named = model.decoder.named_parameters()
    weights = torch.cat([w.flatten() for name, w in named if not any(p in name for p in once)])
    floor = time_gpu(lambda: [load("floor").read(weights) for _ in range(LONG_OUTPUT)])
    return {"floor": floor} | timings


def draw_generating(figure: Figure, timings: dict[str, Timing], batch: int) -> None:
    figures.time_bars(figure, timings, {"torch": figures.TORCH, "gpulab": figures.OURS})
    ratio = timings["torch"]["ms"] / timings["gpulab"]["ms"]
    figures.headline(figure, f"Ours is {ratio:.1f} times as fast as generate, on random weights")


generating = Experiment(
    name="generating",
    knobs=(Knob("batch", (1, 32), 1, menu=True),),
    cost=lambda batch: decoding_cost(batch, LONG_OUTPUT),
    compute=time_generating,
    draw=draw_generating,
    subject="gpulab",
)


def print_speed_table() -> None:
    recorded, rows = recording.default(generating.name), []
    for point in recorded.points:
        batch, times = point["settings"]["batch"], point["results"]
        ms = {
            "generate": times["torch"]["ms"],
            "compiled": min(times[peer]["ms"] for peer in (FRESH_CACHE, KEPT_CACHE)),
            "ours": times["gpulab"]["ms"],
        }
        rates = {name: f"{1000 * batch * LONG_OUTPUT / time:,.0f}" for name, time in ms.items()}
        rows.append({"batch": str(batch)} | rates)
    print(bench.markdown_table(rows))
    print(f"\nTokens per second, on random weights, {recorded.source}.")
