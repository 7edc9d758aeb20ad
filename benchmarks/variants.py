"""The ways of holding one model that a benchmark goes through: other checkpoints of it, and the engine's options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from engine.config import EngineConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Variant:
    model: str
    settings: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        flags = [f"--{name.replace('_', '-')} {value}" for name, value in self.settings.items()]
        return " ".join([Path(self.model).name, *flags])

    @property
    def gguf(self) -> Path | None:
        return Path(self.model) if self.model.endswith(".gguf") else None

    def config(self, **settings: Any) -> EngineConfig:
        return EngineConfig(self.model, device="cpu", **self.settings, **settings)


def variant_options(command: Callable[..., None]) -> Callable[..., None]:
    """The arguments of `variants_of`."""
    for option in [
        click.option("--kv-cache-dtype", multiple=True, help="Also --model with this KV cache. May be repeated."),
        click.option("--quantization", multiple=True, help="Also --model, quantized as it loads. May be repeated."),
        click.option("--model", default=MODEL, help="The model in 16 bits."),
        click.argument("checkpoints", nargs=-1),
    ]:
        command = option(command)
    return command


def variants_of(
    checkpoints: Sequence[str], model: str, quantization: Sequence[str], kv_cache_dtype: Sequence[str]
) -> list[Variant]:
    """The model as it is, if nothing else is named."""
    return [
        *map(Variant, checkpoints),
        *(Variant(model, {"quantization": each}) for each in quantization),
        *(Variant(model, {"kv_cache_dtype": each}) for each in kv_cache_dtype),
    ] or [Variant(model)]
