"""Unpacking a step's inputs. It is one task, and takes microseconds."""

from engine.kernels.cpu.pointers import Pointer
from engine.protocol import layout
from engine.protocol.layout import ENTRY, PAGE_TOKENS


def prepare(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    inputs: Pointer,
    cells: Pointer,
    row_width: int,
    counts_column: int,
    live_entries: Pointer,
    live_tokens: Pointer,
    entries: Pointer,
    last_tokens: Pointer,
    ids: Pointer,
    positions: Pointer,
    places: Pointer,
    most_entries: int,
    most_tokens: int,
) -> None:
    num_entries, num_tokens = inputs[layout.NUM_ENTRIES], inputs[layout.NUM_TOKENS]
    tokens = inputs + (layout.HEADER + num_entries * ENTRY)
    clears = tokens + num_tokens
    writes = clears + inputs[layout.NUM_CLEARS]
    for index in range(inputs[layout.NUM_CLEARS]):
        row = cells + clears[index] * row_width
        for column in range(counts_column, row_width):
            row[column] = 0
    for index in range(inputs[layout.NUM_WRITES]):
        cells[writes[2 * index]] = writes[2 * index + 1]

    live_entries[0], live_tokens[0] = num_entries, num_tokens
    for index in range(num_entries):
        entry = entries + index * ENTRY
        for column in range(ENTRY):
            entry[column] = inputs[layout.HEADER + index * ENTRY + column]
        row, offset = cells + entry[layout.ROW] * row_width, entry[layout.OFFSET]
        decodes = entry[layout.START] == layout.FROM_ROW
        if decodes:
            entry[layout.START] = row[layout.LENGTH]
        for token in range(offset, offset + entry[layout.COUNT]):
            position = entry[layout.START] + token - offset
            positions[token] = position
            ids[token] = row[layout.LAST_TOKEN] if decodes else tokens[token]
            places[token] = row[layout.PAGES + position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
        last_tokens[index] = offset + entry[layout.COUNT] - 1

    for index in range(num_entries, most_entries):
        entry = entries + index * ENTRY
        entry[layout.ROW] = entry[layout.START] = entry[layout.COUNT] = last_tokens[index] = 0
        entry[layout.OFFSET], entry[layout.ACTION], entry[layout.MASK] = num_tokens, layout.NOTHING, layout.NO_MASK
    for token in range(num_tokens, most_tokens):
        ids[token], positions[token], places[token] = 0, 0, -1
