"""What is decided, downloaded and refused before Ray starts: once, and not in every replica."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from deployments.config import ServerConfig
from deployments.local.machine import count_gpus
from deployments.placement import Capacity, place
from engine.models.hub import locate
from engine.pipeline.memory import ENGINE_BYTES, check_memory, weight_bytes

_RAY_BYTES = 400 * 10**6


def settle(config: ServerConfig, progress: Callable[[str], None]) -> ServerConfig:
    """`config` with each model's device, number of replicas and folder. Raises DegasError."""
    gpus = count_gpus() if any(each.engine.device in ("auto", "cuda") for each in config.models) else 0
    models = []
    for model in place(config, Capacity(gpus)).models:
        folder = locate(model.engine.model, weights=model.engine.device != "simulated", progress=progress)
        engine = replace(model.engine, model=str(folder.absolute()))
        models.append(replace(model, engine=engine, served_model_name=model.name))
    # The engines start together, so none of them could tell by itself that there is no room for all.
    on_cpu = [(each.engine, each.bounds[0]) for each in models if each.engine.device == "cpu"]
    weights = sum(copies * weight_bytes(Path(engine.model), engine.dtype) for engine, copies in on_cpu)
    programs = _RAY_BYTES + ENGINE_BYTES * sum(each.bounds[0] for each in models)
    check_memory(
        {"weights": weights, "Ray and the engines": programs}, "take a smaller model or fewer replicas, or free some"
    )
    return replace(config, models=tuple(models))
