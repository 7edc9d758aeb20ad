"""How llama.cpp's converter writes each family that Degas implements."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from engine.protocol.names import LayerNames, WeightNames

NAMES = WeightNames(
    embedding="token_embd.weight",
    layers=LayerNames(
        prefix="blk",
        attention_norm="attn_norm",
        qkv=("attn_q", "attn_k", "attn_v"),
        qk_norms=("attn_q_norm", "attn_k_norm"),
        output="attn_output",
        mlp_norm="ffn_norm",
        up=("ffn_gate", "ffn_up"),
        down="ffn_down",
    ),
    norm="output_norm",
    head="output",
)

# config.json's keys, and the metadata's, which follow the architecture's name.
COUNTS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "vocab_size": "vocab_size",
}
NUMBERS = {"rms_norm_eps": "attention.layer_norm_rms_epsilon", "rope_theta": "rope.freq_base"}


@dataclass(frozen=True)
class Architecture:
    model_type: str  # a key of FAMILIES
    flags: Mapping[str, str] = field(default_factory=dict)  # config.json's, each true if the file has this tensor
    interleaved: tuple[str, ...] = ()  # projections in which the lines of a head's two halves take turns
    rope_divisors: str | None = None  # a tensor that the file may have, with a divisor for each pair's speed
    names: WeightNames = NAMES
    counts: Mapping[str, str] = field(default_factory=COUNTS.copy)
    numbers: Mapping[str, str] = field(default_factory=NUMBERS.copy)


# By general.architecture. Mistral is written as llama.
ARCHITECTURES = {
    "llama": Architecture(
        "llama",
        flags={"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"},
        interleaved=("attn_q", "attn_k"),
        rope_divisors="rope_freqs.weight",
    ),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", flags={"attention_bias": "blk.0.attn_q.bias"}),
}
