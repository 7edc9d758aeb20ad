"""`degas top` and `degas trace`."""

import json
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from deployments.cli.admin_client import AdminClient
from deployments.cli.top.view import screen
from deployments.cli.top.window import Window
from deployments.config.classes import KEY_VARIABLE
from engine.errors import DegasError

_REFRESH_SECONDS = 1.0

_url = click.option("--url", default="http://127.0.0.1:8000", show_default=True, help="The server.")
_api_key = click.option("--api-key", envvar=KEY_VARIABLE, help=f"The server's key. Default: {KEY_VARIABLE}.")


@click.command()
@_url
@_api_key
def top(url: str, api_key: str | None) -> None:
    """Watch each replica's device time, bubble and load.

    Ctrl-C ends it. Into a pipe or a file it prints one screen, measured over a second.
    """
    client, window, console = AdminClient(url, api_key), Window(), Console(highlight=False)
    first = _look(client, window)
    if not console.is_terminal or console.is_dumb_terminal:
        time.sleep(_REFRESH_SECONDS)
        console.print(_look(client, window))
        return
    with suppress(KeyboardInterrupt), Live(first, console=console, screen=True, auto_refresh=False) as live:
        while True:
            time.sleep(_REFRESH_SECONDS)
            try:
                live.update(_look(client, window), refresh=True)
            except DegasError as error:
                window = Window()
                live.update(Text.assemble((str(error), "red"), "\nTrying again. Ctrl-C ends this."), refresh=True)


def _look(client: AdminClient, window: Window) -> RenderableType:
    models = client.listing("/status", "models")["models"]
    try:
        window.add(client.text("/metrics"), time.monotonic())
        return screen(client.url, models, window)
    except (ValueError, KeyError, TypeError):
        raise client.foreign("/status and /metrics") from None


@click.command()
@_url
@_api_key
@click.option("--model", help="Only this model's replicas. Default: those of every model.")
@click.option("--replica", help="Only this replica, as `degas top` names it.")
@click.option("--seconds", default=2.0, show_default=True, help="How far back from the latest step.")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="degas-trace.json",
    show_default=True,
    help="The file to write.",
)
def trace(url: str, api_key: str | None, model: str | None, replica: str | None, seconds: float, output: Path) -> None:
    """Save the last seconds of running replicas as a Perfetto file."""
    timeline = AdminClient(url, api_key).listing("/trace", "traceEvents", model=model, replica=replica, seconds=seconds)
    if not (summaries := _summaries(timeline["traceEvents"])):
        raise DegasError("no replica has run a step, so there is nothing to trace; send a request first")
    try:
        output.write_text(json.dumps(timeline))
    except OSError as error:
        raise DegasError(f"cannot write {output} ({error.strerror}); choose another --output") from None
    click.echo("\n".join([*summaries, f"Wrote {output}, which Perfetto opens."]))


def _summaries(events: list[dict[str, Any]]) -> list[str]:
    """A line for each replica that has run a step."""
    titles = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    steps, busy, bubble = Counter[int](), Counter[int](), Counter[int]()
    for each in events:
        if each["name"] == "bubble":
            bubble[each["pid"]] += each["dur"]
        elif each["name"].startswith(("forward", "sample")):
            busy[each["pid"]] += each["dur"]
            steps[each["pid"]] += each["name"] != "sample"
    return [
        f"{titles[pid]}: {steps[pid]:,} steps, {bubble[pid] / (bubble[pid] + busy[pid]):.1%} bubble" for pid in busy
    ]
