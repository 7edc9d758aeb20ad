"""The `degas` command. Whatever is slow to import is imported by the command that needs it."""

import sys
from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import Any

import click

from deployments.config import KEY_VARIABLE, ModelConfig, ServerConfig
from engine.config import EngineConfig
from engine.errors import DegasError
from engine.flags import Command, engine_flags
from engine.request import SamplingParams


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
                flag, default = "--" + each.name.replace("_", "-"), each.default
                kind: dict[str, Any] = {"type": {int: int, int | None: int, float: float}.get(each.type, str)}
                if each.type == tuple[str, ...]:
                    kind = {"multiple": True}
                elif default is not MISSING:
                    kind |= {"default": default, "show_default": True}
                else:
                    kind["envvar"] = KEY_VARIABLE
                command = click.option(flag, help=help, **kind)(command)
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


@main.command()
@click.argument("model")
@click.argument("prompt")
@click.option("--system", help="A system message to put before the prompt.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--max-tokens", type=int, help="Most tokens in the reply. Default: until the context is full.")
@click.option("--temperature", type=float, help="0 is greedy. Default, as for the next four: the model's own.")
@click.option("--top-k", type=int, help="Sample among this many of the likeliest tokens.")
@click.option("--top-p", type=float, help="Sample among the likeliest tokens that together have this probability.")
@click.option("--min-p", type=float, help="Drop tokens below this share of the likeliest one's probability.")
@click.option("--repetition-penalty", type=float, help="Above 1, tokens already seen become less likely.")
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@click.option("--stop", multiple=True, help="End the reply before this text. May be given several times.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the model's end token.")
@engine_flags
def generate(model: str, prompt: str, system: str | None, raw: bool, **options: Any) -> None:
    """Stream MODEL's answer to PROMPT, without a server.

    The answer goes to standard output and progress to standard error. With - as PROMPT, standard input is read.
    """
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw leaves out")
    if prompt == "-":
        prompt = sys.stdin.read()
    params = SamplingParams(**_take(SamplingParams, options))
    messages = [{"role": "system", "content": system}] if system is not None else []
    messages.append({"role": "user", "content": prompt})

    from engine.llm import LLM

    with LLM(model, progress=_progress, **options) as llm:
        if llm.info.device == "simulated":
            _progress("the device is simulated, so the text is random")
        with llm.stream(prompt, params) if raw else llm.stream_chat(messages, params) as stream:
            for piece in stream:
                click.echo(piece, nl=False)
        click.echo()
        if stream.reply and stream.reply.finish_reason == "length":
            _progress("the reply reached its token limit")


@main.group(cls=_Benchmarks)
def bench() -> None:
    """Measure the engine."""
