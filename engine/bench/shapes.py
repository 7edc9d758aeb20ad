"""Models that the benchmark knows by name, so that it needs no network, and what a model's step must read."""

from engine.protocol.spec import ModelSpec, RegionSpec, VisionSpec

SHAPES = {
    "smollm2-135m": ModelSpec(
        vocab=49_152,
        context=8192,
        layers=30,
        width=576,
        intermediate_size=1536,
        heads=9,
        kv_heads=3,
        head_dim=64,
        tied=True,
    ),
    "llama-1b": ModelSpec(
        vocab=128_256,
        context=8192,
        layers=16,
        width=2048,
        intermediate_size=8192,
        heads=32,
        kv_heads=8,
        head_dim=64,
        tied=True,
    ),
    "llama-8b": ModelSpec(
        vocab=128_256, context=8192, layers=32, width=4096, intermediate_size=14_336, heads=32, kv_heads=8, head_dim=128
    ),
    "moondream2": ModelSpec(
        vocab=51_200,
        context=2048,
        layers=24,
        width=2048,
        intermediate_size=8192,
        heads=32,
        kv_heads=32,
        head_dim=64,
        forward="phi",
        vision=VisionSpec(
            378, 14, 27, 1152, 4304, 16, 1e-5, projector_width=8192, margin=4, most_crops=14, bidirectional=True
        ),
        regions=RegionSpec(),
    ),
}


def decode_bytes(spec: ModelSpec, streams: int, context: float, weight_bits: int = 16) -> float:
    """What a decode step cannot help reading: each matrix once, and each stream's keys and values in 16 bits."""
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    layer = spec.width * (2 * queries + 2 * keys + (2 if spec.forward == "phi" else 3) * spec.intermediate_size)
    weights = spec.layers * layer + spec.vocab * spec.width
    return weights * weight_bits // 8 + 2 * spec.layers * streams * context * 2 * keys
