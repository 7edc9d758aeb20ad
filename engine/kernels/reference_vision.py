"""The operations that only vision models use, in plain torch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.interface import Batch, RegionScores, RowTable, Samples
from engine.protocol import layout
from engine.protocol.layout import BINS, COORDINATE_IDS, SIZE_IDS


def normalise(pixels: Tensor, out: Tensor, live: Tensor) -> None:
    n = int(live)
    out[:n] = functional.pad(pixels[:n].float() / 127.5 - 1, (0, out.shape[1] - pixels.shape[1]))


def layer_norm(
    x: Tensor, updates: tuple[Tensor, ...], weight: Tensor, bias: Tensor, eps: float, out: Tensor, live: Tensor
) -> None:
    n = int(live)
    x[:n] = sum((update[:n].float() for update in updates), x[:n].float())
    out[:n] = functional.layer_norm(x[:n].float(), weight.shape, weight.float(), bias.float(), eps)


def attend_crops(qkv: Tensor, heads: int, patches: int, out: Tensor, live: Tensor) -> None:
    if n := int(live):
        queries, keys, values = qkv[:n].float().view(n // patches, patches, 3, heads, -1).permute(2, 0, 3, 1, 4)
        out[:n] = functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).reshape(n, -1)


def average(source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None:
    n = int(live)
    used = indices[:n] >= 0
    total = torch.zeros(out[:n].shape, device=out.device)
    for column, listed in zip(indices[:n].T, used.T, strict=True):
        total[listed] += source[column[listed].long()].float()
    out[:n] = total / used.sum(1, keepdim=True)


def scatter(source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None:
    n = int(live)
    out[indices[:n].long()] = source[:n]


def fourier(ids: Tensor, coordinate_speeds: Tensor, size_speeds: Tensor, out: Tensor, live: Tensor) -> None:
    n = int(live)
    ids = ids[:n, None]
    is_size = ids >= SIZE_IDS
    is_coordinate = (ids >= COORDINATE_IDS) & ~is_size
    sizes = torch.exp2(torch.cat([ids // BINS % BINS, ids % BINS], dim=1) * (10 / (BINS - 1)) - 10)
    parts = []
    for values, speeds, kept in [(ids % BINS / BINS, coordinate_speeds, is_coordinate), (sizes, size_speeds, is_size)]:
        angles = 2 * math.pi * (values[:, :, None] * speeds).sum(1)
        parts += [angles.cos() * kept, angles.sin() * kept]
    waves = torch.cat([*parts, is_coordinate, is_size], dim=1)
    out[:n] = functional.pad(waves, (0, out.shape[1] - waves.shape[1]))


def locate(scores: RegionScores, automata: Tensor, rows: RowTable, batch: Batch, out: Samples) -> None:
    for index, (row, _, action, _, _) in enumerate(batch.draws[: int(batch.live_logits)].tolist()):
        cells = rows.cells[row]
        if action != layout.SAMPLE or not cells[layout.LOCATES]:
            continue
        token = int(out.tokens[index])
        if state := int(cells[layout.STATE]):
            token, state, other, other_state = automata[state].tolist()
            score, other_score = scores.logits[index, token], scores.logits[index, other]
            if other_score > score or (other_score == score and other < token):
                token, state = other, other_state
        if token == scores.coordinate_token:
            token = COORDINATE_IDS + int(scores.coordinates[index].argmax())
        elif token == scores.size_token:
            across, down = scores.sizes[index].view(2, BINS).argmax(1).tolist()
            token = SIZE_IDS + across * BINS + down
        out.tokens[index], out.states[index] = token, state
