"""The order of the tick, and the kinds of fault that pipelined engines are known for."""

import json
import math
from dataclasses import replace

import pytest
import torch

from engine.errors import RequestError
from engine.protocol import layout
from engine.protocol.request import Grammar, Request, SamplingParams
from engine.scheduler.plan import StepOutput
from tests.engine.core.harness import blocking, strict_core
from tests.engine.scenarios import END, GRAMMARS, SPEC, Arrival, assert_nothing_held, assert_same, play, play_together
from tests.engine.strict import raw


def request(id, length=5, **settings):
    defaults = {"max_tokens": 20, "temperature": 0, "seed": id}
    return Request(id, [(id * 37 + at * 11) % 256 for at in range(length)], SamplingParams(**defaults | settings))


def alone(each):
    return blocking([Arrival(0, each)])[each.id]


def stopping_at(each, count):
    """`each`, made to stop at its token number `count`."""
    tokens = alone(each).tokens
    assert tokens[count - 1] not in tokens[: count - 1]
    return replace(each, params=replace(each.params, stop_token_ids=[tokens[count - 1]]))


def spy(core):
    calls = []
    for owner, name in ((core.runner, "_sample"), (core.loop, "_commit")):
        method = getattr(owner, name)
        setattr(
            owner,
            name,
            lambda step, *rest, name=name, method=method: (calls.append((name, step.plan.step)), method(step, *rest)),
        )
    return calls


def test_a_plain_step_is_sampled_before_the_one_behind_is_committed():
    calls = spy(core := strict_core())
    play_together(core, request(0, max_tokens=2))
    assert calls == [("_sample", 0), ("_sample", 1), ("_commit", 0), ("_commit", 1)]


def test_a_masked_step_is_forwarded_before_that_commit_and_sampled_after_it():
    calls = spy(core := strict_core())
    pack = core.runner._packer.pack
    core.runner._packer.pack = lambda plan, out: (calls.append(("launch", plan.step)), pack(plan, out))[1]
    replies = play_together(core, request(0, max_tokens=2, allowed_token_ids=[40, 41]))
    assert calls == [("launch", 0), ("_sample", 0), ("launch", 1), ("_commit", 0), ("_sample", 1), ("_commit", 1)]
    assert set(replies[0].tokens) <= {40, 41}


def test_a_stop_token_leaves_a_zombie_and_a_length_stop_does_not():
    play_together(core := strict_core(), request(0))
    assert (core.stats().steps, core.stats().zombie_rows) == (20, 0)
    replies = play_together(core := strict_core(), stopping_at(request(0), 3))
    assert (len(replies[0].tokens), core.stats().steps, core.stats().zombie_rows) == (3, 4, 1)


def test_a_grammar_is_fed_each_token_once_and_never_its_end():
    core, fed = strict_core(kv_cache_tokens=96), {}
    enqueue = core._enqueue

    def enqueue_watched(state):
        advance = state.constraint.advance
        state.constraint.advance = lambda token: (fed.setdefault(state.id, []).append(token), advance(token))
        enqueue(state)

    core._enqueue = enqueue_watched
    long = Grammar("regex", "[a-z]{60}")
    replies = play_together(core, *(request(id, grammar=long, max_tokens=80) for id in range(3)))
    assert core.stats().preemptions
    assert all(replies[id].tokens == [*fed[id], END] and len(fed[id]) == 60 for id in range(3))


def test_penalties_see_tokens_in_flight_when_their_request_joins_a_plain_batch():
    penalised = request(
        1, max_tokens=60, presence_penalty=2, frequency_penalty=2, repetition_penalty=50, ignore_eos=True
    )
    arrivals = [Arrival(0, request(0, max_tokens=60)), Arrival(4, penalised)]
    replies = play(strict_core(), arrivals)
    assert len(set(replies[1].tokens)) == 60 > len(set(replies[0].tokens))
    assert_same(replies, blocking(arrivals))


def test_a_rows_penalty_counts_do_not_reach_its_next_request():
    first, second = (replace(request(0, repetition_penalty=3), id=id) for id in range(2))
    replies = play_together(strict_core(max_num_seqs=1), first, second)
    assert replies[0].tokens == replies[1].tokens


def test_a_zombies_extra_position_does_not_enter_the_prefix_cache():
    # 15 positions are committed when it stops, and the zombie writes the page's last.
    play_together(core := strict_core(), stopping_at(request(0, length=13), 3))
    assert core.stats().zombie_rows == 1 and core.stats().kv_pages["cached"] == 0
    play_together(core, stopping_at(request(1, length=14), 3))
    assert core.stats().kv_pages["cached"] == 1


def test_pages_are_not_published_before_their_step_is_committed():
    core, first = strict_core(), request(0, length=40)
    core.add(first)
    core.tick()
    core.abort(0)
    replies = play_together(core, replace(first, id=1))
    assert replies[1].cached_tokens == 0 and replies[1].tokens == alone(first).tokens


def test_the_next_turn_of_a_chat_finds_the_prompt_and_the_reply_cached():
    first = request(0, length=20, max_tokens=30, ignore_eos=True)
    reply = play_together(core := strict_core(), first)[0]
    turn = replace(first, id=1, prompt=[*first.prompt, *reply.tokens, 1, 2, 3])
    replies = play_together(core, turn, replace(turn, id=2, cache_salt="another tenant"))
    assert (replies[1].cached_tokens, replies[2].cached_tokens) == (48, 0)
    assert replies[1].tokens == replies[2].tokens == alone(turn).tokens


def test_requests_with_one_prompt_prefill_it_once():
    replies = play_together(strict_core(), *(replace(request(0, length=40), id=id) for id in range(3)))
    assert [reply.cached_tokens for reply in replies.values()] == [0, 32, 32]


def test_a_request_preempted_with_a_step_in_flight_loses_and_repeats_no_token():
    settings = {"max_tokens": 80, "temperature": 1, "frequency_penalty": 1, "ignore_eos": True}
    arrivals = [Arrival(0, request(id, **settings)) for id in range(3)]
    replies = play(core := strict_core(kv_cache_tokens=96), arrivals)
    assert core.stats().preemptions and core.stats().zombie_rows
    assert_same(replies, blocking(arrivals))
    assert_nothing_held(core)


@pytest.mark.parametrize("short_of", [{"max_num_seqs": 3}, {"kv_cache_tokens": 96}], ids=str)
def test_choices_that_give_way_to_a_newcomer_lose_and_repeat_no_token(short_of):
    settings = {"max_tokens": 25, "temperature": 1, "frequency_penalty": 1, "ignore_eos": True}
    arrivals = [Arrival(0, replace(request(id, **settings), group=0)) for id in range(4)]
    arrivals.append(Arrival(16, request(4, max_tokens=3)))
    replies = play(core := strict_core(**short_of), arrivals)
    assert core.stats().displacements
    assert_same(replies, blocking(arrivals))
    assert_nothing_held(core)


def test_a_zombie_keeps_its_row_and_pages_until_its_last_step_commits():
    core = strict_core(max_num_seqs=1)
    core.add(stopping_at(request(0), 3))
    core.add(request(1))
    while not ((results := core.tick()) and results.finishes):
        pass
    assert core.stats().kv_pages["held"] == 1 and not core.scheduler.free_rows
    assert core.tick() is None
    assert (core.stats().kv_pages["held"], core.stats().waiting) == (0, 1)


@pytest.mark.parametrize("length", [1, 80, SPEC.context - 1])
def test_a_reply_fills_the_context_and_no_step_runs_past_it(length):
    core = strict_core(kv_cache_tokens=SPEC.context)
    reply = play_together(core, request(0, length, max_tokens=None, ignore_eos=True))[0]
    assert (length + len(reply.tokens), reply.reason, core.stats().preemptions) == (SPEC.context, "length", 0)


def test_prefills_in_a_row_keep_their_own_first_tokens():
    arrivals = [Arrival(id, request(id, length=9 + id)) for id in range(6)]
    assert_same(play(strict_core(max_num_batched_tokens=16), arrivals), blocking(arrivals))


@pytest.mark.parametrize("delay", [0, 1, 7])
def test_seeded_output_does_not_depend_on_timing(delay):
    seeded = request(1, temperature=1)
    replies = play(strict_core(delay), [Arrival(0, request(0, allowed_token_ids=[3])), Arrival(delay, seeded)])
    assert replies[1].tokens == alone(seeded).tokens != alone(request(1, temperature=1, seed=9)).tokens


@pytest.mark.parametrize("tiny", [{"temperature": 1e-40}, {"temperature": 2e-5}, {"top_p": 1e-40}, {"top_p": 0}])
def test_a_tiny_temperature_or_top_p_is_greedy(tiny):
    assert alone(request(0, **{"temperature": 1} | tiny)).tokens == alone(request(0)).tokens


def test_logprobs_of_minus_infinity_and_nan_still_make_json():
    pairs = torch.zeros(1, 3, 2, dtype=torch.int32)
    pairs[0, :, 1] = torch.tensor([-math.inf, math.nan, -1.5]).view(torch.int32)
    logprobs = StepOutput([0], pairs=pairs.numpy()).logprobs(0, top=2)
    json.dumps(logprobs, allow_nan=False)
    assert [logprobs.logprob, logprobs.top[0][1], logprobs.top[1][1]] == [-9999, -9999, -1.5]


def test_an_aborted_request_is_gone_after_one_step():
    core = strict_core()
    core.add(request(0, max_tokens=80))
    for _ in range(5):
        core.tick()
    core.abort(0)
    assert core.tick() is None and not core.has_work
    assert_nothing_held(core)


def test_min_tokens_holds_back_the_end_but_a_finished_grammar_still_ends():
    eager_to_end = {"logit_bias": {END: 100}, "min_tokens": 7}
    assert alone(request(0, **eager_to_end)).tokens.index(END) == 7
    assert alone(request(0, grammar=Grammar("regex", "ab"), **eager_to_end)).tokens.index(END) == 2


def test_a_bad_request_or_grammar_harms_no_other():
    core = strict_core()
    with pytest.raises(RequestError, match="token ids"):
        core.add(Request(9, [SPEC.vocab], SamplingParams()))
    good = request(1, grammar=GRAMMARS[0])
    replies = play_together(core, request(0, grammar=Grammar("regex", "(")), good)
    assert replies[0].reason == "error" and "regular expression" in replies[0].error
    assert replies[1].tokens == alone(good).tokens
    assert_nothing_held(core)


def test_a_grammar_that_fails_midway_ends_its_request_alone():
    core, enqueue = (core := strict_core()), core._enqueue

    def enqueue_failing(state):
        if state.constraint:
            fill = state.constraint.fill
            state.constraint.fill = lambda mask: "too complex" if len(state.tokens) > 7 else fill(mask)
        enqueue(state)

    core._enqueue = enqueue_failing
    replies = play_together(core, request(0, allowed_token_ids=[1]), request(1))
    assert (replies[0].tokens, replies[0].reason, replies[0].error) == ([1, 1, 1], "error", "too complex")
    assert replies[1].tokens == alone(request(1)).tokens
    assert_nothing_held(core)


def test_a_steady_decode_step_uploads_no_token_no_position_and_no_setting():
    core = strict_core()
    core.add(request(0, length=2))
    for _ in range(4):
        core.tick()
    core.close()
    inputs = raw(core.runner.programs.inputs).tolist()
    assert inputs[: layout.HEADER] == [1, 1, 1, 0, 0]
    assert inputs[layout.HEADER + layout.START] == layout.FROM_ROW
