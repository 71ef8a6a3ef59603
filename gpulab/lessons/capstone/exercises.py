"""The lesson's exercises."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from gpulab.lab.exercise import Exercise, brief, equals
from gpulab.lessons.capstone.step import Step
from gpulab.lessons.capstone.weights import random_t5
from gpulab.passes.graphs import tensors


def judge_afresh(answer: Callable[..., Any]) -> str | None:
    for layers in (1, 3):
        model = random_t5(num_layers=layers, d_model=8, d_ff=8, num_heads=1, vocab_size=8)
        step = Step(model, rows=1, room=4)
        held = {name: buffer.fill_(1) for name, buffer in step.named_buffers()}
        answer(step, layers)
        if any(step.get_buffer(name) is not buffer for name, buffer in held.items()):
            return "Change each buffer in place. A CUDA graph would go on using the old one."
        if not held["biases"].all():
            return "`biases` holds what the model has learned. Leave it as it is."
        if held["position"]:
            return "The next output would begin where the last one ended."
        for layer in range(layers):
            if held[f"layers.{layer}.filled"]:
                return f"With layers = {layers}, layer {layer} would not compute its cache anew."
    return None


start_afresh = Exercise(
    judge=judge_afresh,
    hints=(
        "Which buffer decides whether a layer looks at `source` at all?",
        "Zero `position`, and clear every layer's `filled`. Both must happen in place.",
    ),
    solution="""
        def start_afresh(step, layers):
            step.get_buffer("position").zero_()
            for layer in range(layers):
                step.get_buffer(f"layers.{layer}.filled").fill_(False)
    """,
)


def judge_gain(result: Any, whole: float, part: float, faster: float) -> str | None:
    expected = whole / (whole - part + part / faster)
    if isinstance(result, int | float) and math.isclose(result, expected, rel_tol=0.005):
        return None
    return f"Expected {expected:.3g}, but got {brief(result)}."


best_case = Exercise(
    cases=lambda: (
        {"whole": whole, "part": part, "faster": faster}
        for whole, part, faster in ((10, 10, 2), (10, 5, 5), (10, 0, 5), (600, 60, 6))
    ),
    judge=judge_gain,
    hints=(
        "Work out the new time first. Only `part` shrinks.",
        "The new time is the rest, plus `part / faster`. The speed-up is old over new.",
    ),
    solution="""
        def best_case(whole, part, faster):
            return whole / (whole - part + part / faster)
    """,
)


def judge_draws(answer: Callable[[Tensor], Tensor]) -> str | None:
    chances = torch.tensor([[0.5, 0.3, 0.2], [0.5, 0.3, 0.2], [0.0, 0.0, 1.0]])
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        if getattr(result := answer(chances), "shape", None) != (3,):
            return f"For 3 rows, expected a tensor of 3 indices but got {brief(result)}."
        try:  # like a CUDA graph, this keeps the tensor ops and none of the Python
            replay = make_fx(answer)(chances)
        except RuntimeError:
            return "It reads a tensor's value in Python, so it could not be captured."
        draws = torch.stack([replay(chances) for _ in range(1000)])
        state = torch.get_rng_state()
        stayed_on_the_device = False
        with contextlib.suppress(RuntimeError):
            answer(chances.to("meta"))  # another device, as a GPU would be
            stayed_on_the_device = True
        drew_on_the_cpu = not torch.get_rng_state().equal(state)
    if draws[:, 0].unique().numel() == 1:
        return f"All 1,000 replays drew {draws[0].tolist()}."
    if draws[:, 0].equal(draws[:, 1]):
        return "Two rows with the same chances always drew alike. Each needs a number of its own."
    shares = (draws[:, :, None] == torch.arange(3)).float().mean(0)
    for wanted, got in zip(chances, shares, strict=True):
        if not got.allclose(wanted, atol=0.06):
            said = [[round(share, 2) for share in row.tolist()] for row in (wanted, got)]
            return f"With chances of {said[0]}, the draws' shares were {said[1]}."
    if drew_on_the_cpu:
        return "Draw on `chances.device`. A replay runs nothing on the CPU."
    if not stayed_on_the_device:
        return "It fails off the CPU. Does it use a CPU tensor? Make each on `chances.device`."
    return None


draw_a_token = Exercise(
    judge=judge_draws,
    hints=(
        "A replay runs no Python. Which value was computed in Python?",
        "Let torch draw the numbers, one for each row: `torch.rand_like(chances[:, :1])`.",
    ),
    solution="""
        def draw_a_token(chances):
            borders = chances.cumsum(-1)[:, :-1]
            return (borders <= torch.rand_like(chances[:, :1])).sum(-1)
    """,
)


def _penalised(logits: Tensor, seen: Tensor) -> Tensor:
    return logits - (seen[:, :, None] == torch.arange(logits.shape[1])).any(1).float()


def judge_penalty(answer: Callable[[Tensor, Tensor], Tensor]) -> str | None:
    for tokens in ([[1]], [[2, 2]], [[0, 1], [3, 1]]):
        seen = torch.tensor(tokens)
        logits = torch.arange(4.0).repeat(len(seen), 1)
        if fault := equals(_penalised)(answer(logits.clone(), seen), logits=logits, seen=seen):
            return f"With logits = {brief(logits)} and seen = {tokens}: {fault}"
    sizes = set()
    for batch, count in ((2, 2), (3, 5)):  # a meta tensor has no values that the host could read
        logits, seen = torch.empty(batch, 9), torch.zeros(batch, count, dtype=torch.int64)
        try:
            nodes = make_fx(answer)(logits.to("meta"), seen.to("meta")).graph.nodes
        except RuntimeError:
            return (
                "The result is right, but it waits for a value, or makes a tensor on the CPU. "
                "A mask as an index and `unique` wait too, to learn their result's size."
            )
        if any(made.is_cpu and made.dim() for node in nodes for made in tensors(node)):
            return "It makes a tensor on the CPU, whose copy waits. Give it `device=logits.device`."
        sizes.add(len(nodes))
    return "The result is right, but its launches grow with `seen`." if len(sizes) > 1 else None


penalise = Exercise(
    judge=judge_penalty,
    hints=(
        "`tolist`, `unique` and indexing with a mask of booleans all wait for the GPU.",
        "`gather` the seen tokens' logits, subtract 1, and `scatter` them back.",
    ),
    solution="""
        def penalise(logits, seen):
            return logits.scatter(1, seen, logits.gather(1, seen) - 1)
    """,
)
