"""The choice of depth, on a made-up device whose times and acceptance the test sets."""

import random

import pytest

from engine.protocol.request import Request, SamplingParams
from engine.protocol.results import Results
from engine.scheduler.depth import DepthPolicy
from engine.scheduler.limits import Limits
from engine.scheduler.plan import StepOutput
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.state import RequestState

LIMITS = Limits(rows=32, step_tokens=512, context=2**16, drafts=15, drafter=True)


class Device:
    """A step takes 1, `per_token` for each token after its first, and `per_proposal`. Every reply is all 1s."""

    def __init__(self, chances, per_token, per_proposal=0.0):
        self.chances, self.per_token, self._per_proposal = chances, per_token, per_proposal
        self._scheduler = Scheduler(LIMITS, 2**14, False, policy=DepthPolicy(LIMITS, free=not per_proposal))
        self._draw, self._behind, self._proposals = random.Random(0), None, {}
        for id in range(len(chances)):
            self._scheduler.add(RequestState(Request(id, [1], SamplingParams(max_tokens=2**15)), (), 0))

    def speedup(self, steps):
        """Over no drafter, at depth 2 and with noise in the times. Leaves each row's mean drafts in `depths`."""
        results, seconds, self.depths = Results(), 0.0, [0.0] * len(self.chances)
        for _ in range(steps):
            plan = self._scheduler.plan(0)
            if self._behind:
                self._scheduler.commit(*self._behind[:2], results)
                self._scheduler.policy.time(self._behind[0], *self._behind[2:])
            forward, rest = 1 + self.per_token * (plan.tokens - 1), self._per_proposal * plan.proposals
            noise = self._draw.uniform(0.95, 1.1)
            self._behind, seconds = (plan, self._run(plan), forward * noise, rest * noise), seconds + forward + rest
            for row, drafts in zip(plan.decodes, plan.drafts, strict=False):
                self.depths[row.state.id] += drafts / steps
        rows = len(self.chances)
        return len(results.tokens) / seconds / (rows / (1 + self.per_token * (rows - 1)))

    def _run(self, plan):
        rows, counts = [*plan.decodes, *(chunk.row for chunk in plan.chunks)], []
        for entry, row in enumerate(rows):
            run = self._proposals.get(row, [])[: plan.drafts[entry] if entry < len(plan.drafts) else 0]
            counts.append(1 + [*run, 0].index(0))
            self._proposals[row] = [
                int(self._draw.random() < self.chances[row.state.id]) for _ in range(plan.proposals)
            ]
        proposals = [self._proposals[row] for row in rows] if plan.proposals else None
        return StepOutput([1] * (plan.entries + plan.drafted), counts if plan.drafted else None, proposals)


def best_fixed(chance, rows, per_token, per_proposal):
    def speed(depth):
        kept = sum(chance**place for place in range(depth + 1))
        return kept / (1 + per_token * (rows * (1 + depth) - 1) + per_proposal * depth)

    return max(speed(depth) for depth in range(16) if rows * (1 + depth) <= LIMITS.logits) / speed(0)


@pytest.mark.parametrize("per_proposal", [0, 0.3], ids=["free", "costly"])
@pytest.mark.parametrize("per_token", [0.003, 0.15], ids=["bound by memory", "bound by arithmetic"])
@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("chance", [0, 0.3, 0.7, 0.97])
def test_it_comes_near_the_best_fixed_depth_and_loses_little_where_that_is_none(chance, rows, per_token, per_proposal):
    best = best_fixed(chance, rows, per_token, per_proposal)
    assert Device([chance] * rows, per_token, per_proposal).speedup(1500 if rows == 1 else 400) > max(0.96, 0.88 * best)


def test_each_row_gets_its_own_depth():
    device = Device([0.97, 0.0], per_token=0.1)
    device.speedup(300)
    assert device.depths[0] > 6 and device.depths[1] < 0.2


@pytest.mark.parametrize("per_proposal", [0, 0.1], ids=["free", "costly"])
def test_it_follows_acceptance_down_to_none_and_up_again(per_proposal):
    device = Device([0.95], 0.1, per_proposal)
    assert device.speedup(100) > 2
    device.chances = [0.0]
    device.speedup(100)
    assert device.speedup(200) > 0.97
    device.chances = [0.95]
    assert device.speedup(900) > 1.8


def with_a_draft_model(chance, rows, steps):
    """Its speed over no drafter's, as a CPU runs SmolLM2-135M for 360M: a step is free up to 6 tokens."""
    share, device = 0.37, Device([chance] * rows, 0)
    scheduler = Scheduler(LIMITS, 2**14, False, policy=DepthPolicy(LIMITS, False, share))
    for id in range(rows):
        scheduler.add(RequestState(Request(id, [1] * 32, SamplingParams(max_tokens=2**15)), (), 0))

    def forward(tokens):
        return max(1, 0.3 + tokens / 8)

    results, seconds, behind, read = Results(), 0.0, None, {}
    for _ in range(steps):
        plan = scheduler.plan(0)
        if behind:
            scheduler.commit(*behind[:2], results)
            scheduler.policy.time(behind[0], *behind[2:])
        drafting, output = [row for row in plan.decodes if row.proposed], device._run(plan)
        for row in drafting:
            length, step = read.get(row, (0, None))
            plan.catch_up += 0 if step == plan.step - 1 else row.reserved - length
            read[row] = row.reserved, plan.step
        if plan.proposals:
            output.proposals = [
                ids * bool(row.proposed) for row, ids in zip(plan.decodes, output.proposals, strict=True)
            ]
        rest = share * (plan.proposals * forward(len(drafting)) + plan.catch_up / 8)
        behind = plan, output, forward(plan.tokens), rest
        seconds += rest + (not plan.chunks) * forward(plan.tokens)
    return len(results.tokens) / seconds / (rows / forward(rows))


@pytest.mark.parametrize("rows", [1, 4, 8, 32])
@pytest.mark.parametrize("chance", [0, 0.75])
def test_a_draft_model_is_not_made_to_read_rows_for_which_it_will_not_draft(chance, rows):
    assert with_a_draft_model(chance, rows, 1200) > (1.15 if chance and rows == 1 else 0.95)
