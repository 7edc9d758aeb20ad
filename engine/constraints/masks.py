"""Fills the masks of a step. Each grammar's process makes its own, and one that is late is not waited for."""

from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.constraints.interface import Constraint
from engine.constraints.matching import CompiledGrammar, MatcherState

# With each step a grammar earns so much of the loop's patience, and it may save some for a mask that takes longer.
_SECONDS_PER_STEP, _SECONDS_PER_MASK, _MOST_SAVED = 5e-4, 2.5e-4, 0.02
_SECONDS_ALONE = 0.05  # for a grammar that has the step to itself


class Forward(NamedTuple):
    """It runs while the masks are made. Until it is done, waiting for them holds nobody up."""

    entries: int
    likely_seconds: float
    synchronize: Callable[[], None]


def fill_masks(
    constraints: Sequence[Constraint | None], masks: NDArray[np.int32], forward: Forward
) -> tuple[dict[int, str], list[int]]:
    """One line of `masks` for each; None allows everything.

    Returns the errors by line, and the lines that are late. The masks of both allow everything.
    """
    wanted = _by_grammar(constraints)
    behind = _await(wanted, forward) if wanted else []
    errors, late = {}, []
    for line, constraint in enumerate(constraints):
        if constraint and behind and not is_ready(constraint):
            late.append(line)
        elif constraint:
            if not (error := constraint.fill(masks[line])):
                continue
            errors[line] = error
        masks[line] = -1
    return errors, late


def catch_up(constraints: Iterable[Constraint | None], timeout: float) -> None:
    """Carry on with masks that were late, waiting up to `timeout` for the first grammar's."""
    for grammar, positions in _by_grammar(constraints).items():
        grammar.wait_for_masks(positions, timeout)
        timeout = 0


def is_ready(constraint: Constraint | None) -> bool:
    return not constraint or not constraint.position or constraint.position.ready


def _await(wanted: dict[CompiledGrammar, list[MatcherState]], forward: Forward) -> list[CompiledGrammar]:
    """Returns the grammars for which the loop's patience ran out."""
    free_until = perf_counter() + min(forward.likely_seconds, _MOST_SAVED)
    last = free_until + _MOST_SAVED + _SECONDS_PER_MASK * sum(map(len, wanted.values()))
    for grammar, positions in wanted.items():
        grammar.request_masks(positions)
    behind = []
    for grammar, positions in wanted.items():
        patience = min(grammar.patience, _MOST_SAVED) + _SECONDS_PER_STEP + _SECONDS_PER_MASK * len(positions)
        began = max(now := perf_counter(), free_until)
        alone = len(positions) == forward.entries
        deadline = began + max(patience, _SECONDS_ALONE) if alone else min(began + patience, last)
        if not grammar.wait_for_masks(positions, deadline - now):
            behind.append(grammar)
        grammar.patience = max(0, patience - max(0, perf_counter() - began))
    if behind:
        forward.synchronize()
    return [grammar for grammar in behind if not grammar.wait_for_masks(wanted[grammar], 0)]


def _by_grammar(constraints: Iterable[Constraint | None]) -> dict[CompiledGrammar, list[MatcherState]]:
    found: dict[CompiledGrammar, list[MatcherState]] = {}
    for each in constraints:
        if each and each.grammar and each.position:
            found.setdefault(each.grammar, []).append(each.position)
    return found
