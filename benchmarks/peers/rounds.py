"""Contenders take turns, so that a machine whose speed drifts favours none of them."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

import click

DEGAS, LLAMA_CPP = "Degas", "llama.cpp"
SIXTEEN_BITS = "16 bits"

_SETTLE_SECONDS = 0.1  # for the last contender's threads to stop spinning


class Score(NamedTuple):
    tokens_per_second: float
    detail: dict[str, Any] | None = None


Turn = Callable[[Sequence[Any], int], list[Score]]  # the cases' scores, for a seed
Contender = Mapping[str, Turn]  # one turn for each of the settings worth trying


@dataclass
class Entry:
    """One contender in one case."""

    tried: dict[str, float]  # the first round's tokens a second, by settings
    settings: str  # the best of those
    rounds: list[float] = field(default_factory=list)
    details: list[dict[str, Any] | None] = field(default_factory=list)

    def add(self, score: Score) -> None:
        self.rounds.append(score.tokens_per_second)
        self.details.append(score.detail)

    def over(self, other: "Entry") -> list[float]:
        """In each round."""
        return [ours / theirs for ours, theirs in zip(self.rounds, other.rounds, strict=True)]


@dataclass(frozen=True)
class Line:
    weights: str
    case: str
    entries: dict[str, Entry]

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.entries if name != DEGAS]
        return max(peers, key=lambda name: median(self.entries[name].rounds), default=None)

    def ratios(self, peer: str) -> list[float]:
        """Degas over the peer, in each round."""
        return self.entries[DEGAS].over(self.entries[peer])


def spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else "-"


def compare(groups: Mapping[str, Mapping[str, Contender]], cases: Sequence[Hashable], rounds: int) -> list[Line]:
    """`groups` has the contenders for each kind of weights, and every round goes through them all.

    The first round tries all of a contender's settings. Each case keeps its best, with that round's score.
    """
    lines = {(weights, case): Line(weights, str(case), {}) for weights in groups for case in cases}
    order = [(weights, name) for weights, contenders in groups.items() for name in contenders]
    for weights, name in order:
        turns = groups[weights][name].items()
        trials = {settings: _take(name, settings, turn, cases, 0) for settings, turn in turns}
        for case in cases:
            tried = {settings: scores[case].tokens_per_second for settings, scores in trials.items()}
            entry = lines[weights, case].entries[name] = Entry(tried, max(tried, key=tried.__getitem__))
            entry.add(trials[entry.settings][case])
    for number in range(1, rounds):
        for weights, name in reversed(order) if number % 2 else order:
            entries = {case: lines[weights, case].entries[name] for case in cases}
            for settings, turn in groups[weights][name].items():
                if own := [case for case in cases if entries[case].settings == settings]:
                    for case, score in _take(name, settings, turn, own, number).items():
                        entries[case].add(score)
    return list(lines.values())


def _take(name: str, settings: str, turn: Turn, cases: Sequence[Hashable], number: int) -> dict[Hashable, Score]:
    time.sleep(_SETTLE_SECONDS)
    scores = dict(zip(cases, turn(cases, number), strict=True))
    for case, score in scores.items():
        click.echo(f"{case}, round {number + 1}: {name} ({settings}) {score.tokens_per_second:,.1f}", err=True)
    return scores
