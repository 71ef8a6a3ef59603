"""Order-preserving keys: unsigned integers that sort as the floats do, with every NaN on top."""

import triton
import triton.language as tl

NAN_KEY = tl.constexpr(0xFFFFFFFF)
NO_KEY = tl.constexpr(0)  # below every float's key, so it marks an empty place


@triton.jit
def to_key(value: tl.tensor) -> tl.tensor:
    """Flip every bit of a negative float, and only the sign bit of a positive one."""
    bits = value.to(tl.uint32, bitcast=True)
    key = tl.where(bits >> 31 == 1, bits ^ 0xFFFFFFFF, bits ^ 0x80000000)
    return tl.where(value == value, key, NAN_KEY)  # only a NaN differs from itself


@triton.jit
def to_value(key: tl.tensor) -> tl.tensor:
    bits = tl.where(key >> 31 == 1, key ^ 0x80000000, key ^ 0xFFFFFFFF)
    return bits.to(tl.float32, bitcast=True)
