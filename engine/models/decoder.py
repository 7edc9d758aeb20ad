"""The forward pass that Llama, Mistral and Qwen share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.devices.interface import Device
from engine.kernels.interface import Batch, HeadNorms, Kernels, Matrix, RowTable
from engine.layout import PAGE_TOKENS
from engine.models.rope import rope_table
from engine.models.spec import Spec
from engine.models.weights import Weights


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: HeadNorms | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Decoder:
    """Weights and working buffers on one device, for steps of up to `max_tokens` in `max_entries`."""

    def __init__(
        self,
        spec: Spec,
        weights: Weights,
        device: Device,
        dtype: torch.dtype,
        *,
        max_len: int,
        max_tokens: int,
        max_entries: int,
    ) -> None:
        self.spec, self.dtype = spec, dtype
        self._device, self._weights = device, weights
        self._embedding = self._tensor("model.embed_tokens.weight", spec.vocab, spec.width)
        self._layers = [self._layer(f"model.layers.{index}") for index in range(spec.layers)]
        self._norm = self._tensor("model.norm.weight", spec.width)
        head = self._embedding if spec.tied else self._tensor("lm_head.weight", spec.vocab, spec.width)
        self._head = device.kernels.pack(head)
        self._rope = device.place(rope_table(spec, max_len))

        def buffer(lines: int, width: int) -> Tensor:
            return device.buffer((lines, width), device.kernels.activation_dtype(dtype))

        attention = spec.heads * spec.head_dim
        qkv = attention + 2 * spec.kv_heads * spec.head_dim
        widths = [spec.width, spec.width, spec.width, qkv, attention, 2 * spec.mlp_width, spec.mlp_width]
        self._activations = [buffer(max_tokens, width) for width in widths]
        self._last = buffer(max_entries, spec.width)
        self.logits = buffer(max_entries, spec.vocab)

    @property
    def page_bytes(self) -> int:
        spec = self.spec
        return spec.layers * 2 * spec.kv_heads * PAGE_TOKENS * spec.head_dim * self.dtype.itemsize

    def new_cache(self, pages: int) -> list[Tensor]:
        shape = (2, pages, self.spec.kv_heads, PAGE_TOKENS, self.spec.head_dim)
        return [self._device.buffer(shape, self.dtype) for _ in self._layers]

    def forward(self, kernels: Kernels, batch: Batch, rows: RowTable, cache: Sequence[Tensor]) -> None:
        """Store the step's KV, and leave the logits after each entry's last token in `self.logits`."""
        tokens, entries, live, eps = len(batch.ids), len(batch.last), batch.live_tokens, self.spec.norm_eps
        hidden, normed, update, qkv, attended, gate_up, gated = (each[:tokens] for each in self._activations)

        kernels.gather(self._embedding, batch.ids, hidden, live)
        for index, (layer, pages) in enumerate(zip(self._layers, cache, strict=True)):
            kernels.rms_norm(hidden, update if index else None, layer.attention_norm, eps, normed, live)
            kernels.linear(normed, layer.qkv.weight, layer.qkv.bias, qkv, live)
            kernels.rotate_and_store(qkv, layer.head_norms, self._rope, pages, batch)
            kernels.attend(qkv, pages, rows, batch, attended)
            kernels.linear(attended, layer.output.weight, layer.output.bias, update, live)
            kernels.rms_norm(hidden, update, layer.mlp_norm, eps, normed, live)
            kernels.linear(normed, layer.gate_up.weight, layer.gate_up.bias, gate_up, live)
            kernels.silu_mul(gate_up, gated, live)
            kernels.linear(gated, layer.down.weight, layer.down.bias, update, live)
        kernels.rms_norm(hidden, update, self._norm, eps, normed, live)
        kernels.gather(normed, batch.last, self._last[:entries], batch.live_entries)
        kernels.linear(self._last[:entries], self._head, None, self.logits[:entries], batch.live_entries)

    def _layer(self, name: str) -> Layer:
        spec, attention, mlp = self.spec, f"{name}.self_attn", f"{name}.mlp"
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        norms = None
        if spec.head_norms:
            query, key = (self._tensor(f"{attention}.{part}_norm.weight", spec.head_dim) for part in "qk")
            norms = HeadNorms(query, key, spec.norm_eps)
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        gate_up = {f"{mlp}.gate_proj": spec.mlp_width, f"{mlp}.up_proj": spec.mlp_width}
        return Layer(
            attention_norm=self._tensor(f"{name}.input_layernorm.weight", spec.width),
            qkv=self._linear(qkv, spec.width, spec.qkv_bias),
            head_norms=norms,
            output=self._linear({f"{attention}.o_proj": spec.width}, queries, spec.output_bias),
            mlp_norm=self._tensor(f"{name}.post_attention_layernorm.weight", spec.width),
            gate_up=self._linear(gate_up, spec.width, spec.mlp_bias),
            down=self._linear({f"{mlp}.down_proj": spec.width}, spec.mlp_width, spec.mlp_bias),
        )

    def _tensor(self, name: str, *shape: int) -> Tensor:
        return self._device.place(self._weights(name, shape).to(self.dtype))

    def _linear(self, outputs: dict[str, int], inputs: int, biased: bool) -> Linear:
        """Projections of the same input become one matrix."""

        def joined(part: str, *rest: int) -> Tensor:
            parts = [self._weights(f"{name}.{part}", (size, *rest)) for name, size in outputs.items()]
            whole = torch.empty((sum(outputs.values()), *rest), dtype=self.dtype, device=parts[0].device)
            for target, source in zip(whole.split(list(outputs.values())), parts, strict=True):
                target.copy_(source)  # torch.cat would import torch's compiler for tensors without values
            return self._device.place(whole)

        return Linear(self._device.kernels.pack(joined("weight", inputs)), joined("bias") if biased else None)
