"""Managed allocations through the CUDA driver: the GPU's side of `uvm.py`."""

import ctypes
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver

from gpulab.kernels.sizes import ceil_div, power_of_2
from gpulab.runtime.cubin import check

# One call reaches 85% of the link's rate. A few pieces, side by side on streams, come closer.
PREFETCH_STREAMS, SMALLEST_PIECE = 4, 2**25

_live: weakref.WeakValueDictionary[int, "Allocation"] = weakref.WeakValueDictionary()  # by address
_allocating = threading.Lock()


class Allocation:
    """Every tensor over this memory refers to this object, and the last one to go frees it."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes, self.device = nbytes, device
        with _allocating, torch.cuda.device(device):
            # Pages take no room until the GPU touches them, so earlier allocations count too.
            promised = sum(other.nbytes for other in _live.values() if other.device == device)
            if nbytes + promised > (free := torch.cuda.mem_get_info()[0]):
                raise torch.OutOfMemoryError(
                    f"{nbytes:,} bytes of managed memory, on top of {promised:,} in use, are more "
                    f"than the {free:,} that {device} has free. Going over can hang the GPU."
                )
            flags = driver.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL.value
            self.address = int(check(driver.cuMemAllocManaged(nbytes, flags)))
            _live[self.address] = self
        weakref.finalize(self, _free, self.address, device).atexit = False

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "shape": (self.nbytes,), "typestr": "|u1", "data": (self.address, False), "version": 2,
        }  # fmt: skip


def _free(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # a queued kernel may still use it
        check(driver.cuMemFree(address))


def allocate(like: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    if min(size, default=0) < 0:
        raise RuntimeError(f"The size {list(size)} has a negative dimension.")
    count = math.prod(size)
    allocation = Allocation(max(count, 1) * like.itemsize, like.device)
    return torch.as_tensor(allocation, device=like.device).view(like.dtype)[:count].view(size)


def owns(x: torch.Tensor) -> bool:
    return x.untyped_storage().data_ptr() in _live


def cpu_view(x: torch.Tensor) -> torch.Tensor:
    if not owns(x):
        raise RuntimeError("This tensor is not from new_uvm_tensor. Copy it with .cpu() instead.")
    allocation = _live[x.untyped_storage().data_ptr()]
    torch.cuda.synchronize(x.device)  # or the CPU could read before a queued kernel has written
    memory: Any = (ctypes.c_char * allocation.nbytes).from_address(allocation.address)
    memory.owner = allocation  # the tensor keeps `memory` alive, and `memory` the allocation
    whole = torch.frombuffer(memory, dtype=x.dtype, count=allocation.nbytes // x.itemsize)
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def cpu_copy(x: torch.Tensor) -> torch.Tensor:
    return cpu_view(x).clone(memory_format=torch.contiguous_format)


def prefetch(x: torch.Tensor, to_cpu: bool) -> None:
    place, kinds = driver.CUmemLocation(), driver.CUmemLocationType
    place.type = kinds.CU_MEM_LOCATION_TYPE_HOST if to_cpu else kinds.CU_MEM_LOCATION_TYPE_DEVICE
    place.id = x.device.index
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    move = getattr(driver, "cuMemPrefetchAsync_v2", driver.cuMemPrefetchAsync)  # CUDA 12's name
    nbytes = (last + 1) * x.itemsize
    piece = max(power_of_2(ceil_div(nbytes, PREFETCH_STREAMS)), SMALLEST_PIECE)
    starts = range(0, nbytes, piece)
    with torch.cuda.device(x.device):
        caller = torch.cuda.current_stream()
        caller.query()  # gives this thread a context, if it has none yet
        sides = [torch.cuda.Stream() for _ in starts] if nbytes > piece else []
        for side in sides:
            side.wait_stream(caller)
        for start, stream in zip(starts, sides or [caller], strict=True):
            size = min(piece, nbytes - start)
            check(move(x.data_ptr() + start, size, place, 0, stream.cuda_stream))
        for side in sides:
            caller.wait_stream(side)
