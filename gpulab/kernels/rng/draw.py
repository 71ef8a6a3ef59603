"""The kernels that draw: torch.rand's numbers, and a dropout that keeps no mask."""

import torch
import triton
import triton.language as tl

from gpulab.kernels.compat import static
from gpulab.kernels.sizes import ceil_div

RAND_BLOCK = 512  # of torch's threads, to one warp: more warps would wait for each other
DROP_BLOCKS = {4: 512, 2: 4096}  # by item size: halves wait on Philox, and floats on memory


@triton.jit
def philox(seed: tl.tensor, counter: tl.tensor, subsequence: tl.tensor) -> tuple[tl.tensor, ...]:
    """Four random words. Unlike tl.philox, it gets both halves of a product from one multiply."""
    counter, c = tl.broadcast(counter, subsequence.to(tl.uint32))
    a, b, d = counter.to(tl.uint32), (counter >> 32).to(tl.uint32), tl.zeros_like(c)
    key_low, key_high = seed.to(tl.uint32), (seed.to(tl.uint64) >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        left, right = c.to(tl.uint64) * 0xCD9E8D57, a.to(tl.uint64) * 0xD2511F53
        a, b = (left >> 32).to(tl.uint32) ^ b ^ key_low, left.to(tl.uint32)
        c, d = (right >> 32).to(tl.uint32) ^ d ^ key_high, right.to(tl.uint32)
        key_low = tl.add(key_low, 0x9E3779B9, sanitize_overflow=False)
        key_high = tl.add(key_high, 0xBB67AE85, sanitize_overflow=False)
    return a, b, c, d


@static
@triton.jit(do_not_specialize=["seed", "counter"])
def rand_kernel(
    out: tl.tensor, n: tl.tensor, threads: tl.tensor, seed: tl.uint64, counter: tl.uint64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Does one draw of BLOCK of torch's threads. Reads nothing, and writes 4 * BLOCK floats."""
    blocks = tl.cdiv(threads, BLOCK)
    step = tl.program_id(0) // blocks
    thread = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    words = philox(seed, counter.to(tl.uint64) + step.to(tl.uint64), thread)
    for word in tl.static_range(4):
        value = words[word].to(tl.float32) * 2**-32 + 2**-33
        at = (4 * step.to(tl.int64) + word) * threads
        room = tl.minimum(n - at, threads).to(tl.int32)
        tl.store(out + at + thread, tl.where(value == 1, 0, value), mask=thread < room)


@triton.jit
def drop_block(
    x: tl.tensor, out: tl.tensor, mask: tl.tensor, seed: tl.tensor, counter: tl.tensor,
    bar: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    value = tl.load(x + tl.arange(0, BLOCK), mask).to(tl.float32)
    a, b, c, d = philox(seed, counter + tl.arange(0, BLOCK // 4), tl.zeros([], tl.uint32))
    words = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))  # a, b, c, d, a, b, ...
    kept = words.to(tl.int32, bitcast=True) >= bar
    tl.store(out + tl.arange(0, BLOCK), value * tl.where(kept, scale, 0.0), mask)


@static
@triton.jit(do_not_specialize=["offset", "bar"])
def dropout_kernel(
    x: tl.tensor, out: tl.tensor, n: tl.tensor, state: tl.tensor, offset: tl.uint64,
    bar: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Reads BLOCK values and writes BLOCK values. Element i gets word `base + offset + i`."""
    seed, base = tl.load(state), tl.load(state + 1)  # from memory, so a replay can get new ones
    first = tl.program_id(0).to(tl.int64) * BLOCK
    counter = (base >> 2) + (offset.to(tl.uint64) >> 2).to(tl.int64) + first // 4
    if first + BLOCK <= n:  # with a mask, an odd n would make every load narrow
        drop_block(x + first, out + first, None, seed, counter, bar, scale, BLOCK)
    else:
        inside = tl.arange(0, BLOCK) < n - first
        drop_block(x + first, out + first, inside, seed, counter, bar, scale, BLOCK)


def fill_uniform(out: torch.Tensor, seed: int, counter: int, threads: int) -> None:
    n = out.numel()
    programs = ceil_div(threads, RAND_BLOCK) * ceil_div(n, 4 * threads)
    rand_kernel[(programs,)](out, n, threads, seed, counter, RAND_BLOCK, num_warps=1)


def drop(
    x: torch.Tensor, out: torch.Tensor, state: torch.Tensor, offset: int, bar: int, scale: float
) -> None:
    n, block = x.numel(), DROP_BLOCKS[x.itemsize]
    dropout_kernel[(ceil_div(n, block),)](x, out, n, state, offset, bar, scale, block)
