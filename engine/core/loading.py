"""All that the engine needs of a model."""

from dataclasses import dataclass, field
from pathlib import Path

from engine.checkpoint.hub import Progress, quiet
from engine.layers.shards import Shards
from engine.layers.weights import Weights, no_weights
from engine.models.families import locate_model, read_model
from engine.protocol.spec import ModelSpec


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    weights: Weights
    end_tokens: tuple[int, ...] = ()
    sampling_defaults: dict[str, float] = field(default_factory=dict)  # by SamplingParams' names
    folder: Path | None = None


def open_checkpoint(
    model: str, *, weights: bool = True, revision: str | None = None, progress: Progress = quiet
) -> Checkpoint:
    """Find or download a model, and check it. Raises DegasError. With `weights` false, none are read or fetched."""
    folder = locate_model(model, weights=weights, revision=revision, progress=progress)
    spec, generation = read_model(folder)
    if not weights:
        return Checkpoint(spec, no_weights, *generation, folder)
    shards = Shards(folder, spec)
    return Checkpoint(shards.spec, shards, *generation, folder)
