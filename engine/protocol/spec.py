"""A decoder's sizes and options, whichever architecture's config they were read from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class VisionSpec:
    """A SigLIP tower, and how its patches become tokens. A *visual* is one unbroken run of image tokens.

    With `shuffle` (SmolVLM), each crop is a visual: squares of that many patches a side become tokens.
    Without (Moondream), a visual is the whole picture as one crop, then a grid of tiles that are stitched.
    """

    side: int  # of a crop, in pixels
    patch: int
    layers: int
    width: int
    intermediate_size: int
    heads: int
    norm_eps: float = 1e-6
    shuffle: int = 0
    projector_width: int = 0
    margin: int = 0  # patches that a tile shares with each neighbour, and loses when they are stitched
    most_crops: int = 1  # in a visual
    bidirectional: bool = False  # a prompt's one visual, and all before it, attend to each other

    @property
    def across(self) -> int:
        return self.side // self.patch

    @property
    def patches(self) -> int:
        return self.across**2

    @property
    def patch_bytes(self) -> int:
        return 3 * self.patch**2

    @property
    def group(self) -> int:
        """Lines of the tower's width that the projector reads for one token."""
        return self.shuffle**2 or 2

    @property
    def tokens(self) -> int:
        """In a visual."""
        return self.patches // (self.shuffle**2 or 1)

    def crops(self, grid: tuple[int, int]) -> int:
        return 1 if self.shuffle else 1 + grid[0] * grid[1]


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
    layers: int
    width: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: Llama3Scaling | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    tied: bool = False
    dtype: str = "bfloat16"  # as published
    forward: str = "decoder"  # or phi
    vision: VisionSpec | None = None
    regions: RegionSpec | None = None
