"""SmolVLM and Idefics3: a Llama that reads the patches of a SigLIP tower, several to a token."""

from dataclasses import replace

from engine.checkpoint.config_reader import ConfigReader
from engine.models import llama
from engine.models.family import stored_dtype
from engine.protocol.spec import ModelSpec, VisionSpec


def read(config: ConfigReader) -> ModelSpec:
    text = config.section("text_config")
    text.require("model_type", "text models other than llama", "llama")
    spec = llama.read(text)
    tied, dtype = config.flag("tie_word_embeddings"), stored_dtype(config, spec.dtype)
    return replace(spec, tied=tied, dtype=dtype, vision=_vision(config.with_defaults(scale_factor=2)))


def _vision(config: ConfigReader) -> VisionSpec:
    tower = config.section("vision_config").with_defaults(layer_norm_eps=1e-6, num_attention_heads=16, image_size=224)
    tower.require("hidden_act", "activations other than gelu_pytorch_tanh", "gelu_pytorch_tanh", "gelu_new")
    tower.require("num_channels", "pictures other than RGB", 3)
    spec = VisionSpec(
        side=tower.count("image_size"),
        patch=tower.count("patch_size", 32),
        layers=tower.count("num_hidden_layers", 12),
        width=tower.count("hidden_size", 1152),
        intermediate_size=tower.count("intermediate_size", 3072),
        heads=tower.count("num_attention_heads"),
        norm_eps=tower.number("layer_norm_eps"),
        shuffle=config.count("scale_factor"),
    )
    if spec.width % spec.heads:
        raise tower.invalid("num_attention_heads", f"a divisor of hidden_size ({spec.width})")
    if not spec.across:
        raise tower.invalid("image_size", f"at least patch_size ({spec.patch})")
    if spec.across % spec.shuffle:
        raise config.invalid("scale_factor", f"a divisor of the patches along a tile's side ({spec.across})")
    return spec
