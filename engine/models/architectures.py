"""The architectures that Degas implements."""

from collections.abc import Callable
from pathlib import Path

from engine.checkpoint.config_reader import ConfigReader
from engine.checkpoint.folder import read_json
from engine.models import idefics3, llama, mistral, moondream, qwen2, qwen3
from engine.protocol.spec import ModelSpec

# model_type: (the class in `architectures`, the config's reader)
ARCHITECTURES: dict[str, tuple[str, Callable[[ConfigReader], ModelSpec]]] = {
    "llama": ("LlamaForCausalLM", llama.read),
    "mistral": ("MistralForCausalLM", mistral.read),
    "qwen2": ("Qwen2ForCausalLM", qwen2.read),
    "qwen3": ("Qwen3ForCausalLM", qwen3.read),
    "idefics3": ("Idefics3ForConditionalGeneration", idefics3.read),
    "smolvlm": ("SmolVLMForConditionalGeneration", idefics3.read),
    moondream.MODEL_TYPE: ("HfMoondream", moondream.read),
}


def read_spec(folder: Path) -> ModelSpec:
    """Raises DegasError, naming the key, if config.json asks for anything that is not implemented."""
    config = ConfigReader(folder / "config.json", read_json(folder / "config.json"))
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        remote = "; Degas never runs the code that auto_map names" if config.get("auto_map") else ""
        raise config.invalid("model_type", f"one of {', '.join(ARCHITECTURES)}{remote}")
    name, read = ARCHITECTURES[kind]
    spec = read(config)
    # A reward model or a classifier has the same model_type and another head. Early Llamas spell LLaMA.
    classes = config.get("architectures", [])
    if not isinstance(classes, list) or any(str(each).lower() != name.lower() for each in classes):
        raise config.unsupported("architectures", f"any {kind} model but {name}")
    return spec
