"""Qwen2 and Qwen2.5: a bias on the queries, keys and values."""

from typing import Any

from engine.checkpoint.config_reader import ConfigReader
from engine.models.decoder_config import decoder_spec, refuse_sliding_window
from engine.protocol.spec import ModelSpec


def read(config: ConfigReader) -> ModelSpec:
    return qwen_spec(config, qkv_bias=True)


def qwen_spec(config: ConfigReader, **options: Any) -> ModelSpec:
    config = config.with_defaults(
        vocab_size=151_936,
        intermediate_size=22_016,
        num_key_value_heads=32,
        max_position_embeddings=32_768,
        sliding_window=4096,
        max_window_layers=28,
    )
    spec = decoder_spec(config, **options)
    # Published configs give a window and leave it switched off. Switched on, it spares the first layers.
    spared = config.get("max_window_layers")
    if config.flag("use_sliding_window") and not (isinstance(spared, int) and spared >= len(spec.layers)):
        refuse_sliding_window(config)
    return spec
