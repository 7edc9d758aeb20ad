"""Which device each model's replicas take and how many there may be, decided from what the cluster has."""

from dataclasses import dataclass, replace
from typing import Literal

from deployments.config.classes import ModelConfig, ServerConfig
from engine.errors import DegasError

NO_GPU = "device cuda needs a GPU and a CUDA build of torch, and none was found; try device cpu"


@dataclass(frozen=True)
class Capacity:
    gpus: int = 0
    cpus: int | None = None  # None in the private cluster of `degas serve`, where only real GPUs are reserved
    grows: bool = False  # nodes join on demand, so nothing is refused
    gpus_to_come: bool = False

    def takes_gpu(self, model: ModelConfig) -> bool:
        device = model.engine.device
        return device == "cuda" or (device == "simulated" and self.gpus > 0 and self.cpus is not None)

    def takes_cpu(self, model: ModelConfig) -> bool:
        """Asking for one keeps a replica off a head that has none, and makes Ray's autoscaler add a node."""
        return self.cpus is not None and not self.takes_gpu(model)


def place(config: ServerConfig, capacity: Capacity) -> ServerConfig:
    """`config` with every device and every number of replicas decided. Raises DegasError if they do not fit."""
    auto: Literal["cuda", "cpu"] = "cuda" if capacity.gpus or capacity.gpus_to_come else "cpu"
    models = [
        replace(each, engine=replace(each.engine, device=auto)) if each.engine.device == "auto" else each
        for each in config.models
    ]
    on_gpus = [each for each in models if capacity.takes_gpu(each)]
    if not capacity.grows:
        _check(on_gpus, [each for each in models if capacity.takes_cpu(each)], capacity)

    # The models that state no limit share the GPUs that the others leave.
    most = {each.name: each.bounds[1] for each in models}
    unlimited = [each.name for each in on_gpus if not each.replicas and not each.max_replicas]
    if unlimited and not capacity.grows:
        for _ in range(capacity.gpus - sum(each.bounds[1] for each in on_gpus)):
            most[min(unlimited, key=most.__getitem__)] += 1
    placed = (
        replace(each, max_replicas=most[each.name]) if each.scales else replace(each, replicas=most[each.name])
        for each in models
    )
    return replace(config, models=tuple(placed))


def surge_percent(model: ModelConfig, config: ServerConfig, capacity: Capacity) -> int:
    """The share of a model's replicas that a redeploy starts before it stops old ones.

    0 without room for them, since Serve would wait for that room for ever. Then old replicas stop first.
    """
    takes, have = (capacity.takes_gpu, capacity.gpus)
    if not takes(model):
        takes, have = capacity.takes_cpu, capacity.cpus or 0
    if capacity.grows or not takes(model):
        return 100
    spare = have - sum(each.bounds[1] for each in config.models if takes(each))
    return max(0, min(100, 100 * spare // model.bounds[1]))


def _check(on_gpus: list[ModelConfig], on_cpus: list[ModelConfig], capacity: Capacity) -> None:
    if on_gpus and not capacity.gpus:
        if capacity.cpus is None:
            raise DegasError(NO_GPU)
        raise DegasError("device cuda needs a GPU, and the Ray cluster has none; add a node with one, or try cpu")
    if (wanted := sum(each.bounds[1] for each in on_gpus)) > capacity.gpus:
        asks = ", ".join(f"{_key(each, 'max_replicas')} is {each.bounds[1]} for {each.name}" for each in on_gpus)
        raise DegasError(f"{asks}; that takes {wanted} GPUs, one each, and there are {capacity.gpus}; ask for fewer")
    if (wanted := sum(max(1, each.bounds[0]) for each in on_cpus)) > (capacity.cpus or 0):
        asks = ", ".join(f"{_key(each, 'min_replicas')} is {each.bounds[0]} for {each.name}" for each in on_cpus)
        raise DegasError(f"{asks}; that takes {wanted} of the Ray cluster's CPUs and there are {capacity.cpus}")


def _key(model: ModelConfig, preferred: str) -> str:
    keys = (preferred, "min_replicas", "replicas")
    return next((key for key in keys if getattr(model, key) is not None), "replicas")
