"""The sampler: `engine.kernels.ops.sampler` in six launches, whatever the draws ask for.

Each program reads its row's settings and leaves at once if they do not need it, so one graph serves all requests.
A greedy draw takes part in the first launch and the last; one without filters searches for no cut-off.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.interface import Batch, RowTable, Samples
from engine.kernels.triton.columns import (
    LOGPROBS,
    MAX_LOGPROBS,
    NOTHING,
    SAMPLE,
    SEED_HIGH,
    SEED_LOW,
)
from engine.kernels.triton.cutoff import CUTOFF, LIMITS, PEAK, TALLIES, bound, is_random, scaled, search, shortlist
from engine.kernels.triton.noise import gumbel
from engine.kernels.triton.overlap import early, follow
from engine.kernels.triton.ranks import UNRANKED, rank, score_of, token_of
from engine.kernels.triton.scores import GROUPS, TILE, open_draw, score

PADDED_LOGPROBS = tl.constexpr(triton.next_power_of_2(MAX_LOGPROBS.value))


def sample(logits: Tensor, masks: Tensor, rows: RowTable, batch: Batch, out: Samples) -> None:
    lines, vocab = len(batch.draws), logits.shape[1]
    tiles = triton.cdiv(vocab, TILE.value)
    sizes = (vocab, tiles, triton.next_power_of_2(tiles))

    def scratch(dtype: torch.dtype, width: int) -> Tensor:
        return logits.new_empty((lines, width), dtype=dtype)

    scores, shortlists = scratch(torch.float32, vocab), scratch(torch.float32, vocab)
    bests = scratch(
        torch.int64, tiles
    )  # each tile's best rank: by score, then with the noise unless the draw is greedy
    group_bests = scratch(torch.float32, tiles * GROUPS.value)
    limits, tallies = scratch(torch.float32, LIMITS.value), scratch(torch.int64, TALLIES.value)
    log_sums, likeliest = scratch(torch.float32, tiles), scratch(torch.int64, tiles * MAX_LOGPROBS.value)

    step = (batch.draws, batch.live_logits, rows.cells, rows.cells.shape[1])
    by_tile, by_line = (tiles, lines), (1, lines)
    score[by_tile](
        *step, rows.counts_column, logits, masks, scores, bests, group_bests, log_sums, likeliest, vocab, tiles,
        num_warps=8,
    )  # fmt: skip
    bound[by_line](*step, bests, group_bests, limits, tallies, *sizes)
    shortlist[by_tile](*step, scores, limits, tallies, shortlists, vocab, num_warps=8)
    search[by_line](*step, limits, tallies, shortlists, vocab, num_warps=16)
    _draw[by_tile](*step, scores, limits, bests, vocab, tiles, num_warps=8)
    _choose[by_line](*step, logits, bests, log_sums, likeliest, out.tokens, out.logprobs, *sizes)


@early
@triton.jit
def _draw(
    draws: tl.tensor, live: tl.tensor, cells: tl.tensor, width: tl.tensor,
    scores: tl.tensor, limits: tl.tensor, bests: tl.tensor, VOCAB: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    index, action, row, position = open_draw(draws, live, cells, width)
    if not is_random(action, row):
        return
    best = bests + index * TILES + tl.program_id(0)
    peak, cutoff = tl.load(limits + index * LIMITS + PEAK), tl.load(limits + index * LIMITS + CUTOFF)
    has_candidates = scaled(score_of(tl.load(best)), peak, row) >= cutoff
    tl.debug_barrier()  # every thread has read `best` before one overwrites it
    if has_candidates:
        tokens = tl.program_id(0) * TILE + tl.arange(0, TILE)
        real = tokens < VOCAB
        values = scaled(tl.load(scores + index * VOCAB + tokens, real, 0.0), peak, row)
        noise = gumbel(tl.load(row + SEED_LOW), tl.load(row + SEED_HIGH), position, tokens)
        tl.store(best, tl.max(rank(values + noise, tokens, real & (values >= cutoff))))
    else:
        tl.store(best, UNRANKED)


@triton.jit
def _report(pair: tl.tensor, token: tl.tensor, logprob: tl.tensor) -> None:
    tl.store(pair, token)
    tl.store(pair + 1, logprob.to(tl.int32, bitcast=True))


@early
@triton.jit
def _choose(
    draws: tl.tensor, live: tl.tensor, cells: tl.tensor, width: tl.tensor,
    logits: tl.tensor, bests: tl.tensor, log_sums: tl.tensor, likeliest: tl.tensor,
    out_tokens: tl.tensor, out_logprobs: tl.tensor,
    VOCAB: tl.constexpr, TILES: tl.constexpr, PADDED_TILES: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    index, action, row, _ = open_draw(draws, live, cells, width)
    if action == NOTHING:
        return
    tiles = index * TILES + tl.arange(0, PADDED_TILES)
    real = tl.arange(0, PADDED_TILES) < TILES
    token = action
    if action == SAMPLE:
        # The clamp never acts on sound settings. An id outside the vocabulary would end the process.
        token = tl.minimum(token_of(tl.max(tl.load(bests + tiles, real, UNRANKED))), VOCAB - 1)
    tl.store(out_tokens + index, token)

    top = tl.minimum(tl.load(row + LOGPROBS), VOCAB)
    if top >= 0:
        sums = tl.load(log_sums + tiles, real, -float("inf"))
        peak = tl.max(sums)
        log_sum = peak + tl.log(tl.sum(tl.exp(sums - peak)))
        pairs = out_logprobs + index * (2 + 2 * MAX_LOGPROBS)
        _report(pairs, token, tl.load(logits + index * VOCAB + token).to(tl.float32) - log_sum)
        places = tl.arange(0, PADDED_LOGPROBS)[None, :]
        ranks = tl.load(likeliest + tiles[:, None] * MAX_LOGPROBS + places, real[:, None] & (places < top), UNRANKED)
        for place in range(top):
            best = tl.max(ranks)
            _report(pairs + 2 + 2 * place, token_of(best), score_of(best) - log_sum)
            ranks = tl.where(ranks == best, UNRANKED, ranks)
