"""Views and experiments. Widgets, recordings, benchmarks and tests all derive from these."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gpulab.kernels.backend import card
from gpulab.lab import timing
from gpulab.lab.errors import Refused
from gpulab.lab.figures import short_number
from gpulab.lab.recording import Settings

MAX_SECONDS = 30
# The compute capability that each feature came with.
FEATURES = {"bfloat16": (8, 0), "flash attention": (8, 0), "cuDNN attention": (8, 0)}


@dataclass(frozen=True)
class Knob:
    """One control: a slider over `stops`, or a menu. Stops are integers or strings."""

    name: str
    stops: tuple[Any, ...]
    default: Any
    menu: bool = False

    @staticmethod
    def label(stop: Any) -> str:
        return stop if isinstance(stop, str) else short_number(stop)


def describe(settings: Settings) -> str:
    return ", ".join(f"{name} = {Knob.label(stop)}" for name, stop in settings.items())


class Cost(NamedTuple):
    memory: int  # bytes held at the peak
    traffic: int  # bytes moved by one run of everything that is timed
    features: tuple[str, ...] = ()  # of FEATURES


@dataclass(frozen=True, kw_only=True)
class View:
    """A figure that needs no clock, so every mode computes it live."""

    name: str
    knobs: tuple[Knob, ...]
    compute: Callable[..., Any]  # (**settings) -> results
    draw: Callable[..., None]  # (figure, results, **settings)
    source: str | None = None  # where the numbers come from, if not from this machine's device

    def defaults(self) -> Settings:
        return {knob.name: knob.default for knob in self.knobs}

    def grid(self) -> list[Settings]:
        points = itertools.product(*(knob.stops for knob in self.knobs))
        return [dict(zip(self.defaults(), point, strict=True)) for point in points]


@dataclass(frozen=True, kw_only=True)
class Experiment(View):
    """A figure that needs a GPU. Its results must be fit for JSON."""

    cost: Callable[..., Cost]  # (**settings)
    # With a sweep, `draw` gets {stop: results} for that knob's stops up to the chosen one.
    sweep: str | None = None
    # With a subject, results are {label: Timing}, and `gpulab bench` rates this label.
    subject: str | None = None

    def measure(self, settings: Settings) -> Any:
        """Run one point on the GPU, unless it is refused. Gives its memory back either way."""
        refuse_if_beyond_the_gpu(self.cost(**settings))
        try:
            return self.compute(**settings)
        except torch.OutOfMemoryError:
            pass  # raising in here would keep the traceback, and with it every tensor
        finally:
            torch.cuda.empty_cache()
        raise Refused("The GPU ran out of memory. Is another program using it?")

    def gather(self, settings: Settings, results_at: Callable[[Settings], Any]) -> Any:
        """What `draw` needs at `settings`. The chosen point comes first, as it may be refused."""
        chosen = results_at(settings)
        if self.sweep is None:
            return chosen
        stops = next(knob.stops for knob in self.knobs if knob.name == self.sweep)
        last = settings[self.sweep]
        earlier = stops[: stops.index(last)]
        swept = {stop: results_at(settings | {self.sweep: stop}) for stop in earlier}
        return swept | {last: chosen}


def free_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def bytes_per_second() -> float:
    """The memory's rated bandwidth: two transfers a clock, and the clock is given in kHz."""
    gpu = torch.cuda.get_device_properties()
    return float(2 * gpu.memory_clock_rate * 1000 * gpu.memory_bus_width / 8)


def refuse_if_beyond_the_gpu(cost: Cost) -> None:
    for feature in cost.features:
        if card(torch.device("cuda")).capability < FEATURES[feature]:
            raise Refused(f"This GPU has no {feature}.")
    needed, free = cost.memory + timing.FLUSH_BYTES, free_bytes()
    if needed > free:
        raise Refused(
            f"This needs {needed / 1e9:.1f} GB, and the GPU has {free / 1e9:.1f} GB free."
        )
    seconds = timing.MIN_RUNS * cost.traffic / bytes_per_second()
    if seconds > MAX_SECONDS:
        raise Refused(
            f"This could take {seconds:.0f} s on this GPU, and the limit is {MAX_SECONDS} s."
        )
