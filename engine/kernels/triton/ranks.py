"""A score and its token in one int64, so that a plain maximum finds the best score, and the lowest id among equals."""

import triton
import triton.language as tl

UNRANKED = tl.constexpr(-(2**63) + 1)  # below every rank
MAGNITUDE = tl.constexpr(2**31 - 1)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that sorts as the float does; its own inverse."""
    return bits ^ ((bits >> 31) & MAGNITUDE)


@triton.jit
def rank(scores: tl.tensor, tokens: tl.tensor, real: tl.tensor) -> tl.tensor:
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0.0 ties with 0.0
    return tl.where(real, (_ordered(bits).to(tl.int64) << 32) | (tokens ^ MAGNITUDE).to(tl.int64), UNRANKED)


@triton.jit
def score_of(ranked: tl.tensor) -> tl.tensor:
    return _ordered((ranked >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def token_of(ranked: tl.tensor) -> tl.tensor:
    return (ranked & MAGNITUDE).to(tl.int32) ^ MAGNITUDE
