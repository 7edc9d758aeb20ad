"""The `degas` command. Whatever is slow to import is imported by the command that needs it."""

import json
import os
import pkgutil
from collections.abc import Callable
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource

from deployments.cli.stopwatch import Stopwatch
from deployments.config import sites
from deployments.config.classes import ModelConfig, ServerConfig, Texts
from engine.config import EngineConfig
from engine.errors import DegasError
from engine.flags import Command, engine_flags


class _Lazy(click.Group):
    """A group that imports each of `elsewhere` when it is asked for, and shows a DegasError as one line."""

    def __init__(self, *arguments: Any, elsewhere: dict[str, str], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._elsewhere = elsewhere

    def list_commands(self, context: click.Context) -> list[str]:
        return sorted([*self.commands, *self._elsewhere])

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name in self._elsewhere:
            return pkgutil.resolve_name(f"{self._elsewhere[name]}:{name}")
        return super().get_command(context, name)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except DegasError as error:
            raise click.ClickException(str(error)) from None


class _Serve(click.Command):
    """If MODEL comes first, a flag that may be repeated also takes several values in a row, as vLLM's do."""

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        if not words or words[0].startswith("-"):
            return super().parse_args(context, words)
        repeatable = {name for each in self.params if each.multiple for name in each.opts}
        spelled, flag = list[str](), ""
        for word in words:
            if word.startswith("-"):
                flag = word
            elif flag in repeatable and spelled[-1] != flag:
                spelled.append(flag)
            spelled.append(word)
        return super().parse_args(context, spelled)


def _flags(config: type) -> Callable[[Command], Command]:
    """One option for each field of `config` that has a help text."""

    def decorate(command: Command) -> Command:
        for each in reversed(fields(config)):
            if help := each.metadata.get("help"):
                kind: dict[str, Any] = {"type": {int: int, int | None: int, float: float}.get(each.type, str)}
                if each.type == tuple[str, ...]:
                    kind = {"multiple": True, "callback": _split}
                elif each.type == Texts:  # a key or a name may hold a comma
                    kind = {"multiple": True}
                elif each.default is not MISSING:
                    if get_origin(each.type) is Literal:
                        kind = {"type": click.Choice(get_args(each.type), case_sensitive=False)}
                    kind |= {"default": each.default, "show_default": True}
                command = click.option("--" + each.name.replace("_", "-"), help=help, **kind)(command)
        return command

    return decorate


def _split(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    """Each value is a list with commas or spaces, or one in JSON."""
    parts: list[str] = []
    for value in values:
        try:
            parts += map(str, json.loads(value)) if value.startswith('["') else value.replace(",", " ").split()
        except ValueError as error:
            raise click.BadParameter(f"the list is not valid JSON: {error}") from None
    return tuple(parts)


def _take(config: type, options: dict[str, Any]) -> dict[str, Any]:
    return {each.name: options.pop(each.name) for each in fields(config) if each.name in options}


@click.group(
    cls=_Lazy,
    elsewhere={
        "generate": "deployments.cli.generate",
        "simulate": "autoscaling.command",
        "status": "deployments.cli.status",
        "top": "deployments.cli.top.commands",
        "trace": "deployments.cli.top.commands",
    },
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="degas-serve")
def main() -> None:
    """A model server whose GPUs never wait for the CPU."""


@main.command(cls=_Serve)
@click.argument("model", required=False)
@click.option("--config", "file", type=click.Path(path_type=Path), help="A YAML file with the models and settings.")
@click.option("--address", help="Deploy on this running Ray cluster (HOST:PORT or auto), and return once it serves.")
@_flags(ServerConfig)
@_flags(ModelConfig)
@engine_flags
def serve(file: Path | None, address: str | None, **options: Any) -> None:
    """Serve MODEL, or the models of --config, with the OpenAI API.

    MODEL is a name on the Hugging Face hub, or a folder.
    """
    progress = Stopwatch()
    source = click.get_current_context().get_parameter_source
    config = _config(file, {name: value for name, value in options.items() if source(name) != ParameterSource.DEFAULT})
    if config.allowed_media_domains:
        from deployments.gateway.media import Media

        Media(config.allowed_media_domains)  # refuses a bad host now, rather than in a gateway
    if not sites.is_address(config.host) and sites.host_of(config.host):  # it may turn out to mean loopback
        config = replace(config, allowed_hosts=(*config.allowed_hosts, config.host))

    def ready(url: str) -> None:
        progress.stop("accepting requests")
        click.echo(f"Serving {', '.join(name for model in config.models for name in model.names)} at {url}/v1")

    if address is not None:
        from deployments.cluster import joining

        ready(joining.deploy(config, address, progress))
    else:
        from deployments.cluster.local import supervisor

        supervisor.serve(config, progress, ready)


def _config(file: Path | None, given: dict[str, Any]) -> ServerConfig:
    server = _take(ServerConfig, given)
    if file:
        if given:
            name = next(iter(given))
            what = "MODEL" if name == "model" else f"--{name.replace('_', '-')}"
            raise click.UsageError(f"{what} cannot go with --config; set {name} in an entry of the file's models")
        from deployments.config import settings

        return settings.read(file, **server)
    if not given.get("model"):
        raise click.UsageError("give a MODEL, or a file with --config")
    if os.path.isdir(given["model"]):  # replicas have another working folder
        given = {"served_model_name": given["model"]} | given | {"model": os.path.abspath(given["model"])}
    return ServerConfig((ModelConfig(EngineConfig(**_take(EngineConfig, given)), **given),), **server)


@main.group(
    cls=_Lazy,
    elsewhere={
        "bubble": "engine.bench.command",
        "report": "engine.bench.report.command",
        "serve": "deployments.cli.bench.command",
        "tick": "engine.bench.tick",
    },
)
def bench() -> None:
    """Measure the engine, or a running server."""
