"""The CPU's `Kernels`. Each method computes nothing: it describes a call, and how to split it into tasks."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.kernels.cpu import attention, crop_attention, elementwise, linear, regions, sampler, vision
from engine.kernels.cpu.inputs import prepare
from engine.kernels.cpu.matrices import COLUMNS, MatrixPacker, Packed
from engine.kernels.cpu.tape import Argument, Call, Tape
from engine.kernels.interface import Batch, HeadNorms, Kernels, RegionScores, RowTable, Samples
from engine.protocol.layout import PAGE_TOKENS

TASK_ELEMENTS = 8192  # a few microseconds of elementwise work, enough to repay handing it out

Arguments = tuple[Argument, ...]


def record(program: Callable[[Kernels], None]) -> Tape:
    calls: list[Call] = []
    program(CpuKernels(calls.append))
    return Tape(calls)


class CpuKernels:
    name = "numba"

    def __init__(self, emit: Callable[[Call], None]) -> None:
        self._emit = emit
        self._packer = MatrixPacker()

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def pack(self, weight: Tensor) -> Packed:
        return self._packer.pack(weight)

    def prepare(self, inputs: Tensor, rows: RowTable, batch: Batch) -> None:
        table = rows.cells, rows.cells.shape[1], rows.counts_column
        entries = batch.live_entries, batch.entries, len(batch.entries)
        tokens = batch.live_tokens, batch.ids, batch.rope_positions, batch.places, len(batch.ids)
        logits = batch.live_logits, batch.logits_indices, batch.draws, len(batch.draws)
        self._emit(Call(prepare, (inputs, *table, *entries, *tokens, *logits)))

    def gather(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor, first: int = 0) -> None:
        self._by_line(elementwise.gather, (source, indices, first, len(source), out), out, live)

    def rms_norm(self, x: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor, live: Tensor) -> None:
        self._by_line(elementwise.rms_norm, (x, _optional(update, x), weight, float(eps), out), out, live)

    def silu_mul(self, gate_up: Tensor, out: Tensor, live: Tensor) -> None:
        self._by_line(elementwise.silu_mul, (gate_up, out), out, live)

    def linear(
        self, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor, live: Tensor, gelu: bool = False
    ) -> None:
        if (x.dtype, x.shape[1], out.shape[1]) != (torch.float32, weight.inputs, weight.outputs):
            raise ValueError(f"linear takes float32 lines of {weight.inputs} and gives lines of {weight.outputs}")
        matrix = weight.stored, weight.patches, weight.patch_starts
        arguments = x, *matrix, _optional(bias, weight.stored), out, weight.inputs, weight.outputs
        blocks = -(-weight.outputs // COLUMNS)
        self._emit(Call(linear.linear, arguments, live, len(out), linear.TASK_ROWS, blocks, linear.SCRATCH))
        if gelu:
            self._by_line(vision.gelu, (out,), out, live)

    def rotate_and_store(self, qkv: Tensor, norms: HeadNorms | None, rope: Tensor, cache: Tensor, batch: Batch) -> None:
        kv_heads, _, head_dim = heads = _heads(qkv, cache)
        norm: Arguments = (norms.query, norms.key, float(norms.eps)) if norms else (*[_optional(None, cache)] * 2, 0.0)
        arguments = qkv, *norm, rope, batch.rope_positions, batch.places, cache[0], cache[1], *heads
        live, scratch = batch.live_tokens, 3 * head_dim
        self._emit(Call(attention.rotate_and_store, arguments, live, len(qkv), PAGE_TOKENS, kv_heads, scratch))

    def attend(self, qkv: Tensor, cache: Tensor, rows: RowTable, batch: Batch, out: Tensor) -> None:
        kv_heads, group, head_dim = heads = _heads(qkv, cache)
        pages = cache[0], cache[1], rows.cells, rows.cells.shape[1]
        arguments = qkv, *pages, batch.entries, batch.live_entries, out, *heads, attention.task_tokens(group)
        scratch = attention.attend_scratch(group, head_dim)
        self._emit(Call(attention.attend, arguments, batch.live_tokens, len(qkv), parts=kv_heads, scratch=scratch))

    def sample(self, logits: Tensor, masks: Tensor, rows: RowTable, batch: Batch, out: Samples) -> None:
        lines, vocab = logits.shape
        table = rows.cells, rows.cells.shape[1], rows.counts_column
        arguments = logits, vocab, masks, masks.shape[1], *table, batch.draws, out.tokens, out.logprobs
        self._emit(Call(sampler.sample, arguments, batch.live_logits, lines, scratch=sampler.sample_scratch(vocab)))

    def advance(self, out: Samples, rows: RowTable, batch: Batch) -> None:
        table, entries = (rows.cells, rows.cells.shape[1], rows.counts_column), len(batch.entries)
        arguments = *table, batch.entries, batch.draws, out.tokens, out.states, out.counts
        self._emit(Call(sampler.advance, arguments, batch.live_entries, entries, grain=entries))

    def normalise(self, pixels: Tensor, out: Tensor, live: Tensor) -> None:
        self._by_line(vision.normalise, (pixels, pixels.shape[1], out), out, live)

    def layer_norm(
        self,
        x: Tensor,
        updates: tuple[Tensor, ...],
        weight: Tensor,
        bias: Tensor,
        eps: float,
        out: Tensor,
        live: Tensor,
    ) -> None:
        update, other_update = *updates, *[_optional(None, x)] * (2 - len(updates))
        self._by_line(vision.layer_norm, (x, update, other_update, weight, bias, float(eps), out), out, live)

    def attend_crops(self, qkv: Tensor, heads: int, patches: int, out: Tensor, live: Tensor) -> None:
        head_dim, parts = out.shape[1] // heads, heads * crop_attention.shares(patches)
        arguments, scratch = (qkv, out, heads, head_dim), crop_attention.scratch_size(head_dim)
        self._emit(Call(crop_attention.attend_crops, arguments, live, len(out), patches, parts, scratch))

    def average(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None:
        self._by_line(vision.average, (source, indices, indices.shape[1], out), out, live)

    def scatter(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None:
        self._by_line(vision.scatter, (source, indices, out), source, live)

    def fourier(self, ids: Tensor, coordinate_speeds: Tensor, size_speeds: Tensor, out: Tensor, live: Tensor) -> None:
        speeds = coordinate_speeds, coordinate_speeds.shape[1], size_speeds, size_speeds.shape[1]
        self._by_line(regions.fourier, (ids, *speeds, out), out, live)

    def locate(self, scores: RegionScores, automata: Tensor, rows: RowTable, batch: Batch, out: Samples) -> None:
        heads = scores.coordinates, scores.sizes, scores.coordinate_token, scores.size_token
        table = rows.cells, rows.cells.shape[1]
        arguments = scores.logits, scores.logits.shape[1], *heads, automata, *table, batch.draws, out.tokens, out.states
        self._emit(Call(regions.locate, arguments, batch.live_logits, len(batch.draws), grain=len(batch.draws)))

    def _by_line(self, kernel: Callable[..., None], arguments: Arguments, like: Tensor, live: Tensor) -> None:
        lines, width = like.shape
        self._emit(Call(kernel, (*arguments, width), live, lines, grain=max(1, TASK_ELEMENTS // width)))


def _optional(tensor: Tensor | None, like: Tensor) -> Tensor:
    """An absent tensor is a null pointer of the usual dtype, so that one compiled kernel serves both cases."""
    return like.new_empty(0) if tensor is None else tensor


def _heads(qkv: Tensor, cache: Tensor) -> tuple[int, int, int]:
    """The KV heads, the query heads for each of them, and head_dim."""
    _, _, kv_heads, _, head_dim = cache.shape
    return kv_heads, qkv.shape[1] // (kv_heads * head_dim) - 2, head_dim
