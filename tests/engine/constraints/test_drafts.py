"""Drafts under a grammar, on the strict device, against blocking decoding that runs none."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import pytest

from engine.constraints.matching import CompiledGrammar, GrammarConstraint
from engine.constraints.position import MatcherState
from engine.protocol.request import Grammar
from tests.counts import usually
from tests.engine.constraints.test_isolation import grammar_processes, request
from tests.engine.core.harness import blocking, strict_core
from tests.engine.core.test_drafts import drafting_core
from tests.engine.scenarios import (
    END,
    GRAMMARS,
    Arrival,
    assert_nothing_held,
    assert_same,
    byte_tokenizer,
    play,
    play_together,
    scenario,
)
from tests.engine.vision_scenarios import MOONDREAM

pytest.importorskip("llguidance")

FORM = Grammar("regex", "name: [a-z]{2,4}, age: [0-9]{1,2}, (town|city): [A-Z]{9}, code: [0-9]{12}")
TIGHT = {"max_num_seqs": 6, "max_num_batched_tokens": 40, "kv_cache_tokens": 112}
NO_ROLLBACK = Grammar("grammar", 'start: "first " word "! second " word "!"\nword[max_tokens=4]: /[a-z]+/')


@pytest.fixture(scope="module", autouse=True)
def _one_fork_server():
    with closing(strict_core()):
        yield


def without_drafts(arrivals, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GrammarConstraint, "takes_drafts", False)
        return blocking(arrivals, **settings)


@cache
def constrained(seed):
    """A scenario in which two requests of three have a grammar, and its replies. The first is sure to preempt."""
    if not seed:
        kinds = [FORM, FORM, NO_ROLLBACK, GRAMMARS[1], FORM]
        extras = [{}, {"frequency_penalty": 1.0}, {"logprobs": 2}, {"top_k": 3}, {"max_tokens": 27}]
        arrivals = [Arrival(0, request(id, kinds[id], **extras[id])) for id in range(5)]
        arrivals.append(Arrival(0, request(5, max_tokens=40)))
        return arrivals, {}, without_drafts(arrivals)
    found, arrivals = scenario(seed), []
    for index, arrival in enumerate(found.arrivals):
        if grammar := [FORM, NO_ROLLBACK, None, FORM, GRAMMARS[1], None][index % 6]:
            params = replace(arrival.request.params, grammar=grammar, allowed_token_ids=None)
            arrival = replace(arrival, request=replace(arrival.request, params=params))
        arrivals.append(arrival)
    return arrivals, found.settings, without_drafts(arrivals)


def watched(core):
    """Counts what becomes of the drafts of rows with a grammar."""
    seen, collect = Counter(), core.runner.collect

    def collect_and_count(step):
        output, plan = collect(step), step.plan
        for row, drafts, count in zip(plan.decodes, plan.drafts, output.counts or (), strict=False):
            if drafts and row.state.request.params.grammar:
                outcome = "late" if not count else "kept" if count > 1 else "rejected"
                seen["forced" if row in plan.forced else "proposed", "zombie" if row.zombie else outcome] += 1
        return output

    core.runner.collect = collect_and_count
    return seen


@pytest.mark.parametrize("late", [False, True], ids=["prompt masks", "late masks"])
@pytest.mark.parametrize("drafter", [False, True], ids=["forced alone", "drafter"])
def test_drafts_change_no_token_under_a_grammar(monkeypatch, drafter, late):
    scenarios = {seed: constrained(seed) for seed in range(usually(1, full=20))}
    monkeypatch.setattr("engine.constraints.position._PLAIN_TOKENS", 1)
    if late:
        wait, draw = CompiledGrammar.wait_for_masks, random.Random(0)
        monkeypatch.setattr(CompiledGrammar, "wait_for_masks", lambda *args: draw.random() < 0.6 and wait(*args))
    seen, preemptions = Counter(), 0
    for seed, (arrivals, settings, expected) in scenarios.items():
        settings = settings | TIGHT | {"pipeline_depth": 1 if seed % 4 == 3 else 2}
        right = partial(random.Random(seed).randint, 0, 4)
        core = drafting_core(expected, 4, right, seed, **settings)[0] if drafter else strict_core(seed, **settings)
        for grammar in FORM, NO_ROLLBACK, GRAMMARS[1]:  # so that no request starts later than its tick
            core.grammars.compiler.check(grammar)
        outcomes = watched(core)
        assert_same(play(core, arrivals), expected)
        assert_nothing_held(core)
        seen, preemptions = seen + outcomes, preemptions + core.stats().preemptions
        core.close()
    assert preemptions and seen["forced", "kept"]
    assert not drafter or (seen["proposed", "kept"] and seen["proposed", "rejected"])
    assert not late or seen["forced", "late"] + seen["proposed", "late"]


def test_a_mask_that_ignores_the_drafts_before_it_is_caught(monkeypatch):
    expected = without_drafts([Arrival(0, asked := request(0, FORM))])
    fill = GrammarConstraint.fill

    def first_for_all(constraint, masks):
        error = fill(constraint, masks)
        masks[1:] = masks[0]
        return error

    monkeypatch.setattr(GrammarConstraint, "fill", first_for_all)
    with pytest.raises(AssertionError):
        assert_same(play_together(strict_core(), asked), expected)


@pytest.mark.parametrize("settings", [{}, {"pipeline_depth": 1}, {"spec": MOONDREAM}], ids=["2", "1", "regions"])
def test_fixed_text_takes_few_steps_without_a_drafter(monkeypatch, settings):
    monkeypatch.setattr("engine.constraints.position._PLAIN_TOKENS", 0)  # a busy machine can make a mask late
    core, text = strict_core(**settings), "the same forty-five letters in every one reply"
    tokens = play_together(core, request(0, Grammar("regex", text)))[0].tokens
    assert tokens == [*byte_tokenizer().encode(text).ids, END] and core.stats().accepted_tokens >= 30


def test_a_reply_goes_on_in_a_new_process_whenever_its_own_ends_under_drafts(monkeypatch):
    expected, core = without_drafts([Arrival(0, asked := request(0, FORM))]), strict_core()
    others, expect, killed = grammar_processes(core), MatcherState.expect, []

    def kill_and_expect(position, drafts):
        if drafts and position.tokens[4:] and not killed:
            killed.extend(grammar_processes(core) - others)
            killed[0].kill()
        expect(position, drafts)

    monkeypatch.setattr(MatcherState, "expect", kill_and_expect)
    assert_same(play_together(core, asked), expected)
    assert len(killed) == 1
