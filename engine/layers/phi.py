"""Moondream 2's forward pass: a Phi decoder, whose attention and MLP read one norm side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.kernels.interface import Batch, Kernels, RowTable
from engine.layers.encoder import Encoder
from engine.layers.loader import LayerNorm, Linear, Loader
from engine.layers.model import Model, Sizes
from engine.layers.regions import RegionHeads
from engine.layers.rope import rope_table
from engine.layers.vit import MOONDREAM_NAMES, ViT
from engine.protocol.spec import ModelSpec


@dataclass(frozen=True)
class Layer:
    norm: LayerNorm
    qkv: Linear
    output: Linear
    up: Linear
    down: Linear


class Phi(Model):
    def __init__(self, spec: ModelSpec, loader: Loader, sizes: Sizes) -> None:
        super().__init__(spec, loader, sizes)
        vision, width = spec.vision, spec.width
        assert vision and spec.regions
        self._embedding = loader.tensor("model.text.wte", spec.vocab, width)
        self._layers = [self._layer(f"model.text.blocks.{index}") for index in range(spec.layers)]
        self._norm = loader.layer_norm("model.text.post_ln", width, spec.norm_eps)
        self._head = loader.linear({"model.text.lm_head": spec.vocab}, width)
        self._rope = loader.device.place(_half_rotary_table(spec, sizes.context))

        inner = vision.projector_width
        projector = [
            (loader.linear({"model.vision.proj_mlp.fc1": inner}, vision.width * vision.group), inner),
            (loader.linear({"model.vision.proj_mlp.fc2": width}, inner), width),
        ]
        tower = ViT(vision, MOONDREAM_NAMES, loader, sizes.crops)
        self.encoder = Encoder(tower, projector, loader, sizes.feature_slots)
        self.regions = RegionHeads(spec.regions, width, loader, sizes.tokens, sizes.logits)

        widths = [width, width, width, width, 3 * width, width, spec.intermediate_size]
        self._activations = [loader.buffer(sizes.tokens, each) for each in widths]
        self.hidden = loader.buffer(sizes.logits, width)

    def forward(self, kernels: Kernels, batch: Batch, rows: RowTable, cache: Sequence[Tensor]) -> Tensor:
        tokens, entries, live = len(batch.ids), len(batch.logits_indices), batch.live_tokens
        hidden, normed, from_attention, from_mlp, qkv, attended, wide = (each[:tokens] for each in self._activations)

        self._embed(kernels, self._embedding, batch, hidden)
        updates: tuple[Tensor, ...] = ()
        for layer, pages in zip(self._layers, cache, strict=True):
            layer.norm(kernels, hidden, updates, normed, live)
            layer.qkv(kernels, normed, qkv, live)
            kernels.rotate_and_store(qkv, None, self._rope, pages, batch)
            kernels.attend(qkv, pages, rows, batch, attended)
            layer.output(kernels, attended, from_attention, live)
            layer.up(kernels, normed, wide, live, gelu=True)
            layer.down(kernels, wide, from_mlp, live)
            updates = from_attention, from_mlp
        self._norm(kernels, hidden, updates, normed, live)
        assert self.regions
        kernels.gather(hidden, batch.logits_indices, self.regions.hidden[:entries], batch.live_logits)
        kernels.gather(normed, batch.logits_indices, self.hidden[:entries], batch.live_logits)
        return self.hidden[:entries]

    def _layer(self, name: str) -> Layer:
        spec, loader, width = self.spec, self._loader, self.spec.width
        weight = loader.read(f"{name}.attn.qkv.weight", (3 * width, width))
        bias = loader.read(f"{name}.attn.qkv.bias", (3 * width,))
        order = _rotary_order(spec).to(weight.device)
        return Layer(
            norm=loader.layer_norm(f"{name}.ln", width, spec.norm_eps),
            qkv=loader.linear_of(weight.index_select(0, order), bias.index_select(0, order)),
            output=loader.linear({f"{name}.attn.proj": width}, width),
            up=loader.linear({f"{name}.mlp.fc1": spec.intermediate_size}, width),
            down=loader.linear({f"{name}.mlp.fc2": width}, spec.intermediate_size),
        )


# Phi rotates only the first half of a head, pairing its first quarter with its second. The kernels pair values
# half a head apart. So queries and keys swap their second and third quarters, which changes no score, and the
# pairs that do not rotate get an angle of zero.


def _rotary_order(spec: ModelSpec) -> Tensor:
    order = torch.arange(3 * spec.width).view(3, spec.heads, 4, spec.head_dim // 4)
    order[:2] = order[:2, :, [0, 2, 1, 3]]
    return order.flatten()


def _half_rotary_table(spec: ModelSpec, positions: int) -> Tensor:
    cos, sin = rope_table(replace(spec, head_dim=spec.head_dim // 2), positions).chunk(2, dim=1)
    return torch.cat([cos, torch.ones_like(cos), sin, torch.zeros_like(sin)], dim=1)
