"""The pool: a job's few candidates for the top k, each a key and its index packed in 64 bits."""

import triton
import triton.language as tl


@triton.jit
def pack(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (key.to(tl.uint64) << 32) | index.to(tl.uint32).to(tl.uint64)


@triton.jit
def unpack(item: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return (item >> 32).to(tl.uint32), item.to(tl.int32)


@triton.jit
def by_thread(vector: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """Renumber a vector loaded four to a thread, so that thread i holds i, i + THREADS, ...

    No data moves. Scattered stores want this layout, and would otherwise each go through shared
    memory to get it.
    """
    if vector.numel >= 4 * THREADS:
        vector = tl.reshape(vector, [vector.numel // (4 * THREADS), THREADS, 4])
        vector = tl.reshape(tl.permute(vector, 0, 2, 1), [vector.numel])
    return vector


@triton.jit
def append(
    target: tl.tensor, count: tl.tensor, items: tl.tensor, wanted: tl.tensor,
    THREADS: tl.constexpr, limit: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    """Store the wanted items at target[count:limit], in any order. Returns the new count."""
    flags = tl.reshape(wanted.to(tl.int32), [items.numel // THREADS, THREADS])
    mine = tl.sum(flags, 0)  # count within each thread first: only one prefix sum crosses threads
    slot = (count + tl.cumsum(mine, 0) - mine)[None, :] + tl.cumsum(flags, 0) - flags
    slot = tl.reshape(slot, items.shape)
    if limit is not None:
        wanted &= slot < limit
    tl.store(target + slot, items, mask=wanted)
    return count + tl.sum(mine)


@triton.jit
def keep_best(
    pool: tl.tensor, key: tl.tensor, index: tl.tensor, size: tl.tensor, bar: tl.tensor,
    k: tl.tensor, most: tl.tensor, THREADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Raise `bar`, which k keys reach, by bisection, and pool the best k to `most` items.

    Returns the new bar and the pool's size.
    """
    top, count = tl.max(key), tl.full([], key.numel, tl.int32)
    while (count > most) & (bar < top):
        trial = top - (top - bar) // 2
        reach = tl.sum((key >= trial).to(tl.int32))
        if reach >= k:
            bar, count = trial, reach
        else:
            top = trial - 1
    count = append(pool, 0, pack(key, index), key > bar, THREADS)
    if count < k:  # top up with ties; a lane beyond the end of a short row is not one
        append(pool, count, pack(key, index), (key == bar) & (index < size), THREADS, k)
        count = k
    return bar, count
