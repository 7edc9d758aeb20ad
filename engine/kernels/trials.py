"""Each operation on seeded inputs, against its reference. A trial raises Mismatch. Padding is there, and hostile.

`trials_vision.VisionTrials` adds the operations that only vision models use.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from engine.devices.interface import Device
from engine.kernels.comparison import expect, rounding, run_both
from engine.kernels.interface import Batch, HeadNorms, Kernels, RowTable, Samples
from engine.kernels.reference import ReferenceKernels
from engine.layers.rope import rope_table
from engine.protocol import layout
from engine.protocol.layout import PAGE_TOKENS, pages_for
from engine.protocol.spec import ModelSpec

JUNK = 0x3FFFFFF0  # as a page or a token, far outside any tensor
SHARED_PAGES = 4


@dataclass(frozen=True)
class Draw:
    """One entry for the sampler, and its row. A setting is written as a float if it is one."""

    settings: Mapping[int, float] = field(default_factory=dict)
    biases: Mapping[int, float] = field(default_factory=dict)
    bans: Sequence[int] = ()
    counts: Mapping[int, int] = field(default_factory=dict)
    allowed: Sequence[int] | None = None
    action: int = layout.SAMPLE
    row: int | None = None  # an earlier entry whose row this one shares


class Trials:
    """`lines` is the number of live lines, for the operations that take each on its own."""

    def __init__(self, device: Device, spec: ModelSpec, dtype: torch.dtype, lines: int = 3) -> None:
        self._device, self._spec, self._dtype, self._lines = device, spec, dtype, lines
        self._live = ints([lines])
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._dtype)

    def prepare(self, runs: Sequence[tuple[int, int, int]], entries: int, tokens: int) -> None:
        """Runs are (row, start, count). The first row is cleared, and the step's writes reach all that it reads."""
        rows = self._rows(2 + max((row for row, _, _ in runs), default=0), 64 + max(map(sum, runs), default=0))
        rows.cells.random_(0, 60, generator=self._generator)
        width, clears = rows.cells.shape[1], [row for row, _, _ in runs[:1]]
        columns = [
            layout.LAST_TOKEN,
            layout.DRAFTS,
            layout.LENGTH,
            *range(layout.PAGES, min(rows.counts_column + 600, width)),
        ]
        writes = [(row * width + column, 1 + column % 59) for row in {run[0] for run in runs} for column in columns]
        inputs = packed(runs, clears, writes, most_logits=4)

        def call(kernels: Kernels, *arguments: Any) -> None:
            kernels.prepare(*arguments)

        got, wanted = run_both(self._device, call, inputs, rows, blank_batch(entries, tokens, min(4 * entries, tokens)))
        expect("the row table", got[1].cells, wanted[1].cells)
        for name in (each.name for each in fields(Batch) if each.type is Tensor):
            expect(f"the batch's {name}", getattr(got[2], name), getattr(wanted[2], name))

    def gather(self) -> None:
        indices = ints([(5 * line + 2) % 7 for line in range(self._lines)] + [JUNK])
        arguments = (self.normal(7, self._spec.hidden_size), indices, self._padded(self._spec.hidden_size), self._live)
        got, wanted = run_both(self._device, lambda kernels, *rest: kernels.gather(*rest), *arguments)
        expect("the lines", got[2][: self._lines], wanted[2][: self._lines])

    def rms_norm(self) -> None:
        width = self._spec.hidden_size
        for update in (None, self._padded(width)):
            arguments = (self._padded(width), update, self.normal(width), 0.1, self._padded(width), self._live)
            got, wanted = run_both(self._device, lambda kernels, *rest: kernels.rms_norm(*rest), *arguments)
            self._expect_live("the sum", got[0], wanted[0], self._lines)
            self._expect_live("the norm", got[4], wanted[4], self._lines)

    def linear(self) -> None:
        for biased in (False, True):
            self.product(self._spec.hidden_size, 64, biased)

    def product(self, inputs: int, outputs: int, biased: bool, gelu: bool = False) -> None:
        weight, bias = self.normal(outputs, inputs) / inputs**0.5, self.normal(outputs) if biased else None
        if gelu and bias is not None:
            bias[:4] = torch.tensor([-60_000.0, -30.0, 30.0, 10_000.0])
        tolerance = max(rounding(self._dtype), 0.01)  # some installations turn TF32 on for every product
        self._expect_product(self._padded(inputs), weight, bias, gelu, tolerance)

    def _expect_product(self, x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, tolerance: float) -> None:
        packed = self._device.kernels.pack(self._device.place(weight.clone()))

        def call(kernels: Kernels, x: Tensor, plain: Tensor, *rest: Any) -> None:
            kernels.linear(x, plain if isinstance(kernels, ReferenceKernels) else packed, *rest)

        got, wanted = run_both(self._device, call, x, weight, bias, self._padded(len(weight)), self._live, gelu)
        expect("the product", got[3][: self._lines], wanted[3][: self._lines], tolerance)

    def silu_mul(self) -> None:
        arguments = (
            3 * self._padded(2 * self._spec.layers[0].mlp.intermediate_size),
            self._padded(self._spec.layers[0].mlp.intermediate_size),
            self._live,
        )
        got, wanted = run_both(self._device, lambda kernels, *rest: kernels.silu_mul(*rest), *arguments)
        self._expect_live("the product", got[1], wanted[1], self._lines)

    def attention(
        self, runs: Sequence[tuple[int, int, int]], entries: int, tokens: int, visible_until: int = 0
    ) -> None:
        """`rotate_and_store`, then `attend`. Runs are (row, start, count); those of one row follow each other.

        `visible_until` is that of the entries of even rows; the others have none.
        Only the kernels know a page's order, so they store the earlier tokens too. To keep that short, a long
        context is a few shared pages, repeated at random.
        """
        spec, live = self._spec.layers[0].attention, sum(count for _, _, count in runs)
        rows, earlier, pages = self._paged(runs)
        batch = replace(blank_batch(entries, tokens), decode_only=live == len(runs) and entries == tokens)
        ReferenceKernels().prepare(packed(runs), rows, batch)
        batch.entries[: len(runs), layout.VISIBLE_UNTIL] = ints([0 if row % 2 else visible_until for row, _, _ in runs])
        history = replace(
            batch, live_tokens=ints([len(earlier)]), rope_positions=ints(earlier) % PAGE_TOKENS, places=ints(earlier)
        )
        width = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
        cache = torch.full((2, pages, spec.kv_heads, PAGE_TOKENS, spec.head_dim), torch.nan, dtype=self._dtype)
        gains = [1 + self.normal(spec.head_dim) / 4 for _ in range(2)]
        norms = HeadNorms(gains[0], gains[1], 0.1) if spec.qk_norm else None
        rope = rope_table(spec, PAGE_TOKENS + max(map(sum, runs), default=0))
        qkv, out = self.normal(tokens, width), torch.full((tokens, spec.heads * spec.head_dim), torch.nan)
        qkv[live:] = torch.nan

        def call(kernels: Kernels, qkv: Tensor, out: Tensor, earlier_qkv: Tensor, *rest: Any) -> None:
            norms, rope, cache, rows, history, batch = rest
            kernels.rotate_and_store(earlier_qkv, norms, rope, cache, history)
            kernels.rotate_and_store(qkv, norms, rope, cache, batch)
            kernels.attend(qkv, cache, rows, batch, out)

        arguments = (qkv, out.to(self._dtype), self.normal(len(earlier), width), norms, rope, cache, rows)
        got, wanted = run_both(self._device, call, *arguments, history, batch)
        queries = slice(spec.heads * spec.head_dim)
        self._expect_live("the rotated queries", got[0][:, queries], wanted[0][:, queries], live)
        expect("the values stored in each page", *(each[5].isfinite().sum((3, 4)) for each in (got, wanted)))
        self._expect_live("the attended values", got[1], wanted[1], live)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        got, wanted = run_both(self._device, lambda kernels, *rest: kernels.sample(*rest), *self.draws(logits, draws))
        expect("the tokens", got[4].tokens, wanted[4].tokens)
        expect("the row table", got[2].cells, wanted[2].cells)
        expect("the logprobs' tokens", got[4].logprobs[..., 0], wanted[4].logprobs[..., 0])
        got_values, wanted_values = (each[4].logprobs.view(torch.float32)[..., 1] for each in (got, wanted))
        expect("the logprobs", got_values, wanted_values, 1e-3)

    def advance(self) -> None:
        """Every count of equal drafts, a later one equal by chance, and entries that must leave their rows alone."""
        most = layout.MAX_DRAFTS
        # (drafts, how many equal their samples, action, PENALISED, LOCATES)
        cases = [(most, equal, layout.SAMPLE, equal % 2, 0) for equal in range(most + 1)]
        cases += [(0, 0, action, 1, 0) for action in (layout.SAMPLE, layout.NOTHING, 1)]
        cases += [(0, 0, layout.SAMPLE, 0, 1), (2, 2, layout.SAMPLE, 0, 0), (0, 0, layout.SAMPLE, 0, 0)]
        runs = [(len(cases) - 1 - index, 5 + index, 1 + case[0]) for index, case in enumerate(cases)]
        lines = sum(count for _, _, count in runs)
        rows, batch = self._rows(len(cases), 4 * PAGE_TOKENS), blank_batch(len(cases), lines, lines)
        ReferenceKernels().prepare(packed(runs, most_logits=1 + most), rows, batch)
        batch.live_entries.sub_(1)
        out = blank_samples(len(cases), lines)
        out.tokens.random_(min(self._spec.vocab, 5), generator=self._generator)
        out.states.random_(5, generator=self._generator)
        for (drafts, equal, action, *settings), (row, *_), entry in zip(cases, runs, batch.entries, strict=True):
            rows.cells[row, [layout.PENALISED, layout.LOCATES]] = ints(settings)
            draws, sampled = (each[entry[layout.LOGITS_OFFSET] :] for each in (batch.draws, out.tokens))
            draws[: 1 + drafts, layout.DRAW_ACTION] = action
            draws[:drafts, layout.DRAW_DRAFT] = sampled[:drafts] + (torch.arange(drafts) == equal)
        got, wanted = run_both(self._device, lambda kernels, *rest: kernels.advance(*rest), out, rows, batch)
        expect("the counts", got[0].counts, wanted[0].counts)
        expect("the row table", got[1].cells, wanted[1].cells)

    def draws(self, logits: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, Tensor, RowTable, Batch, Samples]:
        """The arguments of `sample`. Lines of logits beyond the draws are padding."""
        entries, vocab = logits.shape
        rows, batch = self._rows(entries, PAGE_TOKENS), blank_batch(entries, entries)
        allowed = torch.zeros(entries, layout.mask_words(vocab) * 32, dtype=torch.int64)
        runs = [(index if draw.row is None else draw.row, 5 + index, 1) for index, draw in enumerate(draws)]
        ReferenceKernels().prepare(packed(runs), rows, batch)
        for index, draw in enumerate(draws):
            self._fill_row(rows.cells[index], rows.counts_column, draw)
            batch.draws[index, layout.DRAW_ACTION] = draw.action
            batch.draws[index, layout.DRAW_MASK] = layout.NO_MASK
            if draw.allowed is not None:
                batch.draws[index, layout.DRAW_MASK] = line = entries - 1 - index
                allowed[line, list(draw.allowed)] = 1
        masks = (allowed.view(entries, -1, 32) << torch.arange(32)).sum(2).int()
        return logits.to(self._dtype), masks, rows, batch, blank_samples(entries, entries)

    def _fill_row(self, cells: Tensor, counts_column: int, draw: Draw) -> None:
        cells[: layout.SETTINGS] = cells[counts_column:] = 0
        cells[layout.SEED_LOW : layout.SEED_HIGH + 1].random_(-(2**31), 2**31, generator=self._generator)
        # Lists hold real tokens past their ends, as they do when a row is used again.
        cells[layout.BIAS_IDS : layout.BIAS_VALUES] = cells[layout.BAN_IDS : layout.PAGES] = 0
        written: dict[int, float] = {layout.TOP_P: 1.0, layout.REPETITION: 1.0, layout.LOGPROBS: -1}
        written |= {layout.NUM_BIASES: len(draw.biases), layout.NUM_BANS: len(draw.bans), **draw.settings}
        written |= dict(enumerate(draw.biases, layout.BIAS_IDS)) | dict(enumerate(draw.bans, layout.BAN_IDS))
        written |= dict(enumerate(map(float, draw.biases.values()), layout.BIAS_VALUES))
        written |= {counts_column + token: count for token, count in draw.counts.items()}
        for column, value in written.items():
            (cells.view(torch.float32) if isinstance(value, float) else cells)[column] = value

    def _paged(self, runs: Sequence[tuple[int, int, int]]) -> tuple[RowTable, list[int], int]:
        """Page tables for the runs, the places of the tokens before them, and the size of a cache with a page over."""
        rows = self._rows(1 + max((row for row, _, _ in runs), default=0), max(map(sum, runs), default=1))
        earlier, pages = list(range(PAGE_TOKENS, (1 + SHARED_PAGES) * PAGE_TOKENS)), 1 + SHARED_PAGES
        for row in sorted({row for row, _, _ in runs}):
            full, rest = divmod(min(start for each, start, _ in runs if each == row), PAGE_TOKENS)
            own = pages_for(max(start + count for each, start, count in runs if each == row)) - full
            table = rows.cells[row, layout.PAGES :]
            table[:full].random_(1, 1 + SHARED_PAGES, generator=self._generator)
            table[full : full + own] = pages + torch.randperm(own, generator=self._generator)
            earlier += [int(table[full]) * PAGE_TOKENS + offset for offset in range(rest)]
            pages += own
        return rows, earlier, pages

    def _rows(self, rows: int, max_len: int) -> RowTable:
        return RowTable(_junk(rows, layout.row_width(max_len, self._spec.vocab)), layout.counts_column(max_len))

    def _padded(self, width: int) -> Tensor:
        return torch.cat([self.normal(self._lines, width), torch.full((1, width), torch.nan, dtype=self._dtype)])

    def _expect_live(self, what: str, got: Tensor, wanted: Tensor, lines: int) -> None:
        expect(what, got[:lines], wanted[:lines], rounding(self._dtype))


def ints(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def blank_batch(entries: int, tokens: int, logits: int = 0) -> Batch:
    live, by_token = (_junk(1), _junk(1), _junk(1)), (_junk(tokens), _junk(tokens), _junk(tokens))
    by_logit = _junk(logits or entries), _junk(logits or entries, layout.DRAW)
    return Batch(*live, _junk(entries, layout.ENTRY), *by_logit, *by_token, decode_only=False)


def blank_samples(entries: int, logits: int) -> Samples:
    return Samples(_junk(logits), _junk(logits, 1 + layout.MAX_LOGPROBS, 2), _junk(logits), _junk(entries))


def _junk(*shape: int) -> Tensor:
    return torch.full(shape, JUNK, dtype=torch.int32)


def packed(
    runs: Sequence[tuple[int, int, int]],
    clears: Sequence[int] = (),
    writes: Sequence[tuple[int, int]] = (),
    most_logits: int = 1,
) -> Tensor:
    """A step's inputs. Runs are (row, start, count)."""
    offsets = [0, *accumulate(count for _, _, count in runs)]
    lines = [0, *accumulate(min(count, most_logits) for _, _, count in runs)]
    words = [len(runs), offsets[-1], lines[-1], len(clears), len(writes)]
    for index, run in enumerate(runs):
        logits = lines[index + 1] - lines[index], lines[index]
        words += [
            *run,
            offsets[index],
            *logits,
            index % 3 + layout.NOTHING,
            7 * index if index % 2 else layout.NO_MASK,
            0,
        ]
    return ints([*words, *range(100, 100 + offsets[-1]), *clears, *(word for pair in writes for word in pair), JUNK])
