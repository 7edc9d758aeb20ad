"""The `degas` command. Whatever is slow to import is imported by the command that needs it."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from deployments.config import ModelConfig, ServerConfig
from engine.config import EngineConfig
from engine.errors import DegasError
from engine.flags import Command, engine_flags


class _Main(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except DegasError as error:
            raise click.ClickException(str(error)) from None


class _Benchmarks(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return ["bubble"]

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        from engine.bench.command import bubble

        return bubble if name == "bubble" else None


def _flags(config: type) -> Callable[[Command], Command]:
    """One option for each field of `config` that has a help text."""

    def decorate(command: Command) -> Command:
        for each in reversed(fields(config)):
            if help := each.metadata.get("help"):
                flag, kind = "--" + each.name.replace("_", "-"), int if each.type in (int, int | None) else str
                command = click.option(flag, type=kind, default=each.default, show_default=True, help=help)(command)
        return command

    return decorate


def _take(config: type, options: dict[str, Any]) -> dict[str, Any]:
    return {each.name: options.pop(each.name) for each in fields(config) if each.name in options}


def _progress(text: str) -> None:
    click.secho(text, err=True, dim=True)


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="degas-serve")
def main() -> None:
    """A model server whose GPUs never wait for the CPU."""


@main.command()
@click.argument("model")
@_flags(ServerConfig)
@_flags(ModelConfig)
@engine_flags
def serve(**options: Any) -> None:
    """Serve MODEL with the OpenAI API.

    MODEL is a name on the Hugging Face hub, or a folder.
    """
    model = ModelConfig(EngineConfig(**_take(EngineConfig, options)), **_take(ModelConfig, options))
    config = ServerConfig((model,), **options)

    from deployments.local import supervisor

    supervisor.serve(config, _progress, lambda url: click.echo(f"Serving {model.name} at {url}/v1"))


@main.group(cls=_Benchmarks)
def bench() -> None:
    """Measure the engine."""
