"""Streams to capture on, whose cuBLAS workspaces are never unmapped.

torch keeps a workspace for each stream, and a captured matmul holds only its address. Whenever
torch.compile records a graph it frees them all, and a later replay writes to freed memory.
"""

import weakref
from collections import defaultdict

import torch
from cuda.bindings import driver

from gpulab.runtime.cubin import check


class CaptureStream:
    def __init__(self, device: torch.device) -> None:
        with torch.cuda.device(device):
            torch.cuda.current_stream().query()  # gives this thread a context, if it has none yet
            # torch hands out the same 32 streams to everyone, so theirs may have a workspace.
            handle = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self.stream = torch.cuda.ExternalStream(int(handle), device)
            has_pools = torch.cuda.get_allocator_backend() == "native"
            self._workspaces = torch.cuda.MemPool() if has_pools else None

    def reserve_workspaces(self) -> None:
        """Have them come from a pool that nothing else uses, and that lasts as the process does."""
        if self._workspaces is not None:
            with torch.cuda.stream(self.stream):
                x = torch.empty(16, 16, dtype=torch.float32, device=self.stream.device)
                with torch.cuda.use_mem_pool(self._workspaces):
                    torch.addmm(x[0], x, x @ x)  # with a bias it is cuBLASLt, which has its own


_idle: defaultdict[torch.device, list[CaptureStream]] = defaultdict(list)


def borrow(device: torch.device, owner: object) -> CaptureStream:
    """A stream for `owner` alone, for as long as it lives."""
    borrowed = _idle[device].pop() if _idle[device] else CaptureStream(device)
    weakref.finalize(owner, _idle[device].append, borrowed)
    return borrowed
