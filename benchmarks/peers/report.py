"""The comparison as a table, as JSON and as a picture."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from rich.console import Console

from benchmarks.peers.rounds import DEGAS, SIXTEEN_BITS, Line, spread
from engine.bench.columns import table_of_figures


@dataclass(frozen=True)
class Bandwidth:
    step_bytes: int
    reached: float  # bytes a second, by Degas at one stream
    available: float


@dataclass
class Report:
    model: str
    processor: str
    threads: int
    lines: list[Line] = field(default_factory=list)
    bandwidth: dict[str, Bandwidth] = field(default_factory=dict)  # by weights
    skipped: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"Tokens a second: {self.model}, {self.threads} threads of {self.processor}"

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for line in self.lines for name in line.entries))

    def gains(self, line: Line) -> list[float]:
        """Degas with quantized weights over Degas in 16 bits, in each round."""
        plain = [each for each in self.lines if (each.weights, each.case) == (SIXTEEN_BITS, line.case)]
        return line.entries[DEGAS].over(plain[0].entries[DEGAS]) if plain and plain[0] is not line else []

    def print(self) -> None:
        ratios = ["Degas over the best peer (range)", "over Degas in 16 bits"]
        table = table_of_figures([*self.names, *ratios], labels=["Weights", ""])
        for line in self.lines:
            rates = {name: f"{median(entry.rounds):,.1f}" for name, entry in line.entries.items()}
            ratios = [spread(line.ratios(line.best_peer) if line.best_peer else []), spread(self.gains(line))]
            table.add_row(line.weights, line.case, *(rates.get(name, "-") for name in self.names), *ratios)
        console = Console(width=160, highlight=False, markup=False)
        console.print(self.title, table)
        for weights, memory in self.bandwidth.items():
            console.print(
                f"{weights}: at one stream Degas reads {memory.step_bytes / 1e6:,.0f} MB a step, "
                f"{memory.reached / 1e9:.1f} GB/s: {memory.reached / memory.available:.0%} of the "
                f"{memory.available / 1e9:.1f} GB/s of a plain read."
            )
        for line in self.lines:
            chosen = [f"{name} with {entry.settings}" for name, entry in line.entries.items()]
            console.print(f"{line.weights}, {line.case}: {'; '.join(chosen)}")
        for reason in self.skipped:
            console.print(reason)

    def write_json(self, path: Path) -> None:
        found = asdict(self)
        for line, written in zip(self.lines, found["lines"], strict=True):
            written["ratios"] = {name: line.ratios(name) for name in line.entries if name != DEGAS}
            written["over_16_bits"] = self.gains(line)
        path.write_text(json.dumps(found, indent=2) + "\n")

    def write_picture(self, path: Path) -> None:
        columns = min(len(self.lines), 2)
        rows = -(-len(self.lines) // columns)
        figure = Figure(figsize=(10, 0.5 + 1.5 * rows), layout="constrained")
        for place, line in enumerate(self.lines, 1):
            axes = figure.add_subplot(rows, columns, place)
            rates = [median(entry.rounds) for entry in line.entries.values()]
            colours = ["#3b6ea8" if name == DEGAS else "#b5b9bf" for name in line.entries]
            axes.bar_label(axes.barh(list(line.entries), rates, color=colours), fmt="{:,.0f}", padding=4)
            axes.set(xticks=[], xlim=(0, 1.15 * max(rates)))
            axes.invert_yaxis()
            axes.set_title(f"{line.weights}, {line.case}", loc="left", fontsize=10)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.suptitle(self.title, fontsize=10)
        figure.savefig(path, dpi=120)
