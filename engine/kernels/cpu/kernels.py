"""The CPU's `Kernels`. Each method computes nothing: it describes a call, and how to split it into tasks."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.kernels.cpu import attention, elementwise, linear, sampler
from engine.kernels.cpu.inputs import prepare
from engine.kernels.cpu.linear import Packed, Packer
from engine.kernels.cpu.tape import Argument, Call, Tape
from engine.kernels.cpu.tile import COLUMNS
from engine.kernels.interface import Batch, HeadNorms, Kernels, RowTable, Samples
from engine.layout import PAGE_TOKENS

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
        self._packer = Packer()

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def pack(self, weight: Tensor) -> Packed:
        return self._packer.pack(weight)

    def prepare(self, inputs: Tensor, rows: RowTable, batch: Batch) -> None:
        table = rows.cells, rows.cells.shape[1], rows.counts_column
        entries = batch.live_entries, batch.live_tokens, batch.entries, batch.last
        tokens = batch.ids, batch.positions, batch.places
        self._emit(Call(prepare, (inputs, *table, *entries, *tokens, len(batch.last), len(batch.ids))))

    def gather(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor, first: int = 0) -> None:
        self._by_line(elementwise.gather, (source, indices, first, len(source), out), out, live)

    def rms_norm(self, x: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor, live: Tensor) -> None:
        self._by_line(elementwise.rms_norm, (x, _optional(update, x), weight, float(eps), out), out, live)

    def silu_mul(self, gate_up: Tensor, out: Tensor, live: Tensor) -> None:
        self._by_line(elementwise.silu_mul, (gate_up, out), out, live)

    def linear(self, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor, live: Tensor) -> None:
        if (x.dtype, x.shape[1], out.shape[1]) != (torch.float32, weight.inputs, weight.outputs):
            raise ValueError(f"linear takes float32 lines of {weight.inputs} and gives lines of {weight.outputs}")
        arguments = x, *weight.panels, _optional(bias, weight.panels), out, weight.inputs, weight.outputs
        rows = linear.TASK_ROWS
        self._emit(Call(linear.linear, arguments, live, len(out), rows, weight.panels.shape[1], scratch=rows * COLUMNS))

    def rotate_and_store(self, qkv: Tensor, norms: HeadNorms | None, rope: Tensor, cache: Tensor, batch: Batch) -> None:
        kv_heads, _, head_dim = heads = _heads(qkv, cache)
        norm: Arguments = (norms.query, norms.key, float(norms.eps)) if norms else (*[_optional(None, cache)] * 2, 0.0)
        arguments = qkv, *norm, rope, batch.positions, batch.places, cache[0], cache[1], *heads
        self._emit(
            Call(attention.rotate_and_store, arguments, batch.live_tokens, len(qkv), PAGE_TOKENS, kv_heads, head_dim)
        )

    def attend(self, qkv: Tensor, cache: Tensor, rows: RowTable, batch: Batch, out: Tensor) -> None:
        kv_heads, group, head_dim = heads = _heads(qkv, cache)
        pages = cache[0], cache[1], rows.cells, rows.cells.shape[1]
        arguments = qkv, *pages, batch.entries, batch.live_entries, out, *heads, attention.task_tokens(group)
        scratch = attention.attend_scratch(group, head_dim)
        self._emit(Call(attention.attend, arguments, batch.live_tokens, len(qkv), parts=kv_heads, scratch=scratch))

    def sample(self, logits: Tensor, masks: Tensor, rows: RowTable, batch: Batch, out: Samples) -> None:
        lines, vocab = logits.shape
        table = rows.cells, rows.cells.shape[1], rows.counts_column
        arguments = logits, vocab, masks, masks.shape[1], *table, batch.entries, out.tokens, out.logprobs
        self._emit(Call(sampler.sample, arguments, batch.live_entries, lines, scratch=sampler.sample_scratch(vocab)))

    def _by_line(self, kernel: Callable[..., None], arguments: Arguments, out: Tensor, live: Tensor) -> None:
        lines, width = out.shape
        self._emit(Call(kernel, (*arguments, width), live, lines, grain=max(1, TASK_ELEMENTS // width)))


def _optional(tensor: Tensor | None, like: Tensor) -> Tensor:
    """An absent tensor is a null pointer of the usual dtype, so that one compiled kernel serves both cases."""
    return like.new_empty(0) if tensor is None else tensor


def _heads(qkv: Tensor, cache: Tensor) -> tuple[int, int, int]:
    """The KV heads, the query heads for each of them, and head_dim."""
    _, _, kv_heads, _, head_dim = cache.shape
    return kv_heads, qkv.shape[1] // (kv_heads * head_dim) - 2, head_dim
