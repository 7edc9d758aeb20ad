"""Which instructions the kernels use on this processor, and the check at start-up that those do as expected."""

import functools
from typing import Any

import torch
from numba import types
from numba.extending import intrinsic

from engine.errors import DegasError
from engine.kernels.cpu.pair_dot import pair_dot
from engine.kernels.cpu.pointers import Pointer, load, store
from engine.kernels.cpu.quantized.dots import emit_dot
from engine.kernels.cpu.tape import run_now
from engine.kernels.cpu.target import PROCESSOR, TARGET
from engine.kernels.cpu.vectors import FLOATS, LANES, WORDS

_CHECKED = 16 * LANES  # words


def variant_name() -> str:
    if TARGET.x86:
        vectors = {16: "avx512", 8: "avx" if TARGET.byte_dot == "portable" else "avx2", 4: "sse"}[TARGET.register_lanes]
    else:
        vectors = "neon" if TARGET.converts_float16 else "portable"
    dots = [TARGET.byte_dot] * (TARGET.byte_dot in ("vnni", "sdot")) + ["bf16"] * TARGET.bfloat16_dot
    return "+".join([vectors, *dots])


@functools.cache
def check_dots() -> None:
    """Raises a DegasError. The floats are small whole numbers, whose sums are exact however a processor rounds."""
    draw = torch.Generator().manual_seed(0)
    integers = torch.randint(-(2**31), 2**31, (3, _CHECKED), dtype=torch.int32, generator=draw)
    pairs = torch.randint(-200, 200, (2, 2 * _CHECKED), generator=draw).bfloat16()
    sums = torch.randint(-9999, 9999, (_CHECKED,), generator=draw).float()
    of_bytes, of_pairs = torch.empty(2, _CHECKED, dtype=torch.int32), torch.empty(2, _CHECKED)
    run_now(_both_ways, *integers, of_bytes, *pairs.view(torch.int32), sums, of_pairs)
    for what, (native, portable) in {"bytes": of_bytes, "bfloat16": of_pairs}.items():
        if not native.equal(portable):
            raise DegasError(
                f"the dot product of {what} is wrong in the {variant_name()} kernels for {PROCESSOR}; "
                "start with --kernels reference, which is slow, and please report this"
            )


def _both_ways(
    counts: Pointer,
    codes: Pointer,
    x: Pointer,
    of_bytes: Pointer,
    left: Pointer,
    right: Pointer,
    sums: Pointer,
    of_pairs: Pointer,
) -> None:
    for at in range(0, _CHECKED, LANES):
        integers = _byte_dots(load(counts + at, LANES), load(codes + at, LANES), load(x + at, LANES))
        reals = _pair_dots(load(left + at, LANES), load(right + at, LANES), load(sums + at, LANES))
        for way in range(2):
            store(of_bytes + (way * _CHECKED + at), LANES, integers[way])
            store(of_pairs + (way * _CHECKED + at), LANES, reals[way])


@intrinsic
def _byte_dots(typing: Any, sums: Any, codes: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (sums, codes, x), ways = values, (TARGET.byte_dot != "portable", False)
        results = [emit_dot(builder, TARGET.byte_dot, sums, codes, x, native) for native in ways]
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(WORDS, 2)(WORDS, WORDS, WORDS), emit


@intrinsic
def _pair_dots(typing: Any, left: Any, right: Any, sums: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right, sums = values
        results = [pair_dot(builder, left, right, sums, native) for native in (TARGET.bfloat16_dot, False)]
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(FLOATS, 2)(WORDS, WORDS, FLOATS), emit
