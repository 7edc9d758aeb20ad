"""Mistral without a sliding window: 7B from v0.2 on, Nemo and Small."""

from engine.checkpoint.config_reader import ConfigReader
from engine.models.decoder_config import decoder_spec, refuse_sliding_window
from engine.protocol.spec import ModelSpec


def read(config: ConfigReader) -> ModelSpec:
    config = config.with_defaults(
        vocab_size=32_000,
        intermediate_size=14_336,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        sliding_window=4096,
    )
    refuse_sliding_window(config)
    return decoder_spec(config)
