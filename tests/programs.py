"""Programs with branches, and a way to run them as GPU programs whether or not there is a GPU.

Without one, they are exported with fake CUDA tensors. Their graphs then say "cuda" wherever a real
export would, while their data lives on the CPU. The reference is the module itself, run eagerly on
the CPU, with Python's own `if` and `while`.
"""

import contextlib
import linecache
import random
import sys
import textwrap
from types import ModuleType, SimpleNamespace

import torch
from functorch.experimental import control_flow
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from gpulab.lab.modes import device, mode

ON_GPU = mode() == "gpu"
SHAPE = (3, 4)

# name: (the body of forward(self, x), the outcome of each predicate in the report's order)
MOVED, STAYED, ON_CPU = "moved", "stayed", "already on the CPU"
CASES = {
    "a flag": ("return branch(self.a, x)", [MOVED]),
    "a CPU flag": ("return branch(self.on_cpu, x)", [ON_CPU]),
    "computed from the input": ("return branch(x.sum() > 0, x)", [STAYED]),
    "several conds": ("return branch(self.b, branch(self.a, x))", [MOVED, MOVED]),
    "two flags that start equal": ("return branch(self.tied, branch(self.a, x))", [MOVED, MOVED]),
    "a persistent flag": ("return branch(self.saved, x)", [STAYED]),
    "a cache": (
        """
        kept = cond(self.a, lambda x: self.cache.clone(), lambda x: self.linear(x), (x,))
        self.cache.copy_(kept)
        self.a.fill_(True)
        return x + kept
        """,
        [MOVED],
    ),
    "nested": (
        "return cond(self.a, lambda x: branch(self.b, x), lambda x: branch(~self.b, -x), (x,))",
        [MOVED] * 3,
    ),
    "derived": ("return branch(self.a.logical_not() & self.b.any(), x)", [MOVED]),
    "a loop": (
        """
        start = torch.zeros((), dtype=torch.int64, device=x.device)
        self.step.add_(1)
        return while_loop(lambda i, x: i < self.step, lambda i, x: (i + 2, x + 1), (start, x))[1]
        """,
        [MOVED],
    ),
    "a loop whose counter the GPU reads": (
        """
        start = self.step.clone()
        return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x + i), (start, x))[1]
        """,
        [STAYED],
    ),
    "a step counter": ("self.step += 1\nreturn branch(self.step % 3 == 0, x)", [MOVED]),
    "flipped between two conds": (
        """
        x = branch(self.a, x)
        self.a.logical_not_()
        return branch(self.a, x + 5)
        """,
        [MOVED, MOVED],
    ),
    "a branch returns the new flag": (
        """
        yes = lambda x: (x + 1, ~self.a)
        no = lambda x: (x - 1, x.new_ones((), dtype=torch.bool))
        x, flag = cond(self.a, yes, no, (x,))
        self.a.copy_(flag)
        return x
        """,
        [MOVED],
    ),
    "two names": (
        "x = branch(self.tied, x)\nself.also_tied.logical_not_()\nreturn x",
        [MOVED],
    ),
    "a second name that the GPU reads": ("return branch(self.tied, x) * self.also_tied", [STAYED]),
    "a flag that the GPU reads": ("return branch(self.b, x) * self.b", [STAYED]),
    "a flag that a branch reads": (
        "return cond(self.b, lambda x: x * self.b, lambda x: x - 1, (x,))",
        [STAYED],
    ),
    "written from the input": (
        "y = branch(self.a, x)\nself.a.copy_(x.sum() > 0)\nreturn y",
        [STAYED],
    ),
    "returned": ("return branch(self.a, x), ~self.a", [STAYED]),
    "one stays and one moves": (
        "return branch(self.a, branch(self.b, x) * self.b)",
        [STAYED, MOVED],
    ),
    "a large buffer": ("return branch(self.large.any(), x)", [STAYED]),
    "rounding": ("return branch(self.step.float().sin() > 0, x)", [STAYED]),
    "read with item": ("self.step.add_(1)\nreturn branch(self.step.item() > 2, x)", [MOVED]),
    "under no_grad": (
        "with torch.no_grad():\n    self.a.logical_not_()\n    x = x * 2\nreturn branch(self.a, x)",
        [MOVED],
    ),
    "a copy of the flag's old value": (
        """
        old = self.a.to("cpu", copy=REFERENCE)
        self.a.logical_not_()
        return branch(old, x)
        """,
        [MOVED],
    ),
    "the GPU reads a CPU counter": (
        """
        self.cpu_step.add_(1)
        y = branch(self.a, x) * self.cpu_step
        self.cpu_step.add_(1)
        return y
        """,
        [MOVED],
    ),
    "the GPU reads a number": (
        "self.step.add_(1)\nreturn branch(self.step > 2, x) + self.step.item()",
        [MOVED],
    ),
    "the GPU indexes with a number": (
        "self.step.add_(1)\nreturn branch(self.step > 2, x) + x[(self.step % 3).item()]",
        [MOVED],
    ),
    "under autocast": (
        """
        with torch.autocast("cpu" if REFERENCE else "cuda"):
            self.a.logical_not_()
            x = x * 2
        return branch(self.a, x)
        """,
        [MOVED],
    ),
    "the input is changed": ("x.add_(1)\nreturn branch(self.a, x)", [MOVED]),
}
FLAGS = ("a", "b", "on_cpu", "saved", "tied")


class State(nn.Module):
    def __init__(self, where):
        super().__init__()
        self.linear = nn.Linear(4, 4, device=where)
        self.register_buffer("saved", torch.ones((), dtype=torch.bool, device=where))
        tied = torch.zeros((), dtype=torch.bool, device=where)
        for name, tensor in {
            "a": torch.zeros((), dtype=torch.bool, device=where),
            "b": torch.ones(1, dtype=torch.bool, device=where),
            "tied": tied,
            "also_tied": tied,
            "step": torch.zeros((), dtype=torch.int64, device=where),
            "cache": torch.zeros(SHAPE, device=where),
            "large": torch.zeros(5000, dtype=torch.bool, device=where),
            "on_cpu": torch.ones((), dtype=torch.bool),
            "cpu_step": torch.zeros((), dtype=torch.int64),
        }.items():
            self.register_buffer(name, tensor, persistent=False)


def python_while(test, body, state):
    while test(*state):
        state = body(*state)
    return state


PYTHON = SimpleNamespace(
    cond=lambda flag, yes, no, operands: (yes if flag else no)(*operands),
    while_loop=python_while,
    map=lambda body, x: torch.stack([body(row) for row in x]),
)


TORCH = SimpleNamespace(cond=torch.cond, while_loop=torch.while_loop, map=control_flow.map)


def module_of(body, where, control=TORCH, arguments="x"):
    code = (
        "def branch(flag, x):\n    return cond(flag, lambda x: x * 2 + 1, lambda x: x - 3, (x,))\n"
    )
    code += f"def forward(self, {arguments}):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
    name = f"program_{abs(hash(code))}_{id(control)}"
    file = f"{name}.py"
    linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)
    scope = vars(sys.modules.setdefault(name, ModuleType(name)))  # Dynamo imports it by name
    scope.update(torch=torch, cond=control.cond, while_loop=control.while_loop)
    scope.update(map=control.map, REFERENCE=control is PYTHON)
    exec(compile(code, file, "exec"), scope)
    torch.manual_seed(0)
    module = type("Program", (State,), {"forward": scope["forward"]})(where)
    return module.requires_grad_(False)


def export(body, functional=False, fake_state=False, **options):
    """The program exported for the GPU, and its reference."""
    reference = module_of(body, "cpu", PYTHON)
    with contextlib.nullcontext() if ON_GPU else FakeTensorMode():
        module, x = module_of(body, "cuda"), torch.zeros(SHAPE, device="cuda")
    if ON_GPU:
        module.load_state_dict(reference.state_dict())
    program = torch.export.export(module, (x,), **options)
    if functional:
        program = program.run_decompositions()
    if not ON_GPU and not fake_state:
        twin = module_of(body, "cpu", PYTHON)
        real = dict(twin.named_parameters()) | dict(twin.named_buffers(remove_duplicate=False))
        for stored in (program.state_dict, program.constants):
            stored.update({name: real[name] for name in stored})
    return program, reference


def runnable(program):
    """Without a GPU, points the ops that name a device at the CPU. The graph's labels stay."""

    def to_cpu(value):
        return torch.device("cpu") if isinstance(value, torch.device) else value

    for module in [] if ON_GPU else program.graph_module.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                node.args, node.kwargs = map_aggregate((node.args, node.kwargs), to_cpu)
            module.recompile()
    return program


def has(runner, buffer):
    """A strict export drops the buffers that it does not use."""
    with contextlib.suppress(AttributeError):
        return runner.get_buffer(buffer) is not None


def assert_same_over_calls(runner, reference, calls=8, shapes=(SHAPE,), names=None):
    """Same outputs and state, with flags flipped from outside between some calls."""
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    got, expected = [], []
    names = names or [
        name for name, _ in reference.named_buffers(remove_duplicate=False) if has(runner, name)
    ]
    for call in range(calls):
        for name in [name for name in FLAGS if name in names and call > 1 and rng.random() < 0.4]:
            runner.get_buffer(name).logical_not_()
            reference.get_buffer(name).logical_not_()
        x = torch.randn(shapes[call % len(shapes)], generator=generator)
        given = x.to(device(), copy=True)
        got.append((runner(given), given))
        expected.append((reference(x), x))
        for name in names:
            buffer = reference.get_buffer(name)
            torch.testing.assert_close(runner.get_buffer(name), buffer, check_device=False)
    # Only now, so that an output which a later call overwrote is caught.
    torch.testing.assert_close(got, expected, check_device=False, rtol=1e-4, atol=1e-4)


def random_body(seed, gpu_predicates=True):
    rng = random.Random(seed)
    flags = ["self.a", "self.b[0]", "self.tied", "self.also_tied", "self.on_cpu"]

    def predicate():
        flag, other = rng.choices(flags[:4], k=2)
        safe = [
            rng.choice(flags) + ".clone()",
            f"~{flag}",
            f"{flag} ^ {other}",
            "self.step % 3 == 1",
        ]
        risky = ["self.saved", "x.sum() > 0", f"{flag} & (x.max() > 1)"]
        return rng.choice(risky if gpu_predicates and rng.random() < 0.15 else safe)

    def value(depth):
        if depth and rng.random() < 0.6:
            yes, no = value(depth - 1), value(depth - 1)
            return f"cond({predicate()}, lambda x: {yes}, lambda x: {no}, (x,))"
        if gpu_predicates and rng.random() < 0.1:
            return f"x + {rng.choice(['self.b', 'self.step', 'self.tied'])}"
        return rng.choice([f"x + {rng.randrange(1, 9)}", "x * -0.5", "self.linear(x)"])

    def statement():
        return rng.choice(
            [
                f"x = {value(2)}",
                f"{rng.choice(flags[:4])}.copy_(({predicate()}).clone())",
                "self.step.add_(1)",
                "_, x = while_loop(lambda i, x: i < 2, lambda i, x: (i+1, -x), (self.step % 4, x))",
            ]
        )

    return "\n".join([*(statement() for _ in range(4)), f"return branch({predicate()}, x)"])
