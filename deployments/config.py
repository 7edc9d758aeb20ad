"""The server's settings. Each field with a `help` is also a flag and a line of docs/configuration.md."""

from dataclasses import dataclass

from engine.config import EngineConfig, setting
from engine.errors import DegasError


@dataclass(frozen=True)
class ModelConfig:
    engine: EngineConfig
    served_model_name: str | None = setting(None, "The name that requests give as their model. Default: MODEL.")
    replicas: int | None = setting(None, "Copies of the model, each with its own device. Default: one per GPU, or 1.")

    def __post_init__(self) -> None:
        if self.replicas is not None and self.replicas < 1:
            raise DegasError(f"replicas is {self.replicas} but must be a whole number above 0")
        if self.served_model_name == "":
            raise DegasError("served_model_name is empty; give a name, or leave it out")

    @property
    def name(self) -> str:
        return self.served_model_name or self.engine.model


@dataclass(frozen=True)
class ServerConfig:
    models: tuple[ModelConfig, ...]
    host: str = setting("127.0.0.1", "The address to listen on. 0.0.0.0 opens the server to other machines.")
    port: int = setting(8000, "The port to listen on. 0 takes a free one.")

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise DegasError(f"port is {self.port} but must be from 0 to 65535")
