"""The sampler's first pass: one tile of one line of logits becomes scores, and a few figures about them."""

import triton
import triton.language as tl

from engine.kernels.triton.columns import (
    BAN_IDS,
    BANNED,
    BANNED_UNTIL,
    BIAS_IDS,
    BIAS_VALUES,
    DRAW,
    DRAW_ACTION,
    DRAW_DRAFT,
    DRAW_MASK,
    DRAW_POSITION,
    DRAW_ROW,
    FREQUENCY,
    IN_PROMPT,
    LOGPROBS,
    MAX_BANS,
    MAX_BIASES,
    MAX_LOGPROBS,
    NO_DRAFT,
    NO_MASK,
    NOTHING,
    NUM_BANS,
    NUM_BIASES,
    PENALISED,
    PRESENCE,
    REPETITION,
    SAMPLE,
    TEMPERATURE,
)
from engine.kernels.triton.ranks import UNRANKED, rank

TILE = tl.constexpr(4096)  # tokens
GROUPS = tl.constexpr(32)  # in a tile; the best score of each is kept, to bound top_k
LOWEST = tl.constexpr(-3e38)


@triton.jit
def open_draw(draws: tl.tensor, live: tl.tensor, cells: tl.tensor, width: tl.tensor) -> tl.tensor:
    """This program's draw, which is the grid's second axis: its index, action, row and the position to fill."""
    index = tl.program_id(1).to(tl.int64)
    draw = draws + index * DRAW
    is_live = index < tl.load(live)
    row = cells + tl.load(draw + DRAW_ROW, is_live, 0).to(tl.int64) * width
    return index, tl.load(draw + DRAW_ACTION, is_live, NOTHING), row, tl.load(draw + DRAW_POSITION)


@triton.jit
def load_float(cell: tl.tensor) -> tl.tensor:
    return tl.load(cell).to(tl.float32, bitcast=True)


@triton.jit
def _spread(line: tl.tensor, ids: tl.tensor, values: tl.tensor, listed: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """This tile with `values` at `ids` and 0 elsewhere. Threads hand them over through the tile's part of `line`."""
    tokens = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(line + tokens, 0.0, tokens < VOCAB)
    tl.debug_barrier()
    tl.store(line + ids, values, listed & (ids // TILE == tl.program_id(0)))
    tl.debug_barrier()
    spread = tl.load(line + tokens, tokens < VOCAB, 0.0)
    tl.debug_barrier()
    return spread


@triton.jit
def _adjusted(
    scores: tl.tensor, tokens: tl.tensor, row: tl.tensor, counts_column: tl.tensor, position: tl.tensor,
    line: tl.tensor, draws: tl.tensor, VOCAB: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    num_biases, num_bans = tl.load(row + NUM_BIASES), tl.load(row + NUM_BANS)
    penalised, banned_until = tl.load(row + PENALISED), tl.load(row + BANNED_UNTIL)
    if num_biases > 0:
        biases = tl.arange(0, MAX_BIASES)
        values = load_float(row + BIAS_VALUES + biases)
        scores += _spread(line, tl.load(row + BIAS_IDS + biases), values, biases < num_biases, VOCAB)
    if penalised != 0:
        counts = tl.load(row + counts_column + tokens, tokens < VOCAB, 0)
        earlier = tl.program_id(1) - 1
        draft = tl.load(draws + earlier * DRAW + DRAW_DRAFT, earlier >= 0, NO_DRAFT)
        while draft != NO_DRAFT:
            counts += (tokens == draft).to(tl.int32)
            earlier -= 1
            draft = tl.load(draws + earlier * DRAW + DRAW_DRAFT, earlier >= 0, NO_DRAFT)
        repetition = load_float(row + REPETITION)
        scores = tl.where(counts == 0, scores, tl.where(scores > 0, tl.div_rn(scores, repetition), scores * repetition))
        uses = (counts & (IN_PROMPT - 1)).to(tl.float32)
        scores -= load_float(row + FREQUENCY) * uses + tl.where(uses > 0, load_float(row + PRESENCE), 0.0)
    if (num_bans > 0) & (position < banned_until):
        bans = tl.arange(0, MAX_BANS)
        scores = tl.where(_spread(line, tl.load(row + BAN_IDS + bans), 1.0, bans < num_bans, VOCAB) > 0, BANNED, scores)
    # No NaN gets past here, so every later search ends, and ends on a token that the mask allows.
    return tl.where(scores == scores, scores, BANNED)


@triton.jit
def score(
    draws: tl.tensor, live: tl.tensor, cells: tl.tensor, width: tl.tensor, counts_column: tl.tensor,
    logits: tl.tensor, masks: tl.tensor, scores: tl.tensor, bests: tl.tensor, group_bests: tl.tensor,
    log_sums: tl.tensor, likeliest: tl.tensor, VOCAB: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    index, action, row, position = open_draw(draws, live, cells, width)
    if action == NOTHING:
        return
    tile = index * TILES + tl.program_id(0)
    tokens = tl.program_id(0) * TILE + tl.arange(0, TILE)
    real = tokens < VOCAB
    raw = tl.load(logits + index * VOCAB + tokens, real, -float("inf")).to(tl.float32)

    top = tl.load(row + LOGPROBS)
    if top >= 0:
        peak = tl.maximum(tl.max(raw), LOWEST)
        tl.store(log_sums + tile, peak + tl.log(tl.sum(tl.exp(raw - peak))))
        ranks = rank(raw, tokens, real)
        for place in range(top):
            best = tl.max(ranks)
            tl.store(likeliest + tile * MAX_LOGPROBS + place, best)
            ranks = tl.where(ranks == best, UNRANKED, ranks)

    if action == SAMPLE:
        line = scores + index * VOCAB
        adjusted = _adjusted(raw, tokens, row, counts_column, position, line, draws, VOCAB)
        mask = tl.load(draws + index * DRAW + DRAW_MASK)
        if mask != NO_MASK:
            words = tl.load(masks + mask * ((VOCAB + 31) // 32) + tokens // 32, real, 0)
            adjusted = tl.where((words >> (tokens % 32)) & 1 == 1, adjusted, -float("inf"))
        tl.store(bests + tile, tl.max(rank(adjusted, tokens, real)))
        if load_float(row + TEMPERATURE) != 0:
            tl.store(line + tokens, adjusted, real)
            groups = tl.max(tl.reshape(adjusted, (GROUPS, TILE // GROUPS)), 1)
            tl.store(group_bests + tile * GROUPS + tl.arange(0, GROUPS), groups)
