"""What the configs of Llama, Mistral and Qwen spell alike."""

from dataclasses import fields, replace
from typing import Any

from engine.checkpoint.config_reader import ConfigReader
from engine.protocol.spec import Llama3Scaling, ModelSpec, RopeScaling, dense_spec

_DTYPES = ("bfloat16", "float16", "float32")
_ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
_ROPE_KEYS |= {field.name for field in fields(Llama3Scaling)}


def decoder_spec(config: ConfigReader, **options: Any) -> ModelSpec:
    """The sizes, norms and rotation. A family adds its defaults to `config`, and `options` of `dense_spec`."""
    config = config.with_defaults(
        hidden_size=4096, num_hidden_layers=32, num_attention_heads=32, rms_norm_eps=1e-6, rope_theta=10_000.0
    )
    _refuse_extensions(config)
    size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, head_dim = config.count("num_key_value_heads", heads), config.count("head_dim", size // heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if head_dim % 2:
        raise config.with_defaults(head_dim=head_dim).invalid("head_dim", "even")
    theta, scaling = _rope(config, head_dim)
    return dense_spec(
        vocab=config.count("vocab_size"),
        context=config.count("max_position_embeddings"),
        layers=config.count("num_hidden_layers"),
        hidden_size=size,
        intermediate_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=config.number("rms_norm_eps"),
        rope_theta=theta,
        rope_scaling=scaling,
        tied=config.flag("tie_word_embeddings"),
        dtype=stored_dtype(config, "float32"),
        **options,
    )


def stored_dtype(config: ConfigReader, default: str) -> str:
    key = "dtype" if config.get("dtype") else "torch_dtype"
    config.require(key, f"weights other than {', '.join(_DTYPES)}", *_DTYPES)
    return config.get(key, default)


def refuse_sliding_window(config: ConfigReader) -> None:
    """A window as long as the context hides nothing."""
    if config.get("sliding_window") is not None:
        window = config.count("sliding_window")
        if window < config.count("max_position_embeddings"):
            advice = f"to serve within one window, set max_position_embeddings to {window}"
            raise config.unsupported("sliding_window", f"sliding-window attention; {advice}")


def _refuse_extensions(config: ConfigReader) -> None:
    config.require("hidden_act", "activations other than silu", "silu", "swish")
    config.require("rope_interleaved", "interleaved rotary pairs", False)
    config.require("use_mrope", "multimodal rotary positions", False)
    config.require("is_causal", "bidirectional attention", True)
    config.require("use_bidirectional_attention", "bidirectional attention", False)
    config.require("dual_chunk_attention_config", "dual chunk attention", {})
    config.require("clip_qkv", "clipping of queries, keys and values")
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        config.require(name, "soft capping")
    kinds = config.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise config.unsupported("layer_types", "layers other than full_attention")


def _rope(config: ConfigReader, head_dim: int) -> tuple[float, RopeScaling | None]:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(values := config.get(key, {}), dict):
        raise config.invalid(key, "an object or null")
    rope = replace(config, values=values).with_defaults(
        rope_type=values.get("type"),
        rope_theta=config.get("rope_theta"),
        partial_rotary_factor=config.get("partial_rotary_factor"),
        original_max_position_embeddings=config.get("max_position_embeddings"),
    )
    if values.keys() == {"rope_type", "divisors"} and rope.get("rope_type") == "divisors":  # from a GGUF file
        return rope.number("rope_theta"), rope.numbers("divisors", head_dim // 2)
    rope.require("rope_type", "rotary scaling other than llama3", "default", "llama3")
    rope.require("partial_rotary_factor", "partial rotation", 1)
    for name in sorted(values.keys() - _ROPE_KEYS):
        rope.require(name, f"that option of {key}")
    if rope.get("rope_type") != "llama3":
        rope.require("factor", "rotary scaling without a rope_type of llama3", 1)
        return rope.number("rope_theta"), None
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.invalid("high_freq_factor", f"above low_freq_factor ({low})")
    original = rope.count("original_max_position_embeddings")
    return rope.number("rope_theta"), Llama3Scaling(rope.number("factor"), low, high, original)
