"""Qwen3's dense models: Qwen2 with a norm on each query and key head, and usually no bias."""

from dataclasses import replace

from engine.checkpoint.config_reader import ConfigReader
from engine.models import qwen2
from engine.protocol.spec import ModelSpec


def read(config: ConfigReader) -> ModelSpec:
    biased = config.flag("attention_bias")
    spec = qwen2.read(config.with_defaults(head_dim=128))
    return replace(spec, head_norms=True, qkv_bias=biased, output_bias=biased)
