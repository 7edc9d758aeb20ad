"""What the sections found, as Markdown and as JSON."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Literal

Cell = str | float | None
Line = dict[str, Cell]  # by heading; neighbours with the same headings make a table
Finding = str | Line
Say = Callable[[Finding], None]


@dataclass
class Outcome:
    title: str
    status: Literal["not run", "unfinished", "done", "failed", "out of time"] = "not run"
    seconds: float = 0.0
    findings: list[Finding] = field(default_factory=list)
    log: str = ""  # the end of its process's output, if it did not pass

    def markdown(self) -> str:
        parts = [f"## {self.title}"]
        if self.status != "done":
            parts.append(f"**{self.status.capitalize()}.**")
        for headings, run in groupby(self.findings, _headings):
            findings = list(run)
            lines = [each for each in findings if isinstance(each, dict)]
            parts += [_table(lines)] if headings else map(str, findings)
        if self.log:
            parts.append(f"````\n{self.log}\n````")
        return "\n\n".join(parts) + "\n"


def write(outcomes: Mapping[str, Outcome], path: Path) -> None:
    summary = _table([{"section": o.title, "status": o.status, "s": round(o.seconds)} for o in outcomes.values()])
    parts = [f"# Degas report\n\n{summary}\n", *(outcome.markdown() for outcome in outcomes.values())]
    path.write_text("\n".join(parts), encoding="utf-8")
    figures = {name: asdict(outcome) for name, outcome in outcomes.items()}
    path.with_suffix(".json").write_text(json.dumps(figures, indent=2) + "\n")


def _headings(finding: Finding) -> list[str]:
    return list(finding) if isinstance(finding, dict) else []


def _table(lines: list[Line]) -> str:
    rows = [list(lines[0]), ["---"] * len(lines[0]), *([_cell(value) for value in line.values()] for line in lines)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(value: Cell) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else " ".join(str(value).split()).replace("|", r"\|")
