"""config.json and generation_config.json, from a GGUF file's metadata."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from engine.checkpoint.config_reader import ConfigReader
from engine.checkpoint.gguf.architectures import ARCHITECTURES, Architecture
from engine.checkpoint.gguf.header import Entry
from engine.errors import DegasError

_NOT_MODELS = {
    "adapter": "an adapter, such as a LoRA; merge it into its base model with llama-export-lora, and serve that",
    "mmproj": "the vision encoder (mmproj) of a model; give the model's own file, which Degas serves for text only",
    "imatrix": "an importance matrix, which is for quantizing; give a model's file",
}
# An architecture's keys that are not read: (the feature, the values that leave it off). Any other key is refused.
_OFF: dict[str, tuple[Any, ...]] = {
    "expert_count": ("a mixture of experts", 0),
    "expert_used_count": ("a mixture of experts", 0),
    "rope.scaling.type": ("rotary scaling other than Llama 3's", "none", "linear"),
    "rope.scaling.factor": ("rotary scaling other than Llama 3's", 0, 1),
    "rope.scaling.attn_factor": ("rotary scaling other than Llama 3's", 1),
    "rope.scale_linear": ("rotary scaling other than Llama 3's", 0, 1),
    "attention.causal": ("bidirectional attention", True),
    "pooling_type": ("embedding and ranking models", 0),
    "tensor_data_layout": ("other layouts of tensors", "reference", "Meta AI original pth"),
}
_CHECKED = ("attention.value_length", "rope.dimension_count", "attention.sliding_window")
_WITHOUT_EFFECT = ("rope.scaling.finetuned", "rope.scaling.original_context_length", "attention.layer_norm_epsilon")
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def within(metadata: ConfigReader, prefix: str) -> ConfigReader:
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    return replace(metadata, values=values, within=prefix)


def architecture_of(metadata: ConfigReader) -> str:
    """A key of ARCHITECTURES. Raises DegasError."""
    name = metadata.get("general.architecture")
    kind = {"clip": "mmproj", "controlvector": "adapter"}.get(str(name), str(metadata.get("general.type")))
    if kind in _NOT_MODELS:
        raise DegasError(f"{metadata.path} is {_NOT_MODELS[kind]}")
    metadata.require("general.type", "files other than models", "model")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise metadata.invalid("general.architecture", f"one of {', '.join(ARCHITECTURES)}")
    metadata.require("general.quantization_version", "versions of the quantized types other than 2", 2)
    return name


def model_config(metadata: ConfigReader, name: str, tensors: Mapping[str, Entry], vocab: int) -> dict[str, Any]:
    architecture, own = ARCHITECTURES[name], within(metadata, f"{name}.")
    _refuse_extensions(own, architecture)
    heads = own.count("attention.head_count")
    defaults = {
        "attention.head_count_kv": heads,
        "attention.key_length": own.count("embedding_length") // heads,
        "rope.freq_base": 10_000.0,
        "vocab_size": vocab,
    }
    own = own.with_defaults(**defaults)
    _check_sizes(own, len(tensors), vocab)
    matrices = {entry.kind.name for entry in tensors.values() if len(entry.shape) > 1}
    return {
        "model_type": architecture.model_type,
        "dtype": "float16" if matrices - {"F32"} == {"F16"} else "bfloat16",
        "tie_word_embeddings": f"{architecture.names.head}.weight" not in tensors,
        **{key: own.count(source) for key, source in architecture.counts.items()},
        **{key: own.number(source) for key, source in architecture.numbers.items()},
        **{key: tensor in tensors for key, tensor in architecture.flags.items()},
    }


def sampling_defaults(metadata: ConfigReader) -> dict[str, Any]:
    sampling = within(metadata, "general.sampling.")
    sampling.require("mirostat", "Mirostat sampling", 0)
    sampling.require("xtc_probability", "XTC sampling", 0)
    return {key: sampling.get(source) for key, source in _SAMPLING.items() if source in sampling.values}


def _refuse_extensions(own: ConfigReader, architecture: Architecture) -> None:
    for key, (feature, *off) in _OFF.items():
        own.require(key, feature, *off)
    known = {*architecture.counts.values(), *architecture.numbers.values(), *_OFF, *_CHECKED, *_WITHOUT_EFFECT}
    for key in sorted(own.values.keys() - known):
        own.require(key, "that option")


def _check_sizes(own: ConfigReader, tensors: int, vocab: int) -> None:
    heads, head_dim = own.count("attention.head_count"), own.count("attention.key_length")
    if heads % own.count("attention.head_count_kv"):
        raise own.invalid("attention.head_count_kv", f"a divisor of attention.head_count ({heads})")
    if head_dim % 2:
        raise own.invalid("attention.key_length", "even")
    if own.count("block_count") > tensors:
        raise own.invalid("block_count", f"less than the number of tensors, which is {tensors:,}")
    if own.count("vocab_size") != vocab:
        raise own.invalid("vocab_size", f"the number of tokens, {vocab:,}")
    own.require("attention.value_length", "values of another size than the keys", head_dim)
    own.require("rope.dimension_count", "partial rotation", head_dim)
    if own.get("attention.sliding_window") and own.count("attention.sliding_window") < own.count("context_length"):
        raise own.unsupported("attention.sliding_window", "sliding-window attention")
