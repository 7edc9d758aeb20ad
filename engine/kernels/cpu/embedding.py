"""Tokens' lines of a packed weight. A line is one column in each chunk of its block."""

from torch import Tensor

from engine.kernels.cpu.expansion import expand_chunk
from engine.kernels.cpu.matrices import CHUNK, COLUMNS, DEPTH, PLANE_WORDS
from engine.kernels.cpu.pointers import Pointer, as_words, pointer_like
from engine.kernels.cpu.tape import Calls, KernelCall
from engine.kernels.cpu.tile import interleaved, place
from engine.kernels.interface import Matrix


def embed(weight: Matrix, ids: Tensor, out: Tensor, live: Tensor) -> Calls:
    arguments = weight.stored, weight.patches, weight.patch_starts, ids, out, weight.inputs, weight.outputs
    yield KernelCall(_embed, arguments, live, len(out), scratch=CHUNK)


def _embed(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    stored: Pointer,
    patches: Pointer,
    patch_starts: Pointer,
    ids: Pointer,
    out: Pointer,
    inputs: int,
    outputs: int,
) -> None:
    deep = (inputs + DEPTH - 1) // DEPTH
    apart = (outputs + COLUMNS - 1) // COLUMNS * deep * PLANE_WORDS
    for line in range(first, last):
        token = ids[line]
        for index in range(deep if 0 <= token < outputs else 0):
            chunk = token // COLUMNS * deep + index
            weights = stored + chunk * CHUNK
            if interleaved(stored) and bool(patch_starts):
                weights = pointer_like(stored, scratch)
                expand_chunk(as_words(stored), apart, patches, patch_starts, chunk, weights, 0)
            for depth in range(min(DEPTH, inputs - index * DEPTH)):
                out[line * inputs + index * DEPTH + depth] = weights[place(weights, COLUMNS, depth, token % COLUMNS)]
