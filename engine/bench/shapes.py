"""Models that the benchmark knows by name, so that it needs no network."""

from engine.models.spec import Spec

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
}
