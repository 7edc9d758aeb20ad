"""How likely a row's next drafts are to be right."""

from engine.scheduler.state import Row

LEVELS = 8  # of a row's recent acceptance; one more, the last, is for rows of which nothing is known
_WEIGHT = 0.3  # of the latest draft in that
_PRIOR_TRIALS, _MOST_TRIALS = 4, 200


class Rate:
    """Hits over trials, of which the old ones fade."""

    __slots__ = ("hits", "trials")

    def __init__(self, prior: float) -> None:
        self.hits, self.trials = prior * _PRIOR_TRIALS, float(_PRIOR_TRIALS)

    def add(self, hits: int, trials: int) -> None:
        self.hits, self.trials = self.hits + hits, self.trials + trials
        if self.trials > _MOST_TRIALS:
            self.hits, self.trials = self.hits * 0.8, self.trials * 0.8


class Acceptance:
    """A row's own record only sorts it into a level. What a level is worth is learned from all rows.

    So it does not matter whether hits come in runs, as copies do, or by chance, nor that the record is a step old.
    """

    def __init__(self, unknown: float) -> None:
        priors = [(level + 0.25) / LEVELS for level in range(LEVELS)] + [unknown]
        self._first = [Rate(prior) for prior in priors]
        self._later = [Rate(max(prior, 0.5)) for prior in priors]  # given that the one before was right

    def gains(self, level: int, most: int) -> list[float]:
        """For each of so many drafts, the chance that it is kept."""
        first, later = self._first[level], self._later[level]
        chance, ratio = first.hits / first.trials, later.hits / later.trials
        return [chance * ratio**place for place in range(most)]

    def score(self, row: Row, level: int, hits: int, missed: bool) -> None:
        """A proposal's first `hits` were right, and the next was wrong or not seen. `level` is as at the plan."""
        self._first[level].add(hits > 0, 1)
        if hits:
            self._later[level].add(hits - 1, hits - 1 + missed)
            row.acceptance = 1 - (1 - row.acceptance) * (1 - _WEIGHT) ** hits
        if missed:
            row.acceptance *= 1 - _WEIGHT
        row.level = min(int(row.acceptance * LEVELS), LEVELS - 1)
