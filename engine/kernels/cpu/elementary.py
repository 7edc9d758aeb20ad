"""The exponential and the logarithm of vectors, to about two units in the last place."""

import math

from engine.kernels.cpu.compiler import inline
from engine.kernels.cpu.vectors import Vector, floats, fma, reinterpret, where

LN2 = math.log(2)
LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
LN2_LOW = LN2 - LN2_HIGH
LOG2_E = 1 / LN2
ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which is left in the low bits
SQRT_HALF_BITS, ONE_BITS = 0x3F3504F3, 0x3F800000


@inline
def exp(x: Vector) -> Vector:
    """0 below -87, and no larger above 88."""
    bounded = where(x > 88, 88, where(x < -87, -87, x))
    shifted = fma(bounded, LOG2_E, ROUNDER)
    power = shifted - ROUNDER
    r = fma(power, -LN2_LOW, fma(power, -LN2_HIGH, bounded))
    series = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 1 / 2), r, 1), r, 1)
    return where(x < -87, 0, series * reinterpret((reinterpret(shifted) << 23) + ONE_BITS))


@inline
def exp2(x: Vector) -> Vector:
    """2**x for x of at most 0, and 0 from -127 down. It takes half the instructions of `exp`."""
    bounded = larger(floats(-127), x)
    shifted = bounded + (ROUNDER + 127)
    r = bounded - (shifted - (ROUNDER + 127))
    series = fma(fma(fma(r, LN2**6 / 720, LN2**5 / 120), r, LN2**4 / 24), r, LN2**3 / 6)
    return fma(fma(fma(series, r, LN2**2 / 2), r, LN2), r, 1) * reinterpret(reinterpret(shifted) << 23)


@inline
def log(x: Vector) -> Vector:
    """For positive normal numbers. With x = m * 2**power and m near 1, log(m) = 2 * atanh((m - 1) / (m + 1))."""
    bits = reinterpret(x) + (ONE_BITS - SQRT_HALF_BITS)
    power = floats(bits >> 23) - 127
    m = reinterpret((bits & 0x7FFFFF) + SQRT_HALF_BITS)
    s = (m - 1) / (m + 1)
    square = s * s
    series = fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3) * square
    return fma(power, LN2_HIGH, fma(power, LN2_LOW, fma(series, s, s + s)))


@inline
def log1p(x: Vector) -> Vector:
    rounded = x + 1
    return log(rounded) + (x - (rounded - 1)) / rounded


@inline
def larger(a: Vector, b: Vector) -> Vector:
    """`b` where either is NaN."""
    return where(a > b, a, b)
