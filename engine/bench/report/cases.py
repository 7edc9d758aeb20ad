"""The work that each kernel is timed on: a decode step's, a prefill's and an image's, at the two models' shapes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.bench.report import rivals
from engine.bench.report.scales import Scale
from engine.bench.report.stopwatch import Call, Noise
from engine.bench.workloads import GRID
from engine.devices.interface import Device
from engine.kernels.interface import Batch, RowTable
from engine.kernels.reference import ReferenceKernels
from engine.kernels.trials import Draw, Trials, blank_batch, blank_samples, ints, packed
from engine.kernels.trials_vision import VisionTrials
from engine.layers.encoder import source_table
from engine.layers.loader import aligned
from engine.layers.rope import rope_table
from engine.protocol import layout
from engine.protocol.layout import BINS, COORDINATE_IDS, PAGE_TOKENS, pages_for
from engine.protocol.merging import Stitch
from engine.protocol.spec import ModelSpec

_MOST_ENTRIES = 256  # of a mixed step, by default


@dataclass(frozen=True)
class Case:
    kernel: str
    shape: str
    ours: Call
    moved: int  # bytes that have to be read or written
    rivals: dict[str, Call]
    flops: int = 0


def _case(kernel: str, shape: str, arguments: tuple[Any, ...], moved: int, others: dict[str, Call]) -> Case:
    return Case(kernel, shape, Call(lambda kernels, *rest: getattr(kernels, kernel)(*rest), arguments), moved, others)


def _torch(function: Callable[..., Tensor], *arguments: Any) -> Call:
    return Call(lambda kernels, *rest: function(*rest), arguments)


class Cases:
    def __init__(self, device: Device, scale: Scale, noise: Noise) -> None:
        self._device, self._scale, self._noise, self._size = device, scale, noise, scale.kernel_dtype.itemsize

    def all(self) -> Iterator[Case]:
        """Those that take most of a step come first."""
        scale, vision = self._scale, self._scale.vision
        llama, moondream, prefill, many = scale.llama, scale.moondream, scale.prefill_tokens, scale.streams[-1]
        patches = vision.crops(GRID) * vision.patches
        for rows, context in [(1, prefill // 8), (1, llama.context), (many, prefill)]:
            yield self._attend(llama, rows, context, 1)
        for context, count in [(prefill, prefill), (llama.context, prefill), (llama.context, max(prefill // 64, 2))]:
            yield self._attend(llama, 1, context, count)
        for rows in (1, many):
            yield self._attend(moondream, rows, scale.image_prompt, 1)
        yield self._attend(moondream, 1, 1 + vision.most_tokens, 1 + vision.most_tokens)
        yield self._attend_crops(vision.crops(GRID))
        for rows in (1, many):
            yield from self._sample(llama, rows)
        for lines in (1, prefill):
            yield from self._llama_lines(llama, lines)
        moondream_layers = [
            (1, moondream.hidden_size, moondream.layers[0].mlp.intermediate_size),
            (patches, vision.hidden_size, vision.intermediate_size),
        ]
        for sizes in moondream_layers:
            yield from self._moondream_lines(*sizes)

        qkv = (llama.layers[0].attention.heads + 2 * llama.layers[0].attention.kv_heads) * llama.layers[
            0
        ].attention.head_dim
        for lines in (1, many, prefill):
            yield from self._layer(
                lines,
                llama.hidden_size,
                qkv,
                2 * llama.layers[0].mlp.intermediate_size,
                llama.layers[0].mlp.intermediate_size,
                biased=False,
            )
        yield self._linear(1, llama.hidden_size, llama.vocab, biased=False)
        for lines, width, wide in moondream_layers:
            yield from self._layer(lines, width, 3 * width, wide, wide, biased=True)
        yield from self._image_ends(patches)
        yield from self._bookkeeping(moondream, many)

    def _attend(self, spec: ModelSpec, rows: int, context: int, count: int) -> Case:
        noise, dim, tokens = self._noise, spec.layers[0].attention.head_dim, rows * count
        bidirectional = count > 1 and bool(spec.vision)
        table, batch, cache = self._step(spec, rows, context, count)
        batch.entries[:rows, layout.VISIBLE_UNTIL] = count * bidirectional
        qkv, out = (
            noise(tokens, (spec.layers[0].attention.heads + 2 * spec.layers[0].attention.kv_heads) * dim),
            noise(tokens, spec.layers[0].attention.heads * dim),
        )
        keys, causal = noise(rows, spec.layers[0].attention.kv_heads, context, dim), count > 1 and not bidirectional
        # After a prefix SDPA would put its mask in the wrong corner, so it gets none there, and a little more work.
        others = self._sdpa(noise(rows, spec.layers[0].attention.heads, count, dim), keys, causal and count == context)
        kind = "both ways" if bidirectional else f"prefill of {count} in" if causal else f"decode {rows} x"
        attention = spec.layers[0].attention
        shape = f"{kind} {context}, heads {attention.heads}/{attention.kv_heads} of {dim}"
        case = _case("attend", shape, (qkv, cache, table, batch, out), 2 * (keys.nbytes + out.nbytes), others)
        return replace(case, flops=(count > 1) * 4 * out.numel() * (context - causal * count // 2))

    def _attend_crops(self, crops: int) -> Case:
        spec, noise = self._scale.vision, self._noise
        lines, each = crops * spec.patches, noise(crops, spec.heads, spec.patches, spec.hidden_size // spec.heads)
        arguments = (
            noise(lines, 3 * spec.hidden_size),
            spec.heads,
            spec.patches,
            noise(lines, spec.hidden_size),
            ints([lines]),
        )
        case = _case("attend_crops", f"{crops} crops", arguments, 4 * each.nbytes, self._sdpa(each, each, False))
        return replace(case, flops=4 * each.numel() * spec.patches)

    def _sdpa(self, queries: Tensor, keys: Tensor, causal: bool) -> dict[str, Call]:
        backends = rivals.BACKENDS[self._device.kind]
        return {
            f"SDPA {each}": _torch(rivals.attend, queries, keys, keys, causal, way) for each, way in backends.items()
        }

    def _sample(self, spec: ModelSpec, rows: int) -> Iterator[Case]:
        """Random weights give flat logits, which are top-p's worst case. A trained model's fall off as a power."""
        flat = self._noise(rows, spec.vocab)
        peaked = (-1.5 * (1 + flat.argsort(1)).log()).to(flat.dtype)
        warm = {layout.TEMPERATURE: 0.7, layout.TOP_P: 0.9}
        for kind, logits, settings in [
            ("greedy", flat, {}),
            ("top-p, peaked", peaked, warm),
            ("top-p, flat", flat, warm),
        ]:
            arguments = Trials(self._device, spec, flat.dtype).draws(logits, [Draw(settings)] * rows)
            rival = _torch(rivals.draw, logits, *settings.values()) if settings else _torch(torch.argmax, logits, 1)
            shape = f"{rows} x {spec.vocab}, {kind}"
            yield _case("sample", shape, arguments, logits.nbytes, {"sort" if settings else "argmax": rival})

    def _llama_lines(self, spec: ModelSpec, lines: int) -> Iterator[Case]:
        noise, live, dim = self._noise, ints([lines]), spec.layers[0].attention.head_dim
        x, gains, shape = noise(lines, spec.hidden_size), noise(spec.hidden_size), f"{lines} x {spec.hidden_size}"
        others = {"add, rms_norm": _torch(rivals.rms_norm, x, x, gains)}
        yield _case("rms_norm", shape, (x, x, gains, 1e-5, x, live), 4 * x.nbytes + gains.nbytes, others)

        order = torch.randperm(lines).int()
        others = {"index_select": _torch(torch.index_select, x, 0, order)}
        yield _case("gather", shape, (x, order, x, live), 2 * x.nbytes, others)

        gate_up, gated = (
            noise(lines, 2 * spec.layers[0].mlp.intermediate_size),
            noise(lines, spec.layers[0].mlp.intermediate_size),
        )
        others = {"silu, mul": _torch(rivals.silu_mul, gate_up)}
        yield _case(
            "silu_mul",
            f"{lines} x {spec.layers[0].mlp.intermediate_size}",
            (gate_up, gated, live),
            3 * gated.nbytes,
            others,
        )

        _, batch, cache = self._step(spec, 1, lines, lines)
        qkv, waves = (
            noise(lines, spec.layers[0].attention.heads + 2 * spec.layers[0].attention.kv_heads, dim),
            noise(lines, 1, dim),
        )
        by_place = cache.view(2, -1, spec.layers[0].attention.kv_heads, dim), batch.places.long()
        others = {"addcmul, index_copy": _torch(rivals.rotate_and_store, qkv, waves, waves, *by_place)}
        arguments = qkv.flatten(1), None, rope_table(spec.layers[0].attention, lines), cache, batch
        yield _case("rotate_and_store", f"{lines} x {qkv[0].numel()}", arguments, 2 * qkv.nbytes, others)

    def _moondream_lines(self, lines: int, width: int, intermediate_size: int) -> Iterator[Case]:
        x, gains, live = self._noise(lines, width), self._noise(width), ints([lines])
        others = {"add, layer_norm": _torch(rivals.layer_norm, x, x, gains, gains)}
        arguments = x, (x,), gains, gains, 1e-5, x, live
        yield _case("layer_norm", f"{lines} x {width}", arguments, 4 * x.nbytes + 2 * gains.nbytes, others)
        yield self._linear(lines, width, intermediate_size, biased=True, gelu=True)

    def _layer(self, lines: int, width: int, qkv: int, up: int, down: int, biased: bool) -> Iterator[Case]:
        for inputs, outputs in [(width, qkv), (width, width), (width, up), (down, width)]:
            yield self._linear(lines, inputs, outputs, biased)

    def _linear(self, lines: int, inputs: int, outputs: int, biased: bool, gelu: bool = False) -> Case:
        x, weight, out = self._noise(lines, inputs), self._noise(outputs, inputs), self._noise(lines, outputs)
        bias = self._noise(outputs) if biased else None
        others = {
            "linear": _torch(functional.linear, x, weight, bias),
            "mm, other layout": _torch(rivals.product, x, weight.view(inputs, outputs), bias),
        }
        if gelu:
            others = {"linear, gelu": _torch(rivals.linear_gelu, x, weight, bias)}
        arguments, moved = (x, weight, bias, out, ints([lines]), gelu), x.nbytes + weight.nbytes + out.nbytes
        case = _case("linear", f"{lines} x {inputs} to {outputs}{', GELU' * gelu}", arguments, moved, others)
        return replace(case, ours=replace(case.ours, matrix=1), flops=2 * lines * weight.numel())

    def _image_ends(self, patches: int) -> Iterator[Case]:
        spec, noise = self._scale.vision, self._noise
        pixels = torch.randint(256, (patches, spec.patch_bytes), dtype=torch.uint8)
        out = noise(patches, aligned(spec.patch_bytes))
        others = {"copy, div, sub": _torch(rivals.normalise, pixels, noise(*pixels.shape))}
        yield _case(
            "normalise", f"{patches} patches", (pixels, out, ints([patches])), pixels.nbytes + out.nbytes, others
        )

        assert isinstance(spec.merge, Stitch)
        table = torch.from_numpy(source_table(spec, GRID))
        out, read = noise(len(table), spec.hidden_size), len(table[table >= 0].unique()) * spec.hidden_size * self._size
        stitched = noise(
            spec.hidden_size, *(tiles * (spec.across - 2 * spec.merge.margin) + 2 * spec.merge.margin for tiles in GRID)
        )
        others = {"adaptive_avg_pool2d": _torch(functional.adaptive_avg_pool2d, stitched, spec.across)}
        arguments = noise(patches, spec.hidden_size), table, out, ints([len(table)])
        yield _case("average", f"{patches} patches", arguments, read + out.nbytes, others)

        x, order = noise(spec.most_tokens, self._scale.moondream.hidden_size), torch.randperm(spec.most_tokens)
        others = {"index_copy": _torch(Tensor.index_copy_, x, 0, order, x)}
        yield _case("scatter", f"{len(x)} x {x.shape[1]}", (x, order.int(), x, ints([len(x)])), 2 * x.nbytes, others)

    def _bookkeeping(self, spec: ModelSpec, rows: int) -> Iterator[Case]:
        """torch has nothing like these that can be captured."""
        table, batch, _ = self._step(spec, rows, PAGE_TOKENS, 1)
        inputs = packed([(row, layout.FROM_ROW, 1) for row in range(rows)])
        yield _case("prepare", f"{rows} rows", (inputs, table, batch), 2 * inputs.nbytes, {})
        samples = blank_samples(rows, rows)
        samples.tokens.zero_()
        batch.draws[:, layout.DRAW_ACTION] = layout.SAMPLE
        yield _case("advance", f"{rows} rows", (samples, table, batch), batch.draws.nbytes, {})

        assert spec.regions
        coordinates, sizes = spec.regions.coordinate_features, spec.regions.size_features
        speeds = self._noise(1, coordinates).float(), self._noise(2, sizes).float()
        ids, out = ints([COORDINATE_IDS + BINS // 3] * rows), self._noise(rows, aligned(2 * (coordinates + sizes) + 2))
        yield _case("fourier", f"{rows} rows", (ids, *speeds, out, ints([rows])), out.nbytes, {})

        scores, *rest = VisionTrials(self._device, spec, self._scale.kernel_dtype).locations()
        yield _case("locate", f"{len(scores.sizes)} rows", (scores, *rest), scores.sizes.nbytes, {})

    def _step(self, spec: ModelSpec, rows: int, context: int, count: int) -> tuple[RowTable, Batch, Tensor]:
        """Each row runs the last `count` tokens of its context, whose pages lie anywhere in the cache."""
        pages, width, tokens = pages_for(context), layout.counts_column(context), rows * count
        table = RowTable(torch.zeros(rows, width, dtype=torch.int32), width)
        table.cells[:, layout.PAGES : layout.PAGES + pages] = torch.randperm(rows * pages).view(rows, pages)
        batch = replace(blank_batch(min(tokens, _MOST_ENTRIES), tokens), decode_only=count == 1)
        ReferenceKernels().prepare(packed([(row, context - count, count) for row in range(rows)]), table, batch)
        return (
            table,
            batch,
            self._noise(
                2, rows * pages, spec.layers[0].attention.kv_heads, PAGE_TOKENS, spec.layers[0].attention.head_dim
            ),
        )
