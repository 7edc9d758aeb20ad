"""Squeezed or narrow matrices, written out again for the product to read."""

from engine.kernels.cpu import twelve_bits
from engine.kernels.cpu.compiler import inline
from engine.kernels.cpu.matrices import CHUNK, COLUMNS, PANELS, PLANE_WORDS
from engine.kernels.cpu.pointers import Pointer, as_words, load, prefetch, store
from engine.kernels.cpu.tile import interleaved, place, shrinkage
from engine.kernels.cpu.twelve_bits import GROUP
from engine.kernels.cpu.vectors import LANES, Vector, reinterpret

LEAD = 256  # the words by which prefetches lead
UPPER = 0xFFFF0000


@inline
def expand_chunk(
    planes: Pointer, apart: int, patches: Pointer, starts: Pointer, chunk: int, out: Pointer, rows: int
) -> tuple[tuple[Pointer, ...], int]:
    """Write a squeezed chunk as bfloat16 or float32. Returns the places and the reach for its product's prefetches.

    Memory should never rest, so this and the product each prefetch a share of a later chunk, by the time they take.
    """
    share = LANES * (rows + 1) // (rows + 3)  # the product's, in sixteenths
    planes += chunk * PLANE_WORDS
    later = planes + (LEAD + PLANE_WORDS // LANES * share)
    for line in range(0, CHUNK, 2 * GROUP * PANELS):
        for group in range(PANELS):
            for index in range(3):
                prefetch(later + index * apart, LANES)
            vectors = twelve_bits.expand(planes, apart)
            for index in range(4):
                pair, panel = divmod(4 * group + index, PANELS)
                _put(vectors[index], out + (line + place(out, COLUMNS, 2 * pair, panel * LANES)), COLUMNS)
            planes, later = planes + LANES, later + (LANES - share)
    for index in range(starts[chunk], starts[chunk + 1]):
        at, word = patches[2 * index], patches[2 * index + 1]
        if interleaved(out):
            as_words(out)[at] = word
        else:
            at += at // COLUMNS * COLUMNS
            out[at], out[at + COLUMNS] = reinterpret(word << 16), reinterpret(word & UPPER)
    return (later, later + apart, later + 2 * apart), 4 * PLANE_WORDS // LANES * share


@inline
def widen_lines(matrix: Pointer, lines: int, columns: int, width: int, out: Pointer, out_width: int) -> None:
    """An even number of lines, in whole vectors, with the values that a product takes them for."""
    for at in range(0, columns, LANES):
        for line in range(0, lines, 2):
            source, target = matrix + place(matrix, width, line, at), out + place(out, out_width, line, at)
            if interleaved(matrix):
                _put(load(as_words(source), columns - at), target, out_width)
            else:
                store(target, LANES, load(source, columns - at) / shrinkage(matrix))
                store(target + out_width, LANES, load(source + width, columns - at) / shrinkage(matrix))


@inline
def _put(pairs: Vector, out: Pointer, width: int) -> None:
    if interleaved(out):
        store(as_words(out), LANES, pairs)
    else:
        store(out, LANES, reinterpret(pairs << 16))
        store(out + width, LANES, reinterpret(pairs & UPPER))
