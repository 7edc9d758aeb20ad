"""The sampler, one draw at a time. Its reference fixes the order of the features and the rule for ties."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from engine.kernels.arguments import Batch, RowTable, Samples
from engine.kernels.op import Case, Op, Timing
from engine.kernels.operands import Operands, TimingShapes, junk_rows, junk_samples
from engine.kernels.ops.inputs import prepared
from engine.kernels.ops.noise import gumbel
from engine.protocol import layout
from engine.protocol.spec import ModelSpec


def _sample(logits: Tensor, masks: Tensor, rows: RowTable, batch: Batch, out: Samples) -> None:
    """Carry out each draw, and change no row. logits is [logits, vocab], masks int32 [lines, mask_words].

    Penalties count the drafts of the entry's earlier draws as part of the reply.
    """
    following: list[int] = []
    for index, (row, position, action, mask, draft) in enumerate(batch.draws[: int(batch.live_logits)].tolist()):
        drafts, following = following, [] if draft == layout.NO_DRAFT else [*following, draft]
        if action == layout.NOTHING:
            continue
        cells, token = rows.cells[row], action
        raw = logits[index].float()
        if action == layout.SAMPLE:
            counts = cells[rows.counts_column :][: len(raw)].clone()
            for earlier in drafts:
                counts[earlier : earlier + 1] += 1
            scores = _adjusted(raw, cells, counts, position)
            if mask != layout.NO_MASK:
                scores = scores.where(_allowed(masks[mask], len(raw)), -torch.inf)
            token = _choose(scores, cells, position)
        out.tokens[index] = token
        if (top := int(cells[layout.LOGPROBS])) >= 0:
            _report(raw, token, top, out.logprobs[index])


def _adjusted(raw: Tensor, cells: Tensor, counts: Tensor, position: int) -> Tensor:
    """Biases, then penalties, then bans."""
    floats = cells.view(torch.float32)
    scores = raw.clone()
    biases = int(cells[layout.NUM_BIASES])
    scores[cells[layout.BIAS_IDS :][:biases].long()] += floats[layout.BIAS_VALUES :][:biases]
    if cells[layout.PENALISED]:
        repetition = floats[layout.REPETITION]
        scores = scores.where(counts == 0, torch.where(scores > 0, scores / repetition, scores * repetition))
        uses = counts & (layout.IN_PROMPT - 1)
        scores -= floats[layout.FREQUENCY] * uses + floats[layout.PRESENCE] * (uses > 0)
    if position < cells[layout.BANNED_UNTIL]:
        scores[cells[layout.BAN_IDS :][: int(cells[layout.NUM_BANS])].long()] = layout.BANNED
    return scores


def _allowed(mask: Tensor, vocab: int) -> Tensor:
    tokens = torch.arange(vocab, device=mask.device)
    return (mask[tokens // 32] >> (tokens % 32)) & 1 == 1


def _choose(scores: Tensor, cells: Tensor, position: int) -> int:
    """Temperature, min_p, top_k, then top_p over what is left. A token that ties with a kept one is kept.

    Among equal best scores the lowest id wins. Whatever the logits hold, the id is within the vocabulary.
    """
    floats = cells.view(torch.float32)
    if floats[layout.TEMPERATURE] == 0:
        return int(scores.argmax())
    scores = (scores - scores.max()) / floats[layout.TEMPERATURE]
    scores = scores.where(scores >= floats[layout.MIN_P].log(), -torch.inf)
    if 0 < (top_k := int(cells[layout.TOP_K])) < len(scores):
        scores = scores.where(scores >= scores.topk(top_k).values[-1], -torch.inf)
    if floats[layout.TOP_P] < 1:
        ranked = scores.sort(descending=True).values
        short = int((ranked.double().softmax(0).cumsum(0) < floats[layout.TOP_P]).sum())
        scores = scores.where(scores >= ranked[min(short, len(ranked) - 1)], -torch.inf)
    tokens = torch.arange(len(scores), device=scores.device)
    noise = gumbel(int(cells[layout.SEED_LOW]), int(cells[layout.SEED_HIGH]), position, tokens)
    return int((scores + noise).argmax())


def _report(raw: Tensor, token: int, top: int, out: Tensor) -> None:
    """Logprobs are the model's own, before any setting or mask. Equal ones go by rising id."""
    best = raw.argsort(descending=True, stable=True)[:top]
    tokens = torch.cat([best.new_tensor([token]), best])
    out[: len(tokens), 0] = tokens
    out[: len(tokens), 1] = raw.log_softmax(0)[tokens].view(torch.int32)


@dataclass(frozen=True)
class Draw:
    """One draw of a case, and its row. A setting is written as a float if it is one."""

    settings: Mapping[int, float] = field(default_factory=dict)
    biases: Mapping[int, float] = field(default_factory=dict)
    bans: Sequence[int] = ()
    counts: Mapping[int, int] = field(default_factory=dict)
    allowed: Sequence[int] | None = None
    action: int = layout.SAMPLE
    row: int | None = None  # an earlier draw whose row this one shares
    draft: int = layout.NO_DRAFT


def _cases(spec: ModelSpec, make: Operands) -> Iterator[Case]:
    # Rounding decides about one draw in a million, between all but equal tokens. A fault shows on new logits too.
    yield replace(_every_feature(make, spec.vocab), retry=partial(_every_feature, make, spec.vocab))


def _every_feature(make: Operands, vocab: int) -> Case:
    logits = 2 * make.normal(14, vocab)
    logits[10:13] = logits[10].clone()
    best = logits.argmax(1).tolist()
    warm = {layout.TEMPERATURE: 1.5}
    penalties = {layout.PENALISED: 1, layout.PRESENCE: 1.0, layout.FREQUENCY: 1.0, layout.REPETITION: 1.5}
    draws = [
        Draw({layout.LOGPROBS: 3}),
        Draw(warm),
        Draw(warm | {layout.TOP_K: 20, layout.TOP_P: 0.8}),
        Draw(warm | {layout.TOP_P: 0.1}),
        Draw({layout.TEMPERATURE: 5.0, layout.MIN_P: 0.8}),
        Draw(penalties, counts={best[5]: layout.IN_PROMPT + 2}),
        Draw({layout.BANNED_UNTIL: 100}, biases={vocab - 1: 50.0, 0: 60.0}, bans=[0]),
        Draw(warm, allowed=range(1, vocab, max(vocab // 5, 1))),
        Draw({layout.TEMPERATURE: 5.0, layout.TOP_K: 3}),
        Draw({layout.LOGPROBS: 0}, action=vocab // 2),
        Draw(penalties, draft=best[10]),
        Draw(row=10, draft=layout.SIZE_IDS),
        Draw(row=10),
    ]
    return sample_case(make, logits, draws)


def sample_case(make: Operands, logits: Tensor, draws: Sequence[Draw]) -> Case:
    """Lines of logits beyond the draws are padding."""
    lines, vocab = logits.shape
    rows, out = junk_rows(lines, layout.PAGE_TOKENS, vocab), junk_samples(lines, lines)
    runs = [(index if draw.row is None else draw.row, 5 + index, 1) for index, draw in enumerate(draws)]
    batch = prepared(runs, rows, lines, lines)
    allowed = torch.zeros(lines, layout.mask_words(vocab) * 32, dtype=torch.int64)
    for index, draw in enumerate(draws):
        _fill_row(make, rows.cells[index], rows.counts_column, draw)
        batch.draws[index, layout.DRAW_ACTION], batch.draws[index, layout.DRAW_MASK] = draw.action, layout.NO_MASK
        batch.draws[index, layout.DRAW_DRAFT] = draw.draft
        if draw.allowed is not None:
            batch.draws[index, layout.DRAW_MASK] = line = lines - 1 - index
            allowed[line, list(draw.allowed)] = 1
    masks = (allowed.view(lines, -1, 32) << torch.arange(32)).sum(2).int()
    results = {"the tokens": out.tokens, "the row table": rows.cells, "the logprobs' tokens": out.logprobs[..., 0]}
    results["the logprobs"] = out.logprobs.view(torch.float32)[..., 1]
    return Case(sample.call, (logits.to(make.dtype), masks, rows, batch, out), results, 1e-3)


def _fill_row(make: Operands, cells: Tensor, counts_column: int, draw: Draw) -> None:
    cells[: layout.SETTINGS] = cells[counts_column:] = 0
    cells[layout.SEED_LOW : layout.SEED_HIGH + 1].random_(-(2**31), 2**31, generator=make.generator)
    # Lists hold real tokens past their ends, as they do when a row is used again.
    cells[layout.BIAS_IDS : layout.BIAS_VALUES] = cells[layout.BAN_IDS : layout.PAGES] = 0
    written: dict[int, float] = {layout.TOP_P: 1.0, layout.REPETITION: 1.0, layout.LOGPROBS: -1}
    written |= {layout.NUM_BIASES: len(draw.biases), layout.NUM_BANS: len(draw.bans), **draw.settings}
    written |= dict(enumerate(draw.biases, layout.BIAS_IDS)) | dict(enumerate(draw.bans, layout.BAN_IDS))
    written |= dict(enumerate(map(float, draw.biases.values()), layout.BIAS_VALUES))
    written |= {counts_column + token: count for token, count in draw.counts.items()}
    for column, value in written.items():
        (cells.view(torch.float32) if isinstance(value, float) else cells)[column] = value


def _timings(work: TimingShapes) -> Iterator[Timing]:
    """Random weights give flat logits, which are top-p's worst case. A trained model's fall off as a power."""
    warm = {layout.TEMPERATURE: 0.7, layout.TOP_P: 0.9}
    for rows in (1, work.rows):
        flat = work.noise(rows, work.llama.vocab)
        peaked = (-1.5 * (1 + flat.argsort(1)).log()).to(flat.dtype)
        for kind, logits, settings, rivals in [
            ("greedy", flat, {}, {"argmax": partial(torch.argmax, flat, 1)}),
            ("top-p, peaked", peaked, warm, {"sort": partial(_rival, peaked, *warm.values())}),
            ("top-p, flat", flat, warm, {"sort": partial(_rival, flat, *warm.values())}),
        ]:
            case = sample_case(Operands(flat.dtype), logits, [Draw(settings)] * rows)
            yield Timing(f"{rows} x {work.llama.vocab}, {kind}", case.arguments, logits.nbytes, rivals)


def _rival(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    ranked, tokens = (logits.float() / temperature).softmax(1).sort(dim=1, descending=True)
    kept = ranked.masked_fill(ranked.cumsum(1) - ranked >= top_p, 0)
    return tokens.gather(1, (kept / torch.empty_like(kept).exponential_()).argmax(1, keepdim=True))


sample = Op("sample", _sample, _cases, _timings)
