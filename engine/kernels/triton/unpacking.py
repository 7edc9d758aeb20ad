"""From `Tiles` to weights in registers.

At an H100's bandwidth, 4-bit weights leave under five instructions each, and half as many on integers. So nothing is
converted: a code's bits are put into a float's, and each instruction works on two words, which only PTX can ask for.

Triton keeps all this in registers only if each operand comes from loads and constants alone. A scalar or a range among
them sends the weights through shared memory instead, so the one shift that varies comes out of a load that is masked.
"""

import triton
import triton.language as tl

from engine.kernels.quantized import TABLES
from engine.kernels.triton import tiles

WIDTH, CHUNK = tl.constexpr(tiles.WIDTH), tl.constexpr(tiles.CHUNK)

_TABLE = [
    hex(int.from_bytes(bytes(int(level) & 255 for level in TABLES["nonlinear"][first : first + 4]), "little"))
    for first in range(0, 16, 4)
]
# prmt picks four bytes out of eight by the four codes of a word. A code's top bit then picks the half of the table.
_LOOK_UP = tl.constexpr(f"""{{
    .reg .b32 index, half, lower, upper, one, other;
    and.b32 index, $2, 0x77777777;
    shr.u32 half, $2, 1;
    lop3.b32 half, half, 0x44444444, 0x32103210, 0x6A;
    prmt.b32 lower, {_TABLE[0]}, {_TABLE[1]}, index;
    prmt.b32 upper, {_TABLE[2]}, {_TABLE[3]}, index;
    prmt.b32 one, lower, upper, half;
    shr.u32 index, index, 16;
    shr.u32 half, half, 16;
    prmt.b32 lower, {_TABLE[0]}, {_TABLE[1]}, index;
    prmt.b32 upper, {_TABLE[2]}, {_TABLE[3]}, index;
    prmt.b32 other, lower, upper, half;
    prmt.b32 $0, one, other, 0x5410;
    prmt.b32 $1, one, other, 0x7632;
}}""")


@triton.jit
def _field(words: tl.tensor, shift: tl.tensor, MASK: tl.constexpr, rest: tl.tensor) -> tl.tensor:
    """(words >> shift & MASK) ^ rest. A negative shift is to the left. MASK must drop the bits that come in."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 moved; shf.r.wrap.b32 moved, $1, $1, $2; lop3.b32 $0, moved, $3, $4, 0x6A; }",
        "=r,r,r,r,r", [words, tl.cast(shift & 31, tl.uint16), tl.cast(MASK, tl.uint16), tl.cast(rest, tl.uint16)],
        tl.uint16, True, 2,
    )  # fmt: skip


@triton.jit
def _float(words: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """A code of e4m3 or e2m1. Its exponent and mantissa go where HALF's meet, and a product mends the bias."""
    MANTISSA: tl.constexpr = 3 if BITS == 8 else 1
    BIAS: tl.constexpr = 7 if BITS == 8 else 1
    LOWEST: tl.constexpr = (7 if tl.bfloat16 == HALF else 10) - MANTISSA
    sign = _field(words, SHIFT + BITS - 16, 0x8000, 0)
    small = _field(words, SHIFT - LOWEST, (2 ** (BITS - 1) - 1) << LOWEST, sign).to(HALF, bitcast=True)
    return small * tl.full((), 2.0 ** ((127 if tl.bfloat16 == HALF else 15) - BIAS), HALF)


@triton.jit
def _levels(
    first: tl.tensor, second: tl.tensor,
    PART: tl.constexpr, BITS: tl.constexpr, LEVELS: tl.constexpr, HALF: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Exact, in 16 bits. `second` is the chunk's other tile for codes of 8 bits, or else that of the high plane."""
    # From this float on, the last bit of the mantissa is worth 1.
    BASE: tl.constexpr = 128 if tl.bfloat16 == HALF else 1024
    BASE_BITS: tl.constexpr = 0x4300 if tl.bfloat16 == HALF else 0x6400
    if BITS == 8:
        words = first if PART < 2 else second
        if LEVELS == "e4m3":
            levels = _float(words, PART % 2 * 8, 8, HALF)
        elif tl.bfloat16 == HALF:  # its mantissa has 7 bits. The sign, in the exponent, doubles what is taken away.
            rest, sign = _field(words, PART % 2 * 8, 0x7F, BASE_BITS), _field(words, PART % 2 * 8, 0x80, BASE_BITS)
            levels = rest.to(HALF, bitcast=True) - sign.to(HALF, bitcast=True)
        else:
            levels = _field(words, PART % 2 * 8, 0xFF, BASE_BITS + 128).to(HALF, bitcast=True) - (BASE + 128)
    elif LEVELS == "e2m1":
        levels = _float(first, PART * 4, 4, HALF)
    else:
        LOW: tl.constexpr = 4 if BITS >= 4 else 2
        codes = _field(first, PART * LOW, 2**LOW - 1, BASE_BITS)
        if BITS > LOW:
            codes = _field(second, PART * (BITS - LOW) - LOW, 2**BITS - 2**LOW, codes)
        levels = codes.to(HALF, bitcast=True) - (BASE + 2 ** (BITS - 1))
    return levels


@triton.jit
def factor(factors: tl.tensor, padded: tl.tensor, lines: tl.tensor, pair: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """One of a pair. Both are read, since Triton prefetches nothing of under four bytes."""
    at = pair * padded + lines
    if factors.dtype.element_ty == tl.float32:
        value = tl.load(factors + 2 * at + WHICH)
    else:
        both = tl.load(factors.to(tl.pointer_type(tl.uint32)) + at)
        value = (both >> 16 * WHICH).to(tl.uint16).to(factors.dtype.element_ty, bitcast=True)
    return value


@triton.jit
def _part_factor(
    factors: tl.tensor, padded: tl.tensor, lines: tl.tensor, first_pair: tl.tensor,
    INDEX: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if GROUP >= WIDTH:
        value = factor(factors, padded, lines, first_pair + INDEX // 2, INDEX % 2)
    else:
        halves = factor(factors, padded, lines, 2 * (first_pair + INDEX // 2) + tl.arange(0, 2)[None, :], INDEX % 2)
        value = tl.reshape(tl.broadcast_to(halves[:, :, None], (lines.shape[0], 2, GROUP)), (lines.shape[0], WIDTH))
    return value


@triton.jit
def _tile(plane: tl.tensor, padded: tl.tensor, lines: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return tl.load(plane + tl.cast(tile, tl.int64) * padded * WIDTH + (lines * WIDTH + tl.arange(0, WIDTH)[None, :]))


@triton.jit
def _shared_tile(
    plane: tl.tensor, padded: tl.tensor, lines: tl.tensor, chunk: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """Of a plane whose tiles hold several chunks, with this one's bits moved to the bottom."""
    never = tl.full((1, 1), 0, tl.int32) > padded
    shift = tl.load(plane + tl.zeros((1, 1), tl.int32), never, tl.cast(chunk * 4 * BITS % 16, tl.int16))
    return _field(_tile(plane, padded, lines, chunk * BITS // 4), shift, 0xFF, 0)


@triton.jit
def chunk_of(
    low: tl.tensor, high: tl.tensor, factors: tl.tensor, padded: tl.tensor, lines: tl.tensor, chunk: tl.tensor,
    BITS: tl.constexpr, LEVELS: tl.constexpr, GROUP: tl.constexpr, OFFSETS: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The four parts, each [lines, WIDTH], without the line scales. `lines` is a column."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    if BITS == 8:
        first, second = _tile(low, padded, lines, 2 * chunk), _tile(low, padded, lines, 2 * chunk + 1)
    else:
        first = _tile(low, padded, lines, chunk) if BITS >= 4 else _shared_tile(low, padded, lines, chunk, 2)
        second = first if high is None else _shared_tile(high, padded, lines, chunk, 2 if BITS == 6 else 1)
    if LEVELS == "nonlinear":
        first, second = tl.inline_asm_elementwise(_LOOK_UP, "=r,=r,r", [first], (tl.int16, tl.int16), True, 2)

    EACH: tl.constexpr = 2 if OFFSETS else 1
    SPAN: tl.constexpr = GROUP if GROUP > WIDTH else WIDTH
    parts: tl.tuple = ()
    first_pair = chunk * ((CHUNK // SPAN * EACH + 1) // 2)
    for part in tl.static_range(CHUNK // WIDTH):
        weights = _levels(first, second, part, 8 if LEVELS == "nonlinear" else BITS, LEVELS, HALF).to(DTYPE)
        if factors is not None:
            weights *= _part_factor(factors, padded, lines, first_pair, part * WIDTH // SPAN * EACH, GROUP)
        if OFFSETS:
            weights += _part_factor(factors, padded, lines, first_pair, part * WIDTH // SPAN * EACH + 1, GROUP)
        parts += (weights,)
    return parts
