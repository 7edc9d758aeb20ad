"""Fills the masks of a step. Each grammar's process makes its own, and one that is late is not waited for."""

from collections.abc import Callable, Iterable, Sequence
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from engine.constraints.interface import Constraint
from engine.constraints.matching import CompiledGrammar, Position

# With each step a grammar earns so much of the loop's patience, and it may save some for a mask that takes longer.
_SECONDS_PER_STEP, _SECONDS_PER_MASK, _MOST_SAVED = 5e-4, 2.5e-4, 0.02
_SECONDS_ALONE = 0.05  # for a grammar that has the step to itself


def fill_masks(
    constraints: Sequence[Constraint | None], masks: NDArray[np.int32], entries: int, await_forward: Callable[[], None]
) -> tuple[dict[int, str], list[int]]:
    """One line of `masks` for each, in a step of so many entries. None allows everything.

    Returns the errors by line, and the lines that are late. The masks of both allow everything.
    """
    wanted = _by_grammar(constraints)
    for grammar, positions in wanted.items():
        grammar.ask(positions)
    last = perf_counter() + _MOST_SAVED + _SECONDS_PER_MASK * len(constraints)
    behind = []
    for grammar, positions in wanted.items():
        patience = min(grammar.patience, _MOST_SAVED) + _SECONDS_PER_STEP + _SECONDS_PER_MASK * len(positions)
        began = perf_counter()
        timeout = max(patience, _SECONDS_ALONE) if len(positions) == entries else min(patience, last - began)
        if not grammar.serve(positions, timeout):
            behind.append(grammar)
        grammar.patience = max(0, patience - (perf_counter() - began))
    if behind:
        await_forward()  # until then, waiting holds nobody up
        for grammar in behind:
            grammar.serve(wanted[grammar], 0)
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
        grammar.serve(positions, timeout)
        timeout = 0


def is_ready(constraint: Constraint | None) -> bool:
    return not constraint or not constraint.position or constraint.position.ready


def _by_grammar(constraints: Iterable[Constraint | None]) -> dict[CompiledGrammar, list[Position]]:
    found: dict[CompiledGrammar, list[Position]] = {}
    for each in constraints:
        if each and each.grammar and each.position:
            found.setdefault(each.grammar, []).append(each.position)
    return found
