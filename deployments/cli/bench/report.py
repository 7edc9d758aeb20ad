"""Runs the load benchmark, and writes what it found."""

import json
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path

from rich.console import Console

from deployments.cli.bench.client import BenchClient, ModelCard
from deployments.cli.bench.figures import DeviceTime, LoadFigures, Percentiles, figures
from deployments.cli.bench.load import OfferedLoad, measure
from deployments.cli.bench.workloads import RequestSource, Traffic
from engine.bench.columns import table_of_figures
from engine.errors import DegasError

_SPREAD = "\np50 / p90 / p99"


@dataclass(frozen=True)
class LoadReport:
    url: str
    traffic: Traffic
    table: list[LoadFigures]

    @property
    def title(self) -> str:
        device = next((f" on {line.device.device_name}" for line in self.table if line.device), "")
        return f"{self.traffic.model}{device}, {self.traffic.workload}"

    @property
    def simulated(self) -> bool:
        return any(line.device and line.device.simulated for line in self.table)

    def print(self) -> None:
        rows = [_cells(line) for line in self.table]
        headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        table = table_of_figures(headings)
        for row in rows:
            table.add_row(*(row[heading] or "-" for heading in headings))
        console = Console(width=200, highlight=False, markup=False, emoji=False)
        console.print(self.title, table)
        for line in self.table:
            if line.device and (causes := main_causes(line.device)):
                console.print(f"Bubble, {line.load}: {causes}.")
            for errors in line.errors:
                console.print(f"Errors, {line.load}: {errors.count:,} of {errors.kind} ({errors.first})")
        if not all(line.requests or line.errors for line in self.table):
            console.print("A line without latencies had no request begin in its window; raise --seconds.")
        if self.simulated:
            console.print("The device's times are simulated. All else is real.")

    def write_json(self, path: Path) -> None:
        path.write_text(json.dumps({"simulated": self.simulated} | asdict(self), indent=2) + "\n")

    def write_picture(self, path: Path) -> None:
        from deployments.cli.bench.picture import draw

        draw(self.table, self.title, path)


def main_causes(device: DeviceTime) -> str:
    causes = sorted(device.bubble_by_cause.items(), key=lambda cause: -cause[1])
    return ", ".join(f"{cause} {share:.2%}" for cause, share in causes[:3] if share >= 5e-5)


def _cells(line: LoadFigures) -> dict[str, str | None]:
    def spread(each: Percentiles | None, digits: int) -> str | None:
        return " / ".join(f"{ms:,.{digits}f}" for ms in astuple(each)) if each else None

    return {
        "load": str(line.load),
        "requests": f"{line.requests:,}",
        "errors": f"{sum(errors.count for errors in line.errors):,}",
        "requests/s": f"{line.requests_per_second:,.2f}",
        "tokens/s": None if line.tokens_per_second is None else f"{line.tokens_per_second:,.0f}",
        "cached": f"{line.cached_share:.0%}" if line.cached_share else None,
        f"first token, ms{_SPREAD}": spread(line.first_token_ms, 1),
        f"per token, ms{_SPREAD}": spread(line.per_token_ms, 2),
        f"request, ms{_SPREAD}": spread(line.request_ms, 0),
        "bubble": f"{line.device.bubble:.2%}" if line.device else None,
        "idle": f"{line.device.idle:.1%}" if line.device else None,
    }


async def benchmark(
    client: BenchClient, traffic: Traffic, loads: Sequence[OfferedLoad], warm_up: float, seconds: float
) -> LoadReport:
    """`traffic.model` may be empty, for the server's only one. Raises DegasError if nothing can be measured."""
    console, table = Console(stderr=True, highlight=False), []
    async with client:
        card = _choose(await client.models(), traffic.model)
        traffic, is_degas = replace(traffic, model=card.id), card.owned_by == "degas"
        if traffic.workload == "detect" and not is_degas:
            raise DegasError("the detect workload needs Degas's skill route; take the image workload")
        if fault := (await client.send(RequestSource(traffic, "trial").next(0))).fault:
            raise DegasError(f"a trial request failed ({fault.kind}): {fault.detail}")
        for load in loads:
            console.print(f"measuring {load}")
            with console.status("", refresh_per_second=2) as status:
                run = await measure(client, traffic, load, warm_up, seconds, scrape=is_degas, status=status.update)
            table.append(figures(run, card.root or card.id))
    return LoadReport(client.url, traffic, table)


def _choose(cards: list[ModelCard], name: str) -> ModelCard:
    if not name and len({card.root or card.id for card in cards}) != 1:
        names = ", ".join(card.id for card in cards[:10])
        raise DegasError(f"the server lists {len(cards):,} models ({names}); choose one with --model")
    # Some servers take names that they do not list. The trial request shows whether this one does.
    return next((card for card in cards if name in ("", card.id)), ModelCard(name))
