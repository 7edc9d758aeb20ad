"""Fills the masks of a step. Those of different grammars are filled side by side, on llguidance's own threads."""

import os
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.constraints.interface import Constraint

_FEWEST_TOGETHER = 8  # fewer are done before other threads would be awake
_MOST_THREADS = 8
# One by one, each grammar is timed and answers for itself. So a slow step makes the next ones go that way.
_SLOW_SECONDS, _SLOW_SECONDS_PER_MASK, _CAREFUL_STEPS = 0.01, 1e-4, 8


class MaskFiller:
    def __init__(self, parallel: bool) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._threads = min(cores, _MOST_THREADS) if parallel else 1
        self._executor: Any = None
        self._careful = 0

    def fill(self, constraints: Sequence[Constraint | None], masks: NDArray[np.int32]) -> dict[int, str]:
        """One line of `masks` for each; None allows everything. Returns the errors by line, whose masks allow all."""
        done = self._together(constraints, masks) if self._threads > 1 and not self._careful else ()
        errors = {}
        for line, constraint in enumerate(constraints):
            if line in done:
                continue
            if constraint and (error := constraint.fill(masks[line])):
                errors[line] = error
            if not constraint or line in errors:
                masks[line] = -1
        if self._careful and not done:
            self._careful -= 1
        return errors

    def _together(self, constraints: Sequence[Constraint | None], masks: NDArray[np.int32]) -> set[int]:
        """The lines that were filled. A grammar that has failed is left out, to say why on its own."""
        by_grammar: dict[Any, list[tuple[Any, int]]] = {}
        for line, each in enumerate(constraints):
            if each and each.matcher:
                by_grammar.setdefault(each.grammar, []).append((each.matcher, line))
        # One grammar's matchers take turns at its lock. The threads get runs of this list, so they seldom meet there.
        matchers = [each for run in by_grammar.values() for each in run]
        if len(by_grammar) < 2 or len(matchers) < _FEWEST_TOGETHER:
            return set()
        if not self._executor:
            from llguidance import LLExecutor

            self._executor = LLExecutor(self._threads)
        began = perf_counter()
        self._executor.unsafe_compute_mask_ptr(matchers, masks.ctypes.data, masks.strides[0], len(masks))
        if perf_counter() - began > _SLOW_SECONDS + _SLOW_SECONDS_PER_MASK * len(matchers):
            self._careful = _CAREFUL_STEPS
        return {line for matcher, line in matchers if not matcher.is_error()}
