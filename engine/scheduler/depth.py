"""How many drafts each row runs, and how many are proposed: whatever gives the most tokens a second, down to none."""

from operator import add

from engine.protocol.layout import SAMPLE
from engine.scheduler.acceptance import LEVELS, Acceptance
from engine.scheduler.costs import CostCurve
from engine.scheduler.limits import Limits
from engine.scheduler.plan import Plan, StepOutput

_MARGIN = 1.03  # that drafts must promise over none, since the figures are noisy
_LEAST_GAIN = 0.03
_REFRESH_STEPS = 16
# A drafter that costs time and is not worth it is tried again for a few steps, after pauses that grow.
_PROBE_STEPS, _FIRST_PAUSE, _LONGEST_PAUSE = 4, 64, 1024
_PROBE_SHARE = 0.015  # of the time, at most, for catching up in order to try it
_PROVEN_STEPS = 16  # of proposing without a break: it was no trial


class DepthPolicy:
    """`free` is for a drafter that proposes in every step. Its drafts are scored even while none is run.

    `least_share` is for a draft model, which has to read a row before it can draft: what one of its passes takes at
    least, as a share of the target's forward.
    """

    def __init__(self, limits: Limits, free: bool, least_share: float = 0.0) -> None:
        self.fixed: int | None = None  # pins the depth, for tests and benchmarks
        self._limits, self._free, self._least_share = limits, free, least_share
        self._acceptance = Acceptance(unknown=0.1 if free else 0.6)
        self._verifying, self._proposing = CostCurve(limits.logits), CostCurve(limits.drafts)
        self._curves: tuple[list[float] | None, list[float] | None] = None, None
        self._choices: dict[tuple[int, ...], list[int]] = {}  # by the number of rows at each level, and `_resting`
        self._resting = 1  # 0 while drafts are wanted; 2 until the last try has been made up for
        self._timed = self._aged = self._streak = 0  # steps: all, those that make measurements older, and proposing
        self._proposed_for = 0  # rows, when proposing was last timed in more than a probe
        self._pause, self._paused = _FIRST_PAUSE, 0
        self._owed = 0.0  # seconds without a probe that make up for the drafter's catching up

    def choose(self, plan: Plan) -> list[int]:
        """The drafts that each decode row should run. Sets the plan's proposals."""
        # One miss says little of a draft model, and to stop for it would end the evidence. So its rows share a rate.
        plan.levels = levels = [-1] * len(plan.decodes) if self._least_share else [row.level for row in plan.decodes]
        if self.fixed is None:
            rows = tuple(map(levels.count, (*range(LEVELS), -1)))
            key = *rows, self._resting
            depths = self._choices.get(key) or self._choices.setdefault(key, self._best_depths(rows))
            plan.proposals = self._limits.drafts if self._free else max(depths) or self._probe(len(levels))
            self._resting = 0 if max(depths) else 2 if self._owed and self._proposed_for else 1
            if max(depths):
                self._paused = 0
        else:
            depths = [min(self.fixed, self._limits.drafts)] * (LEVELS + 1)
            plan.proposals = self._limits.drafts if self._free else depths[0]
        wanted = [min(depths[level], row.proposed) for level, row in zip(levels, plan.decodes, strict=True)]
        for row in plan.decodes:
            row.proposed = plan.proposals
        if self._least_share and plan.proposals and not max(depths):  # a probe has only the shortest row read
            for row in sorted(plan.decodes, key=lambda row: (not row.state.takes_drafts, row.reserved))[1:]:
                row.proposed = 0
        for chunk in plan.chunks:
            chunk.row.proposed = plan.proposals
        return wanted

    def learn(self, plan: Plan, output: StepOutput) -> None:
        """Score each row's last proposal against the step's tokens, and note its new one."""
        line, proposals, score = 0, output.proposals, self._acceptance.score
        for entry, (row, level) in enumerate(zip(plan.decodes, plan.levels, strict=True)):
            drafts, hits = (plan.drafts[entry], output.counts[entry] - 1) if output.counts else (0, 0)
            if row.proposal and not (row.zombie or row.mask_late or row in plan.forced):
                missed = hits < drafts
                if not missed and hits < len(row.proposal):  # the step's last token judges one more
                    missed = output.tokens[line + hits] != row.proposal[hits]
                    hits += not missed
                score(row, level, hits, missed)
            row.proposal = proposals[entry] if proposals and not row.mask_late else ()
            line += 1 + drafts
        for entry, (row, _, _, action, _) in enumerate(plan.chunks, len(plan.decodes)):
            row.proposal = proposals[entry] if proposals and action == SAMPLE and not row.mask_late else ()

    def time(self, plan: Plan, forward: float, rest: float) -> None:
        """A committed step's seconds, in its forward and after it."""
        if plan.decodes:
            self._streak = self._streak + 1 if plan.proposals else 0
        if plan.catch_up:
            self._owed += rest / _PROBE_SHARE
        elif self._streak > _PROVEN_STEPS:
            self._owed = 0
        self._owed = max(self._owed - forward, 0)
        if plan.chunks:
            self._verifying.record_prefill(plan.tokens, forward)
            if len(self._choices) > _REFRESH_STEPS:  # nothing else clears them while every step has a chunk
                self._choices.clear()
            return
        # What is forgotten looks cheap and is tried again, which has to wait like a probe.
        self._timed, self._aged = self._timed + 1, self._aged + (not self._owed)
        new = self._verifying.record(plan.tokens, forward + rest if self._free else forward, self._aged)
        if not self._free and not plan.catch_up:
            if plan.drafted and plan.proposals:
                self._proposed_for = len(plan.decodes)
            elif 4 * len(plan.decodes) <= self._proposed_for:  # it would take less now
                self._proposing, self._proposed_for = CostCurve(self._limits.drafts), 0
            new |= self._proposing.record(plan.proposals, rest, self._aged)
        if new or not self._timed % _REFRESH_STEPS:
            self._curves = self._verifying.seconds(self._aged), self._proposing.seconds(self._aged)
            self._choices.clear()

    def _best_depths(self, rows: tuple[int, ...]) -> list[int]:
        """By level. Drafts are added in the order of their chances, and the best total wins."""
        depths, best = [0] * len(rows), [0] * len(rows)
        if not (verifying := self._curves[0]) or not (lines := sum(rows)):
            return best
        proposing = self._proposal_seconds(lines, verifying[lines])
        gains = [
            (gain, level)
            for level, count in enumerate(rows)
            if count
            for gain in self._acceptance.gains(level, self._limits.drafts)
            if gain > _LEAST_GAIN
        ]
        tokens, deepest, best_speed = float(lines), 0, _MARGIN * lines / (verifying[lines] + proposing[0])
        for gain, level in sorted(gains, reverse=True):
            if lines + rows[level] > self._limits.logits:
                break
            depths[level] += 1
            lines, tokens, deepest = lines + rows[level], tokens + gain * rows[level], max(deepest, depths[level])
            if (speed := tokens / (verifying[lines] + proposing[deepest])) > best_speed:
                best, best_speed = depths.copy(), speed
        return best

    def _proposal_seconds(self, rows: int, forward: float) -> list[float]:
        """By their number. After a rest a draft model reads the rows, taken to be as long as what is still to come."""
        idle, *measured = self._curves[1] or [0.0] * (1 + self._limits.drafts)
        reading = self._resting * self._least_share * min(rows * self._verifying.least_per_token, forward)
        least = self._least_share * forward
        return [idle, *(max(each, idle + count * least) + reading for count, each in enumerate(measured, 1))]

    def _probe(self, rows: int) -> int:
        self._paused += self._paused >= self._pause or not self._owed
        if self._paused == self._pause + _PROBE_STEPS or (self._paused == self._pause and not self._could_pay(rows)):
            self._pause, self._paused = min(2 * self._pause, _LONGEST_PAUSE), 0
        return int(self._paused >= self._pause)

    def _could_pay(self, rows: int) -> bool:
        """If every draft were right. A probe finds out no more than how many are."""
        if not (verifying := self._curves[0]) or not rows:
            return False
        steps = map(add, verifying[rows::rows], self._proposal_seconds(rows, verifying[rows]))
        plain = next(steps)
        return any(tokens * plain > _MARGIN * seconds for tokens, seconds in enumerate(steps, 2))
