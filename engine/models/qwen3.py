"""Qwen3's dense models: Qwen2 with a norm on each query and key head, and usually no bias."""

from engine.checkpoint.config_reader import ConfigReader
from engine.models.qwen2 import qwen_spec
from engine.protocol.spec import ModelSpec


def read(config: ConfigReader) -> ModelSpec:
    biased = config.flag("attention_bias")
    return qwen_spec(config.with_defaults(head_dim=128), qk_norm=True, qkv_bias=biased, output_bias=biased)
