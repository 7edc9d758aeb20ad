"""Refusing a model that cannot be served, in seconds: before its weights are downloaded or torch is imported."""

import math
import shutil
from dataclasses import dataclass, replace

from engine.checkpoint.contents import check_tokenizer
from engine.checkpoint.hub import Progress, Source, quiet
from engine.checkpoint.parameters import published_shapes
from engine.checkpoint.tensors import matched
from engine.config import EngineConfig
from engine.core.limits import limits_for
from engine.core.memory import check_fit
from engine.errors import DegasError
from engine.models.families import find_model, read_model
from engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Vetted:
    config: EngineConfig  # with the commit as its revision, if the model is on the hub
    source: Source
    tokenizer: Tokenizer
    parameters: list[int]  # of each tensor

    def download(self, progress: Progress = quiet) -> EngineConfig:
        """The config with a folder as its model, if this machine has room. The simulated device gets no weights."""
        folder = self.source.folder
        if self.config.device != "simulated":
            check_fit(self.parameters, self.config.dtype, self.config.device)
            self._check_disk()
            self.source.download(progress)
        return replace(self.config, model=str(folder.absolute()), revision=None)

    def _check_disk(self) -> None:
        """Only before a first download: a later commit may share its weights with one that is in the cache."""
        files = self.source.files
        if self.source.commit and not any(files.parent.glob("*/*.safetensors")):
            size, free = 2 * sum(self.parameters), shutil.disk_usage(files).free
            if size > free:
                raise DegasError(
                    f"the weights of {self.config.model} take {size / 1e9:,.1f} GB or more, and the disk of "
                    f"{files.parents[2]} has {free / 1e9:,.1f} GB free; free some, or set HF_HOME to another"
                )


def vet(config: EngineConfig, progress: Progress = quiet) -> Vetted:
    """Make every check of an engine's start that needs no device. Raises DegasError."""
    weights = config.device != "simulated"
    source = find_model(config.model, weights=weights, revision=config.revision, progress=progress)
    folder = source.folder
    spec, _ = read_model(folder)
    limits_for(config, spec, on_cpu=config.device in ("cpu", "auto"))  # a CPU's defaults ask for the least
    if weights and (stored := source.tensors()):
        matched(stored, spec, source.files)
    check_tokenizer(config.model, {path.name for path in folder.iterdir()})
    parameters = [math.prod(shape) for shape in published_shapes(spec).values()]
    return Vetted(replace(config, revision=source.commit), source, Tokenizer(folder), parameters)
