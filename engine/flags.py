"""Command-line flags made from the fields of EngineConfig."""

from collections.abc import Callable, Collection
from dataclasses import fields
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from engine.config import EngineConfig

Command = TypeVar("Command", bound=Callable[..., Any])


def engine_flags(command: Command, without: Collection[str] = ()) -> Command:
    """Give a click command one option for each field but `model`. It gets them as keywords, ready for EngineConfig."""
    for setting in reversed(fields(EngineConfig)):
        if setting.name == "model" or setting.name in without:
            continue
        name = setting.name.replace("_", "-")
        flag, kind = f"--{name}", dict[str, Any]()
        if get_origin(setting.type) is Literal:
            kind = {"type": click.Choice(get_args(setting.type), case_sensitive=False)}
        elif setting.type == str | None:
            kind = {"type": str}
        elif setting.type is not bool:
            kind = {"type": click.IntRange(min=1), "metavar": "N"}
        elif setting.default:
            flag += f"/--no-{name}"
        else:
            kind = {"is_flag": True}
        option = click.option(flag, default=setting.default, show_default=True, help=setting.metadata["help"], **kind)
        command = option(command)
    return command
