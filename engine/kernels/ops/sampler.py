"""The reference sampler, one draw at a time. It fixes the order of the features and the rule for ties."""

import torch
from torch import Tensor

from engine.kernels.interface import Batch, RowTable, Samples
from engine.kernels.ops.noise import gumbel
from engine.protocol import layout


def sample(logits: Tensor, masks: Tensor, rows: RowTable, batch: Batch, out: Samples) -> None:
    for index, (row, position, action, mask, _) in enumerate(batch.draws[: int(batch.live_logits)].tolist()):
        if action == layout.NOTHING:
            continue
        cells, token = rows.cells[row], action
        raw = logits[index].float()
        if action == layout.SAMPLE:
            counts = cells[rows.counts_column :][: len(raw)]
            scores = _adjusted(raw, cells, counts, position)
            if mask != layout.NO_MASK:
                scores = scores.where(_allowed(masks[mask], len(raw)), -torch.inf)
            token = _choose(scores, cells, position)
        out.tokens[index] = token
        if (top := int(cells[layout.LOGPROBS])) >= 0:
            _report(raw, token, top, out.logprobs[index])


def advance(out: Samples, rows: RowTable, batch: Batch) -> None:
    draws = batch.draws[: int(batch.live_logits)].tolist()
    for entry, first in enumerate(batch.entries[: int(batch.live_entries), layout.LOGITS_OFFSET].tolist()):
        out.counts[entry] = 0
        for line, (row, position, action, _, draft) in enumerate(draws[first:], first):
            if action != layout.SAMPLE:
                break
            cells, token = rows.cells[row], int(out.tokens[line])
            cells[layout.LAST_TOKEN], cells[layout.LENGTH] = token, position
            if cells[layout.LOCATES]:
                cells[layout.STATE] = out.states[line]
            elif cells[layout.PENALISED]:  # a coordinate has no count
                cells[rows.counts_column + token] += 1
            out.counts[entry] += 1
            if token != draft:
                break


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
