"""One caller's many sequences beside another's few. Time is counted in steps."""

import random
from collections import Counter, defaultdict
from itertools import count, pairwise

import numpy as np
import pytest

from engine.core.inbox import Inbox
from engine.protocol.request import Request, SamplingParams
from engine.protocol.results import Results
from engine.scheduler.limits import Limits
from engine.scheduler.plan import StepOutput
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.state import RequestState


class Engine:
    """A scheduler at depth 2, whose sampler gives each position its own number."""

    def __init__(self, rows=16, step_tokens=256, pages=10_000, caching=True):
        self.scheduler = Scheduler(Limits(rows, step_tokens, 20_000), pages, caching)
        self.steps, self.times = 0, defaultdict(list)  # by request, the step of each token
        self.finished = set()
        self._ids, self._behind, self._lengths = count(), None, {}

    def ask(self, length, tokens, prompts=1, n=1, scored=False):
        """Returns the ids of its choices."""
        params, ids = SamplingParams(max_tokens=tokens, logprobs=0 if scored else None, prompt_logprobs=scored), []
        for _ in range(prompts):
            prompt = [next(self._ids)] * length
            for _ in range(n):
                ids.append(id := next(self._ids))
                self._lengths[id] = length
                self.scheduler.add(RequestState(Request(id, prompt, params, group=ids[0]), (), 0))
        return ids

    def run(self, steps):
        for _ in range(steps):
            ahead, results, sampled = self.scheduler.plan(0), Results(), []
            if ahead:
                sampled = [row.reserved for row in ahead.decodes] + [each.start + each.size for each in ahead.chunks]
            if self._behind:
                self.scheduler.commit(*self._behind, results)
            output = StepOutput(sampled, pairs=np.zeros((len(sampled), 1, 2), np.int32))
            self._behind, self.steps = ahead and (ahead, output), self.steps + 1
            for id, token in zip(results.requests, results.tokens, strict=True):
                assert token == self._lengths[id] + len(self.times[id]), "a token was lost or doubled"
                self.times[id].append(self.steps)
            self.finished.update(each.request for each in results.finishes)

    def steps_to_finish(self, ids, most=5000):
        began = self.steps
        while not self.finished.issuperset(ids):
            assert self.steps < began + most
            self.run(1)
        return self.steps - began

    def longest_pause(self, id):
        times = [*self.times[id], self.steps]
        return max(later - earlier for earlier, later in pairwise(times))

    def rows(self):
        return sorted(Counter(row.state.request.group for row in self.scheduler.running).values())


HEAVY = {
    "many choices": ({}, {"length": 20, "tokens": 900, "prompts": 4, "n": 32}),
    "choices that fill the pages": ({"pages": 60}, {"length": 20, "tokens": 400, "prompts": 4, "n": 32}),
    "prompts that fill the pages": ({"pages": 200}, {"length": 700, "tokens": 400, "prompts": 30}),
    "a long prompt": ({}, {"length": 19_000, "tokens": 1}),
    "a long prompt and its copies": ({}, {"length": 19_000, "tokens": 1, "n": 128}),
    "many long prompts": ({}, {"length": 9000, "tokens": 900, "prompts": 16}),
    "scored prompts": ({}, {"length": 1500, "tokens": 900, "n": 128, "scored": True}),
    "short scored prompts": ({}, {"length": 30, "tokens": 900, "prompts": 128, "scored": True}),
    "a prompt that waits for pages": ({"pages": 200}, {"length": 3190, "tokens": 1}),
}


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("case", HEAVY)
def test_stream_goes_on_and_short_requests_are_answered_beside(case, caching):
    settings, heavy = HEAVY[case]
    engine = Engine(**settings, caching=caching)
    (stream,) = engine.ask(20, 400)
    engine.run(2)
    engine.ask(**heavy)
    for pause in (1, 5, 30, 90):
        engine.run(pause)
        assert engine.steps_to_finish(engine.ask(30, 8)) <= 14
    assert engine.longest_pause(stream) <= 4


def test_stream_that_came_later_is_not_preempted_for_the_pages_of_many_choices():
    engine = Engine(pages=100)
    engine.ask(20, 900, n=64)
    engine.run(5)
    (stream,) = engine.ask(20, 400)
    engine.run(390)
    assert engine.scheduler.preemptions > 5 and engine.longest_pause(stream) <= 4


def test_rows_are_split_evenly_and_then_stay_where_they_are():
    engine = Engine(rows=18)
    for expected in ([18], [9, 9], [6, 6, 6]):
        engine.ask(5, 5000, n=64)
        engine.run(20)
        assert engine.rows() == expected
    engine.run(600)
    displaced = engine.scheduler.displacements
    engine.run(1200)
    assert engine.rows() == [6, 6, 6] and engine.scheduler.displacements == displaced <= 15


def test_series_of_short_requests_displaces_one_row_and_it_comes_back():
    engine = Engine(caching=False)
    engine.ask(100, 5000, n=64)
    engine.run(20)
    for _ in range(30):
        engine.steps_to_finish(engine.ask(5, 8))
        engine.run(3)
    assert engine.scheduler.displacements == 1
    engine.run(512)
    assert engine.rows() == [16]


def test_nobody_loses_an_only_row():
    engine = Engine(rows=4)
    for _ in range(9):
        engine.ask(5, 50, n=3)
        engine.run(4)
    assert engine.rows() == [1] * 4 and engine.scheduler.displacements == 3


@pytest.mark.parametrize(("pages", "most"), [(10_000, 30), (220, 110)])
def test_endless_short_requests_do_not_starve_a_long_prompt(pages, most):
    engine = Engine(rows=64, pages=pages)
    engine.ask(500, 60)
    engine.run(3)
    (long,) = engine.ask(3200, 1)
    while long not in engine.finished:
        for _ in range(8 if pages > 1000 else 1):
            engine.ask(32, 1 if pages > 1000 else 10)
        engine.run(1)
        assert engine.steps < most


@pytest.mark.parametrize("seed", range(30))
def test_all_that_is_not_aborted_finishes_and_nothing_stays_held(seed):
    draw = random.Random(seed)
    rows, pages = draw.choice([1, 2, 5, 40]), draw.choice([13, 30, 300])
    engine, wanted = Engine(rows, draw.choice([40, 256]), pages, draw.random() < 0.5), set()
    for _ in range(12):
        sizes = (draw.choice(each) for each in ([1, 20, 140], [1, 9, 60], [1, 1, 3], [1, 1, 8]))
        wanted.update(engine.ask(*sizes, scored=draw.random() < 0.15))
        engine.run(draw.choice([0, 1, 12]))
        wanted.remove(aborted := draw.choice(sorted(wanted)))
        engine.scheduler.abort(aborted)
    engine.steps_to_finish(wanted, 20_000)
    engine.run(2)
    scheduler = engine.scheduler
    assert (len(scheduler.free_rows), scheduler.pages.available, scheduler.has_work) == (rows, pages, False)
    assert not any(vars(scheduler.waiting).values())


def test_request_is_not_behind_all_of_an_earlier_groups_on_its_way_into_the_loop():
    inbox = Inbox()
    for id in range(201):
        inbox.add(Request(id, [1] * 5000, SamplingParams(), group=7 if id < 200 else None))
    del inbox.requests[1]
    assert [each.id for each in inbox.take()] == [0, 200, 2]
