"""The forward pass that Llama, Mistral, Qwen and SmolVLM's text model share."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from engine.kernels.interface import Batch, HeadNorms, Kernels, RowTable
from engine.layers.encoder import Encoder
from engine.layers.loader import Linear, Loader
from engine.layers.model import Model, Sizes
from engine.layers.rope import rope_table
from engine.layers.vit import IDEFICS3_NAMES, ViT
from engine.protocol.spec import ModelSpec


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: HeadNorms | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Decoder(Model):
    def __init__(self, spec: ModelSpec, loader: Loader, sizes: Sizes) -> None:
        super().__init__(spec, loader, sizes)
        prefix = "model.text_model" if spec.vision else "model"
        self._embedding = loader.tensor(f"{prefix}.embed_tokens.weight", spec.vocab, spec.width)
        self._layers = [self._layer(f"{prefix}.layers.{index}") for index in range(spec.layers)]
        self._norm = loader.tensor(f"{prefix}.norm.weight", spec.width)
        head = self._embedding if spec.tied else loader.tensor("lm_head.weight", spec.vocab, spec.width)
        self._head = Linear(loader.device.kernels.pack(head), None)
        self._rope = loader.device.place(rope_table(spec, sizes.context))
        if vision := spec.vision:
            name = "model.connector.modality_projection.proj"
            projection = loader.linear({name: spec.width}, vision.width * vision.group, biased=False)
            tower = ViT(vision, IDEFICS3_NAMES, loader, sizes.crops)
            self.encoder = Encoder(tower, [(projection, spec.width)], loader, sizes.feature_slots)

        attention = spec.heads * spec.head_dim
        qkv = attention + 2 * spec.kv_heads * spec.head_dim
        widths = [
            spec.width,
            spec.width,
            spec.width,
            qkv,
            attention,
            2 * spec.intermediate_size,
            spec.intermediate_size,
        ]
        self._activations = [loader.buffer(sizes.tokens, width) for width in widths]
        self.hidden = self._activations[1]
        self._last = loader.buffer(sizes.logits, spec.width), loader.buffer(sizes.logits, attention)

    def forward(self, kernels: Kernels, batch: Batch, rows: RowTable, cache: Sequence[Tensor]) -> Tensor:
        tokens, entries, live, eps = len(batch.ids), len(batch.logits_indices), batch.live_tokens, self.spec.norm_eps
        hidden, normed, update, qkv, attended, gate_up, gated = (each[:tokens] for each in self._activations)

        self._embed(kernels, self._embedding, batch, hidden)
        for index, (layer, pages) in enumerate(zip(self._layers, cache, strict=True)):
            kernels.rms_norm(hidden, update if index else None, layer.attention_norm, eps, normed, live)
            layer.qkv(kernels, normed, qkv, live)
            kernels.rotate_and_store(qkv, layer.head_norms, self._rope, pages, batch)
            kernels.attend(qkv, pages, rows, batch, attended)
            if layer is self._layers[-1] and not batch.decode_only:
                # The KV is stored, and only each entry's last position goes on to the head.
                live, last = batch.live_logits, [each[:entries] for each in self._last]
                kernels.gather(hidden, batch.logits_indices, last[0], live)
                kernels.gather(attended, batch.logits_indices, last[1], live)
                hidden, attended = last
                normed, update, gate_up, gated = (each[:entries] for each in (normed, update, gate_up, gated))
            layer.output(kernels, attended, update, live)
            kernels.rms_norm(hidden, update, layer.mlp_norm, eps, normed, live)
            layer.gate_up(kernels, normed, gate_up, live)
            kernels.silu_mul(gate_up, gated, live)
            layer.down(kernels, gated, update, live)
        kernels.rms_norm(hidden, update, self._norm, eps, normed, live)
        return normed

    def _layer(self, name: str) -> Layer:
        spec, loader, attention, mlp = self.spec, self._loader, f"{name}.self_attn", f"{name}.mlp"
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        norms = None
        if spec.head_norms:
            query, key = (loader.tensor(f"{attention}.{part}_norm.weight", spec.head_dim) for part in "qk")
            norms = HeadNorms(query, key, spec.norm_eps)
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        gate_up = {f"{mlp}.gate_proj": spec.intermediate_size, f"{mlp}.up_proj": spec.intermediate_size}
        return Layer(
            attention_norm=loader.tensor(f"{name}.input_layernorm.weight", spec.width),
            qkv=loader.linear(qkv, spec.width, spec.qkv_bias),
            head_norms=norms,
            output=loader.linear({f"{attention}.o_proj": spec.width}, queries, spec.output_bias),
            mlp_norm=loader.tensor(f"{name}.post_attention_layernorm.weight", spec.width),
            gate_up=loader.linear(gate_up, spec.width, spec.mlp_bias),
            down=loader.linear({f"{mlp}.down_proj": spec.width}, spec.intermediate_size, spec.mlp_bias),
        )
