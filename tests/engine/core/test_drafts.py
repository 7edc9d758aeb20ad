"""Steps of several tokens a row, on the strict device, against blocking decoding without drafts."""

import math
import random
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

from engine.constraints.masks import fill_masks
from engine.devices.cpu import CpuDevice
from engine.devices.profiles import PROFILES
from engine.devices.simulated import SimulatedDevice
from engine.protocol import layout
from engine.scheduler import drafts, scheduler
from tests.counts import usually
from tests.engine.core.harness import blocking, expected, strict_core
from tests.engine.core.test_loop import alone, request, stopping_at
from tests.engine.drafters import ScriptedDrafter
from tests.engine.scenarios import (
    SPEC,
    Arrival,
    assert_nothing_held,
    assert_same,
    play,
    play_together,
    scenario,
    tiny_core,
)
from tests.engine.strict import DeviceFault
from tests.engine.vision_scenarios import MOONDREAM, SMOLVLM, vision_scenario

NGRAM = {"method": "ngram"}
WARM = {"temperature": 3, "ignore_eos": True, "logprobs": 2}  # so that tokens seldom repeat


def drafting_core(replies, most, right, seed=0, **settings):
    """Returns the loop, and a list that gets (drafts, kept drafts, whether it was a zombie) for each decode entry."""
    drafter, seen = ScriptedDrafter(most, replies, right), []
    core = strict_core(seed, drafter.kernels, drafter=drafter, **settings)
    core.scheduler.policy.fixed = most
    drafter.scheduler, collect = core.scheduler, core.runner.collect

    def collect_and_note(step):
        output = collect(step)
        for row, drafted, count in zip(step.plan.decodes, step.plan.drafts, output.counts or (), strict=False):
            seen.append((drafted, count - 1, row.zombie))
        return output

    core.runner.collect = collect_and_note
    return core, seen


def check(seed, most=4, **settings):
    traffic, right = scenario(seed), partial(random.Random(seed).randint, 0, most)
    core, seen = drafting_core(expected(seed), most, right, seed, **traffic.settings | settings)
    assert_same(play(core, traffic.arrivals), expected(seed))
    assert_nothing_held(core)
    return core.stats(), seen


def test_drafts_change_no_token_in_tight_limits_and_a_hostile_order():
    stats, seen = zip(*(check(seed) for seed in range(usually(10, full=60))), strict=True)
    entries = {entry for each in seen for entry in each}
    assert {(4, kept, False) for kept in range(5)} <= entries
    assert {drafted for drafted, _, _ in entries} == set(range(5))
    assert any(kept and zombie for _, kept, zombie in entries)
    assert sum(each.preemptions for each in stats) and sum(each.kv_pages["cached"] for each in stats)


@pytest.mark.parametrize("settings", [{"pipeline_depth": 1}, {"enforce_eager": True}, {"most": 15}], ids=str)
def test_drafts_change_no_token_when_blocking_eager_or_many(settings):
    assert any(kept for _, kept, _ in check(1, **settings)[1])


@pytest.mark.parametrize("right", range(layout.MAX_DRAFTS + 1))
def test_a_step_yields_every_right_draft_and_one_token_more(right):
    asked = request(0, max_tokens=40, **WARM)
    wanted = {0: alone(asked)}
    core, seen = drafting_core(wanted, layout.MAX_DRAFTS, lambda: right, seed=right)
    assert_same(play_together(core, asked), wanted)
    assert seen[0] == (layout.MAX_DRAFTS, right, False)
    assert all(kept == min(drafted, right) for drafted, kept, _ in seen)
    # Near the limit, positions that are booked but then rejected can cost one more step.
    assert core.stats().steps - math.ceil(39 / (right + 1)) in (1, 2) and not core.stats().zombie_rows


@pytest.mark.parametrize("count", range(2, 8))
def test_a_stop_within_a_run_drops_the_rest_and_caches_none_of_it(count):
    # The prompt's step gives the first token, and the next the second to sixth. Position 15 ends a page.
    endless = request(0, length=13, max_tokens=40, **WARM)
    asked = stopping_at(endless, count)
    core, seen = drafting_core({0: alone(endless)}, 4, lambda: 4)
    assert_same(play_together(core, asked), {0: alone(asked)})
    assert seen[-1] == (4, 4, True) and core.stats().zombie_rows == 1
    assert core.stats().kv_pages["cached"] == (13 + count - 1) // layout.PAGE_TOKENS
    assert_nothing_held(core)


def test_the_next_turn_finds_no_rejected_draft_in_the_prefix_cache():
    first = request(0, length=20, max_tokens=45, **WARM)
    wanted = {0: alone(first)}
    turn = replace(first, id=1, prompt=[*first.prompt, *wanted[0].tokens], params=replace(first.params, max_tokens=9))
    wanted[1] = alone(turn)
    core, _ = drafting_core(wanted, 7, lambda: 2)
    play_together(core, first)
    assert_same(replies := play_together(core, turn), wanted)
    assert replies[1].cached_tokens == 64


@pytest.mark.parametrize("right", [0, 2, 6])
def test_a_row_preempted_with_drafts_in_flight_loses_and_repeats_no_token(right):
    arrivals = [Arrival(0, request(id, 14 - 5 * id, max_tokens=50, **WARM)) for id in range(3)]
    wanted = blocking(arrivals)
    core, seen = drafting_core(wanted, 6, lambda: right, seed=right, kv_cache_tokens=96)
    assert_same(play(core, arrivals), wanted)
    assert core.stats().preemptions and any(drafted and zombie for drafted, _, zombie in seen)
    assert_nothing_held(core)


@pytest.mark.parametrize("length", [1, SPEC.context - 3])
def test_no_draft_runs_past_the_context(length):
    asked = request(0, length, max_tokens=None, **WARM)
    wanted = {0: alone(asked)}
    core, _ = drafting_core(wanted, 15, lambda: 9, kv_cache_tokens=SPEC.context)
    assert_same(play_together(core, asked), wanted)
    assert not core.stats().preemptions


def test_penalties_count_the_drafts_before_a_position():
    asked = request(0, max_tokens=60, presence_penalty=0.3, frequency_penalty=0.2, repetition_penalty=1.1)
    wanted = {0: alone(asked)}
    core, seen = drafting_core(wanted, 15, lambda: 15)
    assert_same(play_together(core, asked), wanted)
    assert seen[0] == (15, 15, False) and wanted[0].tokens != alone(request(0, max_tokens=60)).tokens


def test_a_row_whose_mask_is_late_sits_out_behind_one_with_drafts(monkeypatch):
    arrivals = [Arrival(0, request(0, **WARM)), Arrival(0, request(1, allowed_token_ids=range(99), **WARM))]
    wanted, turns = blocking(arrivals), iter(range(99))

    def late_every_other_time(*arguments):
        return fill_masks(*arguments)[0], [0] * (next(turns) % 2)

    monkeypatch.setattr("engine.core.masking.fill_masks", late_every_other_time)
    core, seen = drafting_core(wanted, 3, lambda: 1)
    assert_same(play(core, arrivals), wanted)
    assert any(kept == -1 for _, kept, _ in seen)


@pytest.mark.parametrize("spec", [MOONDREAM, SMOLVLM], ids=["moondream", "smolvlm"])
def test_drafts_change_no_token_beside_images_and_regions(spec):
    kept = 0
    for seed in range(usually(2, full=8)):
        traffic = vision_scenario(spec, seed)
        wanted = blocking(traffic.arrivals, spec=spec)
        settings = traffic.settings | {"spec": spec, "max_num_batched_tokens": 70}
        core, seen = drafting_core(wanted, 3, partial(random.Random(seed).randint, 0, 3), seed, **settings)
        assert_same(play(core, traffic.arrivals), wanted)
        kept += sum(each for _, each, _ in seen)
    assert kept


@pytest.mark.parametrize("fixed", [None, 5], ids=["adaptive", "fixed"])
def test_ngram_changes_no_token_in_tight_limits_and_a_hostile_order(fixed):
    accepted = 0
    for seed in range(usually(3, full=30)):
        core = strict_core(seed, speculative_config=NGRAM, **scenario(seed).settings)
        core.scheduler.policy.fixed = fixed
        assert_same(play(core, scenario(seed).arrivals), expected(seed))
        assert_nothing_held(core)
        accepted += core.stats().accepted_tokens
    assert accepted or not fixed  # without it, the choice depends on this machine's times


def test_ngram_finds_a_copy_in_a_cached_prompt_and_in_a_resumed_reply():
    cycle = [3, 9, 27, 81, 243]
    asked = replace(request(0), prompt=cycle * 8, resumed=cycle[:2])
    core, proposals = strict_core(speculative_config=NGRAM | {"num_speculative_tokens": 64}), []
    collect = core.runner.collect
    core.runner.collect = lambda step: (output := collect(step), proposals.append(output.proposals[0]))[0]
    biased = replace(asked, params=replace(asked.params, logit_bias={27: 100}, max_tokens=3))
    for id in range(2):
        replies = play_together(core, replace(biased, id=id))
    assert replies[1].cached_tokens == 32 and proposals == [(cycle[3:] + cycle * 3)[:15]] * 2


@pytest.mark.parametrize(
    "device",
    [partial(CpuDevice, reference=False), partial(SimulatedDevice, PROFILES["b200"])],
    ids=["cpu", "simulated"],
)
def test_other_kernels_keep_right_drafts_and_change_no_token(device):
    settings = {"max_tokens": 60, "temperature": 1, "logit_bias": {0: 7}, "logprobs": 1, "ignore_eos": True}
    asked = [request(id, 5 + id, frequency_penalty=0.02 * id, **settings) for id in range(3)]
    with closing(tiny_core(device())) as plain, closing(tiny_core(device(), speculative_config=NGRAM)) as drafting:
        drafting.scheduler.policy.fixed = 3
        assert_same(play_together(drafting, *asked), play_together(plain, *asked))
        stats = drafting.stats()
        assert stats.steps < plain.stats().steps and 0 < stats.accepted_tokens < stats.drafted_tokens


def rejected_positions_are_not_given_back(monkeypatch):
    def kept_lines(plan, counts):
        for row, drafted, count in zip(plan.decodes, plan.drafts, counts, strict=False):
            row.reserved += drafted and 1 + drafted - count
        return drafts.kept_lines(plan, counts)

    monkeypatch.setattr(scheduler, "kept_lines", kept_lines)


def pages_cover_no_draft(monkeypatch):
    def add_drafts(plan, *rest):
        grown = list(plan.grown)
        drafts.add_drafts(plan, *rest)
        plan.grown = grown

    monkeypatch.setattr(scheduler, "add_drafts", add_drafts)


def every_draft_is_kept(monkeypatch):
    def kept_lines(plan, counts):
        return drafts.kept_lines(plan, [1 + each for each in plan.drafts])

    monkeypatch.setattr(scheduler, "kept_lines", kept_lines)


@pytest.mark.parametrize("fault", [rejected_positions_are_not_given_back, pages_cover_no_draft, every_draft_is_kept])
def test_a_planted_fault_is_caught(monkeypatch, fault):
    asked = request(0, max_tokens=60, **WARM)
    wanted = {0: alone(asked)}
    core, _ = drafting_core(wanted, 5, lambda: 2)
    fault(monkeypatch)
    with pytest.raises((AssertionError, DeviceFault, IndexError)):
        assert_same(play_together(core, asked), wanted)
