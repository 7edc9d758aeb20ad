"""The sizes of real models, for kernels that are compiled or checked without their weights."""

from engine.models.spec import RegionSpec, Spec, VisionSpec

# vocab, context, layers, width, mlp_width, heads, kv_heads, head_dim
SHAPES = {
    "llama-8b": Spec(128_256, 8192, 32, 4096, 14_336, 32, 8, 128),
    "qwen2.5-7b": Spec(152_064, 8192, 28, 3584, 18_944, 28, 4, 128, qkv_bias=True),
    "qwen3-0.6b": Spec(151_936, 8192, 28, 1024, 3072, 16, 8, 128, head_norms=True, tied=True),
    "smollm2-135m": Spec(49_152, 8192, 30, 576, 1536, 9, 3, 64, tied=True),
    "smolvlm-256m": Spec(
        49_280, 8192, 30, 576, 1536, 9, 3, 64, vision=VisionSpec(512, 16, 12, 768, 3072, 12, shuffle=4)
    ),
    "moondream2": Spec(
        51_200,
        2048,
        24,
        2048,
        8192,
        32,
        32,
        64,
        forward="phi",
        regions=RegionSpec(),
        vision=VisionSpec(378, 14, 27, 1152, 4304, 16, projector_width=8192, margin=4, most_crops=13, both_ways=True),
    ),
    # No model has these: nothing is a power of two, or the heads are as large as any.
    "odd": Spec(32_003, 2048, 2, 1000, 2600, 10, 2, 80, head_norms=True),
    "large-heads": Spec(32_000, 2048, 2, 2048, 4096, 8, 1, 256),
}
