"""A SigLIP vision transformer: from the bytes of crops to one line of features for each patch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.interface import Kernels
from engine.layers.loader import LayerNorm, Linear, Loader, aligned
from engine.protocol.spec import VisionSpec


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps the tower's tensors. Those from `attention_norm` on are within a block."""

    convolution: bool  # the patch weight is [width, 3, patch, patch]; else it is flat, and positions are [1, ...]
    patches: str
    positions: str
    final_norm: str
    blocks: str
    attention_norm: str
    qkv: tuple[str, ...]
    output: str
    mlp_norm: str


IDEFICS3_NAMES = Names(
    convolution=True,
    patches="model.vision_model.embeddings.patch_embedding",
    positions="model.vision_model.embeddings.position_embedding.weight",
    final_norm="model.vision_model.post_layernorm",
    blocks="model.vision_model.encoder.layers",
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp_norm="layer_norm2",
)
MOONDREAM_NAMES = Names(
    convolution=False,
    patches="model.vision.patch_emb",
    positions="model.vision.pos_emb",
    final_norm="model.vision.post_ln",
    blocks="model.vision.blocks",
    attention_norm="ln1",
    qkv=("attn.qkv",),
    output="attn.proj",
    mlp_norm="ln2",
)


@dataclass(frozen=True)
class Block:
    attention_norm: LayerNorm
    qkv: Linear
    output: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear


class ViT:
    def __init__(self, spec: VisionSpec, names: Names, loader: Loader, most_crops: int) -> None:
        self.spec, self.most_crops = spec, most_crops
        width, inputs, lines = spec.width, aligned(spec.patch_bytes), most_crops * spec.patches
        shape = (width, 3, spec.patch, spec.patch) if names.convolution else (width, spec.patch_bytes)
        weight = loader.read(f"{names.patches}.weight", shape).flatten(1)
        bias = loader.read(f"{names.patches}.bias", (width,))
        self._patches = loader.linear_of(functional.pad(weight, (0, inputs - spec.patch_bytes)), bias)
        table = (spec.patches, width) if names.convolution else (1, spec.patches, width)
        self._positions = loader.tensor(names.positions, *table).view(spec.patches, width)
        self._position_ids = loader.device.place(torch.arange(lines, dtype=torch.int32) % spec.patches)
        self._blocks = [_block(spec, names, loader, f"{names.blocks}.{index}") for index in range(spec.layers)]
        self._norm = loader.layer_norm(names.final_norm, width, spec.norm_eps)
        self.scaled = loader.buffer(lines, inputs)  # the pixels, as `normalise` leaves them
        self._activations = [
            loader.buffer(lines, each) for each in (width, width, width, 3 * width, spec.intermediate_size)
        ]

    def forward(self, kernels: Kernels, crops: int, live: Tensor) -> Tensor:
        """[crops * patches, width], of which `live` lines matter."""
        spec, lines = self.spec, crops * self.spec.patches
        hidden, normed, update, qkv, wide = (each[:lines] for each in self._activations)
        kernels.gather(self._positions, self._position_ids[:lines], hidden, live)
        self._patches(kernels, self.scaled[:lines], update, live)
        for block in self._blocks:
            block.attention_norm(kernels, hidden, (update,), normed, live)
            block.qkv(kernels, normed, qkv, live)
            kernels.attend_crops(qkv, spec.heads, spec.patches, normed, live)
            block.output(kernels, normed, update, live)
            block.mlp_norm(kernels, hidden, (update,), normed, live)
            block.up(kernels, normed, wide, live, gelu=True)
            block.down(kernels, wide, update, live)
        self._norm(kernels, hidden, (update,), normed, live)
        return normed


def _block(spec: VisionSpec, names: Names, loader: Loader, name: str) -> Block:
    width = spec.width
    return Block(
        attention_norm=loader.layer_norm(f"{name}.{names.attention_norm}", width, spec.norm_eps),
        qkv=loader.linear({f"{name}.{part}": 3 * width // len(names.qkv) for part in names.qkv}, width),
        output=loader.linear({f"{name}.{names.output}": width}, width),
        mlp_norm=loader.layer_norm(f"{name}.{names.mlp_norm}", width, spec.norm_eps),
        up=loader.linear({f"{name}.mlp.fc1": spec.intermediate_size}, width),
        down=loader.linear({f"{name}.mlp.fc2": width}, spec.intermediate_size),
    )
