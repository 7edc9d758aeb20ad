"""Fills the masks of a step. Each grammar's process makes its own, and one that is late is not waited for."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.constraints.interface import Constraint
from engine.constraints.matching import CompiledGrammar
from engine.constraints.position import MatcherState

# With each step a grammar earns so much of the loop's patience, and it may save some for a mask that takes longer.
_SECONDS_PER_STEP, _SECONDS_PER_MASK, _MOST_SAVED = 5e-4, 2.5e-4, 0.02
_SECONDS_ALONE = 0.05  # for a grammar that has the step to itself


class Forward(NamedTuple):
    """It runs while the masks are made. Until it is done, waiting for them holds nobody up."""

    entries: int
    likely_seconds: float
    synchronize: Callable[[], None]


def ask_for_masks(
    constraints: Sequence[Constraint | None], drafts: Sequence[Sequence[int]] = ()
) -> dict[CompiledGrammar, list[MatcherState]]:
    """Set the grammars to work on the masks that `fill_masks` will want, if they are not at it yet."""
    wanted: dict[CompiledGrammar, list[MatcherState]] = {}
    for constraint, its_drafts in zip(constraints, drafts or repeat(()), strict=False):
        if constraint and (grammar := constraint.grammar) and (position := constraint.position):
            position.expect(its_drafts)
            wanted.setdefault(grammar, []).append(position)
    for grammar, positions in wanted.items():
        grammar.request_masks(positions)
    return wanted


def fill_masks(
    constraints: Sequence[Constraint | None],
    masks: NDArray[np.int32],
    forward: Forward,
    drafts: Sequence[Sequence[int]] = (),
) -> tuple[dict[int, str], list[int]]:
    """One line of `masks` for each, and one more for each of its `drafts`. None allows everything.

    Returns the errors by index, and the indices that are late. The masks of both allow everything.
    """
    drafts = drafts or [()] * len(constraints)
    if wanted := ask_for_masks(constraints, drafts):
        _await(wanted, forward)
    errors, late, end = {}, [], 0
    for index, (constraint, its_drafts) in enumerate(zip(constraints, drafts, strict=True)):
        lines = masks[end : (end := end + 1 + len(its_drafts))]
        if constraint and (position := constraint.position) and not position.covers(its_drafts):
            position.fall_behind()
            late.append(index)
        elif constraint:
            if not (error := constraint.fill(lines)):
                continue
            errors[index] = error
        lines[:] = -1
    return errors, late


def wait_for_late(constraints: Iterable[Constraint | None], timeout: float) -> None:
    """Carry on with masks that were late, waiting up to `timeout` for the first grammar's."""
    for grammar, positions in _by_grammar(constraints).items():
        grammar.wait_for_masks(positions, timeout)
        timeout = 0


def is_ready(constraint: Constraint | None) -> bool:
    return not constraint or not constraint.position or constraint.position.ready


def _await(wanted: dict[CompiledGrammar, list[MatcherState]], forward: Forward) -> None:
    """Wait for each grammar until the loop's patience with it runs out."""
    free_until = perf_counter() + min(forward.likely_seconds, _MOST_SAVED)
    counts = [sum(1 + len(each.drafts) for each in positions) for positions in wanted.values()]
    last = free_until + _MOST_SAVED + _SECONDS_PER_MASK * sum(counts)
    behind = []
    for (grammar, positions), count in zip(wanted.items(), counts, strict=True):
        patience = min(grammar.patience, _MOST_SAVED) + _SECONDS_PER_STEP + _SECONDS_PER_MASK * count
        began = max(now := perf_counter(), free_until)
        alone = len(positions) == forward.entries
        deadline = began + max(patience, _SECONDS_ALONE) if alone else min(began + patience, last)
        if not grammar.wait_for_masks(positions, deadline - now):
            behind.append(grammar)
        grammar.patience = max(0, patience - max(0, perf_counter() - began))
    if behind:
        forward.synchronize()
    for grammar in behind:
        grammar.wait_for_masks(wanted[grammar], 0)


def _by_grammar(constraints: Iterable[Constraint | None]) -> dict[CompiledGrammar, list[MatcherState]]:
    found: dict[CompiledGrammar, list[MatcherState]] = {}
    for each in constraints:
        if each and each.grammar and each.position:
            found.setdefault(each.grammar, []).append(each.position)
    return found
