"""Every operation in plain torch: the oracle for the tuned kernels, and the way on when one of them fails.

They read sizes back from the device, so on a GPU they wait for it and cannot be captured.
"""

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels import reference_vision
from engine.kernels.interface import Batch, HeadNorms, RowTable, Samples
from engine.kernels.ops.sampler import advance, sample
from engine.protocol import layout
from engine.protocol.layout import PAGE_TOKENS


class ReferenceKernels:
    name = "reference"

    normalise = staticmethod(reference_vision.normalise)
    layer_norm = staticmethod(reference_vision.layer_norm)
    attend_crops = staticmethod(reference_vision.attend_crops)
    average = staticmethod(reference_vision.average)
    scatter = staticmethod(reference_vision.scatter)
    fourier = staticmethod(reference_vision.fourier)
    locate = staticmethod(reference_vision.locate)

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def pack(self, weight: Tensor) -> Tensor:
        return weight

    def prepare(self, inputs: Tensor, rows: RowTable, batch: Batch) -> None:
        num_entries, num_tokens, num_logits, num_clears, num_writes = inputs[: layout.HEADER].tolist()
        sizes = [layout.HEADER, num_entries * layout.ENTRY, num_tokens, num_clears, num_writes * 2]
        _, entries, tokens, clears, writes = inputs[: sum(sizes)].split(sizes)
        rows.cells[clears.long(), rows.counts_column :] = 0
        rows.cells.view(-1)[writes[0::2].long()] = writes[1::2]

        batch.live_entries.fill_(num_entries)
        batch.live_tokens.fill_(num_tokens)
        batch.live_logits.fill_(num_logits)
        for zeroed in (batch.entries, batch.logits_indices, batch.ids, batch.rope_positions):
            zeroed.zero_()
        batch.places.fill_(-1)
        batch.entries[:num_entries] = entries.view(-1, layout.ENTRY)
        batch.ids[:num_tokens] = tokens
        for index, entry in enumerate(batch.entries[:num_entries].tolist()):
            row, start, count, offset, logits_count, logits_offset, action, mask, _ = entry
            cells, own = rows.cells[row], slice(offset, offset + count)
            if start == layout.FROM_ROW:
                batch.entries[index, layout.START] = start = int(cells[layout.LENGTH])
                batch.ids[own] = cells[layout.LAST_TOKEN :][:count]
            positions = torch.arange(start, start + count, device=inputs.device)
            pages = cells[layout.PAGES + positions // PAGE_TOKENS]
            batch.rope_positions[own] = positions
            batch.places[own] = pages * PAGE_TOKENS + positions % PAGE_TOKENS
            following = [*batch.ids[own][1:].tolist(), layout.NO_DRAFT]
            for line, token in enumerate(range(count - logits_count, count)):
                own_mask = mask if mask == layout.NO_MASK else mask + line
                draw = [row, start + token + 1, action, own_mask, following[token]]
                batch.draws[logits_offset + line] = inputs.new_tensor(draw)
                batch.logits_indices[logits_offset + line] = offset + token

    def gather(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor, first: int = 0) -> None:
        n = int(live)
        lines = indices[:n].long() - first
        found = (lines >= 0) & (lines < len(source))
        out[:n][found] = source[lines[found]].to(out.dtype)

    def rms_norm(self, x: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor, live: Tensor) -> None:
        n = int(live)
        if update is not None:
            x[:n] += update[:n]
        out[:n] = _normalised(x[:n].float(), weight, eps)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, live: Tensor, gelu: bool = False
    ) -> None:
        n = int(live)
        product = functional.linear(x[:n], weight, bias)
        out[:n] = functional.gelu(product, approximate="tanh") if gelu else product

    def silu_mul(self, gate_up: Tensor, out: Tensor, live: Tensor) -> None:
        n = int(live)
        gate, up = gate_up[:n].float().chunk(2, dim=-1)
        out[:n] = functional.silu(gate) * up

    def rotate_and_store(self, qkv: Tensor, norms: HeadNorms | None, rope: Tensor, cache: Tensor, batch: Batch) -> None:
        n = int(batch.live_tokens)
        _, _, kv_heads, _, head_dim = cache.shape
        all_heads = qkv[:n].unflatten(1, (-1, head_dim))
        heads = all_heads.shape[1] - 2 * kv_heads
        queries, keys, values = all_heads.float().split([heads, kv_heads, kv_heads], dim=1)
        if norms:
            queries = _normalised(queries, norms.query, norms.eps)
            keys = _normalised(keys, norms.key, norms.eps)
        cos, sin = rope[batch.rope_positions[:n].long(), None].chunk(2, dim=-1)
        places = batch.places[:n].long()
        pages, offsets = places // PAGE_TOKENS, places % PAGE_TOKENS
        cache[0][pages, :, offsets] = _rotated(keys, cos, sin).to(cache.dtype)
        cache[1][pages, :, offsets] = values.to(cache.dtype)
        all_heads[:, :heads] = _rotated(queries, cos, sin)

    def attend(self, qkv: Tensor, cache: Tensor, rows: RowTable, batch: Batch, out: Tensor) -> None:
        head_dim = cache.shape[-1]
        for row, start, count, offset, *_, visible_until in batch.entries[: int(batch.live_entries)].tolist():
            length = start + count
            pages = rows.cells[row, layout.PAGES : layout.PAGES + layout.pages_for(length)].long()
            keys, values = cache[:, pages].transpose(1, 2).flatten(2, 3)[:, :, :length].float()
            queries = qkv[offset : offset + count, : out.shape[1]].unflatten(1, (-1, head_dim)).float()
            positions = torch.arange(length, device=qkv.device)
            attended = functional.scaled_dot_product_attention(
                queries.transpose(0, 1)[None],
                keys[None],
                values[None],
                attn_mask=(positions <= positions[start:, None]) | (positions < visible_until),
                enable_gqa=True,
            )
            out[offset : offset + count] = attended[0].transpose(0, 1).flatten(1)

    def sample(self, logits: Tensor, masks: Tensor, rows: RowTable, batch: Batch, out: Samples) -> None:
        sample(logits, masks, rows, batch, out)

    def advance(self, out: Samples, rows: RowTable, batch: Batch) -> None:
        advance(out, rows, batch)


def _normalised(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
