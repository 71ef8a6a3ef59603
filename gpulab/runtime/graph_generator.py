"""A small model of torch's CUDA generator under graph capture. It drives real kernels."""

from collections.abc import Callable
from typing import Literal

import torch

from gpulab.kernels import rng

type Counter = Literal["unchecked 32-bit", "checked 32-bit", "64-bit"]
COUNTERS: tuple[Counter, ...] = ("unchecked 32-bit", "checked 32-bit", "64-bit")


def advance(within: int, count: int, counter: Counter) -> int:
    """The offset within a graph, once `count` more offsets are reserved."""
    count = (count + 3) // 4 * 4
    if counter == "64-bit":
        return (within + count) % 2**64
    # torch up to 2.9. It subtracted in unsigned 64 bits, so a count of 2**32 or more got through.
    if counter == "checked 32-bit" and within > (2**32 - 1 - count) % 2**64:
        raise OverflowError(f"{count:,} more offsets after {within:,} do not fit 32 bits.")
    return (within + count) % 2**32


class GraphGenerator:
    """Gives each kernel of a graph a fixed offset, and each replay a new base to add it to."""

    def __init__(
        self, seed: int, counter: Counter = "64-bit", device: torch.device | str | None = None
    ) -> None:
        if counter not in COUNTERS:
            raise ValueError(f"counter must be one of {COUNTERS}, not {counter!r}.")
        self.counter, self.within = counter, 0
        self.state = torch.tensor([rng.checked_seed(seed), 0], dtype=torch.uint64, device=device)
        self.state = self.state.view(torch.int64)  # the seed and the base, which kernels load
        self.offset = 0  # the next replay's base

    def reserve(self, count: int) -> int:
        """Reserve `count` offsets for one kernel. Returns the first."""
        first, self.within = self.within, advance(self.within, count, self.counter)
        return first

    def dropout(self, x: torch.Tensor, p: float, reserve: int = 0) -> torch.Tensor:
        """Takes an offset for each element, or `reserve` if x is only the start of a layer."""
        offset = self.reserve(max(x.numel(), reserve))
        return rng.dropout_at(x, self.state, rng.checked_probability(p), offset)

    def capture[T](self, work: Callable[[], T]) -> Callable[[], T]:
        """Returns a function that replays `work`: as a CUDA graph, if the state is on a GPU."""

        def run() -> T:
            self.within = 0
            return work()

        run()  # compiles, and raises any overflow where it cannot spoil a capture
        per_replay, graph = self.within, None
        if self.state.is_cuda:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.device_of(self.state), torch.cuda.graph(graph):
                results = run()

        def replay() -> T:
            self.state[1].fill_(self.offset)
            self.offset += per_replay
            if graph is None:
                return run()
            graph.replay()
            return results

        return replay
