"""KL divergence, and its error."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Logprobs = NDArray[np.float32]  # [positions, vocab]
Divergences = NDArray[np.float64]  # [positions]

_DEPTH = 16  # llama-perplexity saves no logprob that is further than this below the likeliest, and ignores those
_RUN = 51  # neighbouring positions are alike, so errors are found from the means of runs


class Estimate(NamedTuple):
    value: float
    error: float  # standard


def divergences(base: Logprobs, other: Logprobs) -> Divergences:
    """KL(base || other) in nats. Each term has q - p added: those sum to 0, and leave no term negative to be cut."""
    positions, tokens = np.nonzero(base > -_DEPTH)
    log_p = base[positions, tokens].astype(np.float64)
    gap = np.maximum(other[positions, tokens], other.max(1)[positions] - _DEPTH) - log_p
    return np.bincount(positions, np.exp(log_p) * (np.expm1(gap) - gap), len(base)).astype(np.float64)


def mean(values: Divergences) -> Estimate:
    runs = values.reshape(-1, _RUN).mean(1)
    return Estimate(float(runs.mean()), float(runs.std(ddof=1) / np.sqrt(len(runs))))


def ratio(ours: Divergences, theirs: Divergences) -> Estimate:
    """Of the means. Both are of the same positions, so what they share is no part of the error."""
    value = float(ours.mean() / theirs.mean())
    return Estimate(value, mean(ours - value * theirs).error / float(theirs.mean()))
