"""Models that the benchmark knows by name, so that it needs no network, and what a model's step must read."""

from engine.models.spec import RegionSpec, Spec, VisionSpec

SHAPES = {
    "smollm2-135m": Spec(
        vocab=49_152, context=8192, layers=30, width=576, mlp_width=1536, heads=9, kv_heads=3, head_dim=64, tied=True
    ),
    "llama-1b": Spec(
        vocab=128_256, context=8192, layers=16, width=2048, mlp_width=8192, heads=32, kv_heads=8, head_dim=64, tied=True
    ),
    "llama-8b": Spec(
        vocab=128_256, context=8192, layers=32, width=4096, mlp_width=14_336, heads=32, kv_heads=8, head_dim=128
    ),
    "moondream2": Spec(
        vocab=51_200,
        context=2048,
        layers=24,
        width=2048,
        mlp_width=8192,
        heads=32,
        kv_heads=32,
        head_dim=64,
        forward="phi",
        vision=VisionSpec(
            378, 14, 27, 1152, 4304, 16, 1e-5, projector_width=8192, margin=4, most_crops=14, both_ways=True
        ),
        regions=RegionSpec(),
    ),
}


def decode_bytes(spec: Spec, streams: int, context: float, weight_bits: int = 16) -> float:
    """What a decode step cannot help reading: each matrix once, and each stream's keys and values in 16 bits."""
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    layer = spec.width * (2 * queries + 2 * keys + (2 if spec.forward == "phi" else 3) * spec.mlp_width)
    weights = spec.layers * layer + spec.vocab * spec.width
    return weights * weight_bits // 8 + 2 * spec.layers * streams * context * 2 * keys
