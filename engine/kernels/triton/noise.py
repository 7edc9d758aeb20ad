"""`engine.kernels.ops.noise` in Triton: the same hash and the same uniforms, bit for bit."""

import triton
import triton.language as tl

from engine.kernels.ops import noise

GOLDEN = tl.constexpr(noise.GOLDEN)
MIX_FIRST = tl.constexpr(noise.MIX_FIRST)
MIX_SECOND = tl.constexpr(noise.MIX_SECOND)
LARGEST_UNIFORM = tl.constexpr(noise.LARGEST_UNIFORM)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_FIRST
    x = (x ^ (x >> 15)) * MIX_SECOND
    return x ^ (x >> 16)


@triton.jit
def gumbel(seed_low: tl.tensor, seed_high: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    first = _mix(seed_low.to(tl.uint32) + position.to(tl.uint32) * GOLDEN)
    second = _mix(seed_high.to(tl.uint32) + _mix(first + GOLDEN))
    bits = _mix(_mix(tokens.to(tl.uint32) + first) ^ second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, LARGEST_UNIFORM)
    # Triton has no log1p, and 1 - u loses a small u, so those take the series of -log(1 - u).
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))
