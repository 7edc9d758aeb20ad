"""Throughput, latencies and the bubble against the load, as a picture."""

from collections.abc import Sequence
from dataclasses import astuple, fields
from math import nan
from pathlib import Path

from matplotlib.figure import Figure

from deployments.cli.bench.figures import LoadFigures, Percentiles

_LATENCIES = {"first token, ms": "first_token_ms", "per token, ms": "per_token_ms", "request, ms": "request_ms"}
_COLOURS = ("#3b6ea8", "#e9a13b", "#d7382e")


def draw(table: Sequence[LoadFigures], title: str, path: Path) -> None:
    panels: dict[str, dict[str, list[float]]] = {}  # each one's curves, by their label
    if any(line.tokens_per_second for line in table):
        panels["tokens a second"] = {"": [line.tokens_per_second or 0 for line in table]}
    else:
        panels["requests a second"] = {"": [line.requests_per_second for line in table]}
    for name, attribute in _LATENCIES.items():
        if any(spreads := [getattr(line, attribute) for line in table]):
            ranks = zip(*(astuple(spread or Percentiles(nan, nan, nan)) for spread in spreads), strict=True)
            panels[name] = {rank.name: list(values) for rank, values in zip(fields(Percentiles), ranks, strict=True)}
    if any(line.device for line in table):
        panels["bubble, %"] = {"": [100 * line.device.bubble if line.device else nan for line in table]}

    figure = Figure(figsize=(2.8 * len(panels), 3.2), layout="constrained")
    loads = [f"{line.load.concurrency or line.load.rate:g}" for line in table]
    for axes, (name, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for (label, values), colour in zip(curves.items(), _COLOURS, strict=False):
            axes.plot(loads, values, marker="o", color=colour, label=label, clip_on=False)
        if len(curves) > 1:
            axes.legend(frameon=False)
        axes.set(ylim=0, xlabel="requests at once" if table[0].load.concurrency else "requests a second")
        axes.set_title(name, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=120)
