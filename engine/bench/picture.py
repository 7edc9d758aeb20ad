"""Timelines, one above the other, as a picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from engine.core.phases import WORK
from engine.core.trace import Span

_COLOURS = {"forward": "#3b6ea8", "sample": "#8fc1e8", "bubble": "#d7382e", "host at work": "#e9a13b"}
_KINDS = {"forward with prefill": "forward", "forward with drafts": "forward"} | dict.fromkeys(WORK, "host at work")


def draw(timelines: Mapping[str, Sequence[Span]], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    shown = min(max(span.start + span.seconds for span in timeline) for timeline in timelines.values())
    for axes, (name, timeline) in zip(figure.subplots(len(timelines), sharex=True), timelines.items(), strict=True):
        for track, span, start, seconds in timeline:
            if colour := _COLOURS.get(_KINDS.get(span, span)):
                axes.barh(track == "device", 1000 * seconds, 0.7, 1000 * start, color=colour, linewidth=0)
        axes.set(yticks=[0, 1], yticklabels=["host", "device"], xlim=(0, 1000 * shown))
        axes.set_title(name, loc="left", fontsize=10)
        axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel("milliseconds")
    figure.suptitle(title)
    legend = [Patch(color=colour, label=name) for name, colour in _COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=120)
