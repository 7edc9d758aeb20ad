"""A model as data: its sizes and the kind of each block, whichever family's config they were read from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from engine.protocol.layout import PAGE_TOKENS
from engine.protocol.merging import Grid, Shuffle, Stitch
from engine.protocol.names import WeightNames

NormKind = Literal["rms", "layer"]
Activation = Literal["silu_gated", "gelu"]
Residual = Literal["serial", "parallel"]  # the MLP follows attention with a norm of its own, or both read one norm


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


RopeScaling = Llama3Scaling | tuple[float, ...]  # or a divisor for each pair's speed, as GGUF keeps it


@dataclass(frozen=True)
class RopeSpec:
    theta: float
    scaling: RopeScaling | None
    dim: int  # how many of a head's leading values rotate


@dataclass(frozen=True)
class NormSpec:
    kind: NormKind
    eps: float


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False


@dataclass(frozen=True)
class MlpSpec:
    intermediate_size: int
    activation: Activation = "silu_gated"
    bias: bool = False


@dataclass(frozen=True)
class LayerSpec:
    norm: NormSpec
    attention: AttentionSpec
    mlp: MlpSpec
    residual: Residual = "serial"


@dataclass(frozen=True)
class KVGroup:
    """Layers whose pages of the KV cache are alike."""

    layers: tuple[int, ...]
    kv_heads: int
    head_dim: int

    @property
    def page_values(self) -> int:
        """The keys and values of one page, in all of its layers."""
        return len(self.layers) * 2 * self.kv_heads * PAGE_TOKENS * self.head_dim


@dataclass(frozen=True)
class VisionSpec:
    """A SigLIP transformer over square crops, and how the patches of an image's crops become its tokens."""

    side: int  # of a crop, in pixels
    patch: int
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    merge: Shuffle | Stitch
    norm_eps: float = 1e-6
    projector_sizes: tuple[int, ...] = ()  # of its inner layers, each of which a GELU follows
    projector_bias: bool = False
    most_crops: int = 1  # in an image
    most_bidirectional: int = 0  # positions that attend to each other around an image; 0 if all are causal

    @property
    def layer(self) -> LayerSpec:
        """Each of the transformer's. Its positions are learned, so nothing rotates."""
        sizes = self.heads, self.heads, self.hidden_size // self.heads
        attention = AttentionSpec(*sizes, RopeSpec(1, None, dim=0), qkv_bias=True, output_bias=True)
        return LayerSpec(NormSpec("layer", self.norm_eps), attention, MlpSpec(self.intermediate_size, "gelu", True))

    @property
    def across(self) -> int:
        return self.side // self.patch

    @property
    def patches(self) -> int:
        """In a crop."""
        return self.across**2

    @property
    def patch_bytes(self) -> int:
        return 3 * self.patch**2

    @property
    def most_sources(self) -> int:
        return self.merge.most_sources(self.across, self.most_crops)

    @property
    def most_tokens(self) -> int:
        """In an image."""
        return self.tokens(self.most_crops)

    def crops(self, grid: Grid) -> int:
        return self.merge.crops(grid)

    def tokens(self, crops: int) -> int:
        """Of an image with that many crops."""
        return self.merge.tokens(self.across, crops)


@dataclass(frozen=True)
class RegionSpec:
    intermediate_size: int = 8192
    coordinate_features: int = 128
    size_features: int = 256
    coordinate_token: int = 5
    size_token: int = 6
    end_token: int = 0


@dataclass(frozen=True)
class ModelSpec:
    vocab: int
    context: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]  # the final norm is of the last one's kind
    tied: bool = False
    head_bias: bool = False
    dtype: str = "bfloat16"  # as published
    vision: VisionSpec | None = None
    regions: RegionSpec | None = None
    draft_vocab: int = 0  # only in a speculator: how many of the tokens its head scores
    names: WeightNames = field(default_factory=WeightNames)

    @property
    def kv_groups(self) -> list[KVGroup]:
        alike: dict[tuple[int, int], list[int]] = {}
        for index, layer in enumerate(self.layers):
            alike.setdefault((layer.attention.kv_heads, layer.attention.head_dim), []).append(index)
        return [KVGroup(tuple(layers), *sizes) for sizes, layers in alike.items()]


def dense_spec(
    vocab: int,
    context: int,
    layers: int,
    hidden_size: int,
    intermediate_size: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    *,
    norm: NormKind = "rms",
    norm_eps: float = 1e-5,
    rope_theta: float = 10_000.0,
    rope_scaling: RopeScaling | None = None,
    rope_dim: int | None = None,
    qk_norm: bool = False,
    qkv_bias: bool = False,
    output_bias: bool = False,
    activation: Activation = "silu_gated",
    mlp_bias: bool = False,
    residual: Residual = "serial",
    **fields: Any,
) -> ModelSpec:
    """A model of equal layers, by default Llama's. `fields` are ModelSpec's own."""
    rope = RopeSpec(rope_theta, rope_scaling, rope_dim or head_dim)
    attention = AttentionSpec(heads, kv_heads, head_dim, rope, qk_norm, qkv_bias, output_bias)
    layer = LayerSpec(NormSpec(norm, norm_eps), attention, MlpSpec(intermediate_size, activation, mlp_bias), residual)
    return ModelSpec(vocab, context, hidden_size, (layer,) * layers, **fields)
