"""A smaller model as the drafter, on the strict device, against blocking decoding without drafts."""

import random
from contextlib import closing
from dataclasses import replace
from itertools import cycle

import pytest
import torch

from engine.constraints.masks import fill_masks
from engine.core.drafters import DrafterCheckpoint
from engine.devices.cpu import CpuDevice
from engine.devices.profiles import PROFILES
from engine.devices.simulated import SimulatedDevice
from engine.kernels.simulated import ACCEPTANCE
from engine.layers.weights import random_weights
from engine.protocol.request import Grammar, is_penalised
from engine.runner.catch_up import CatchUp
from tests.counts import usually
from tests.engine.core.harness import blocking, expected, strict_core
from tests.engine.core.test_loop import alone, request
from tests.engine.draft_models import a_likeness, itself
from tests.engine.scenarios import (
    ROOMY,
    SPEC,
    Arrival,
    assert_nothing_held,
    assert_same,
    play,
    play_together,
    scenario,
    tiny_core,
)
from tests.engine.specs import varied
from tests.engine.strict import poison
from tests.engine.vision_scenarios import MOONDREAM, SMOLVLM, vision_scenario

WARM = {"temperature": 3, "ignore_eos": True, "logprobs": 2}


class Watched:
    """A strict loop whose depth at each step is `depth()`. A page that is taken loses the drafter's KV too."""

    def __init__(self, drafter, depth, seed=0, **settings):
        self.core = core = strict_core(seed, drafter=drafter, **settings)
        self.entries, self.caught_up = [], 0  # (drafts, kept drafts), of rows that the drafter sees as the target does
        take, plan, collect = core.scheduler.pages.take, core.scheduler.plan, core.runner.collect

        def take_and_poison():
            page = take()
            for layer in core.runner.passes.cache:
                poison(layer[:, page])
            return page

        def plan_at_depth(now):
            core.scheduler.policy.fixed = depth()
            return plan(now)

        def collect_and_note(step):
            output = collect(step)
            self.caught_up += step.plan.catch_up
            for row, drafted, count in zip(step.plan.decodes, step.plan.drafts, output.counts or (), strict=False):
                if drafted and not (row.state.constraint or is_penalised(row.state.request.params)):
                    self.entries.append((drafted, count - 1))
            return output

        core.scheduler.pages.take, core.scheduler.plan = take_and_poison, plan_at_depth
        core.runner.collect = collect_and_note

    def check(self, arrivals, wanted):
        assert_same(play(self.core, arrivals), wanted)
        assert_nothing_held(self.core)
        return self

    @property
    def all_kept(self):
        return bool(self.entries) and all(drafted == kept for drafted, kept in self.entries)


def on_and_off(seed, most=4):
    """Stretches of one depth, half of them without drafts."""
    draw = random.Random(seed)
    stretches = ([draw.choice([0, draw.randint(1, most)])] * draw.randint(1, 6) for _ in iter(int, 1))
    return (depth for stretch in stretches for depth in stretch).__next__


def in_scenario(drafter, seed, **settings):
    traffic = scenario(seed)
    watched = Watched(drafter, on_and_off(seed, drafter.drafts), seed, **traffic.settings | settings)
    return watched.check(traffic.arrivals, expected(seed))


def test_its_drafts_change_no_token_in_tight_limits_and_a_hostile_order():
    runs = [in_scenario(a_likeness(), seed) for seed in range(usually(2, full=30))]
    assert {kept for run in runs for _, kept in run.entries} >= {0, 1, 2}
    assert any(run.core.stats().kv_pages["cached"] for run in runs)


def test_a_row_that_is_preempted_with_drafts_in_flight_is_read_anew():
    arrivals = [Arrival(0, request(id, 14 - 5 * id, max_tokens=40, **WARM)) for id in range(3)]
    watched = Watched(itself(), lambda: 4, kv_cache_tokens=96).check(arrivals, blocking(arrivals))
    assert watched.all_kept and watched.core.stats().preemptions


def test_a_model_that_drafts_for_itself_is_always_right_whenever_it_is_asked():
    runs = [in_scenario(itself(), seed) for seed in range(3, usually(5, full=30))]
    entries = [entry for run in runs for entry in run.entries]
    assert len(entries) > 10 and all(drafted == kept for drafted, kept in entries)


@pytest.mark.parametrize("settings", [{"pipeline_depth": 1}, {"enforce_eager": True}], ids=str)
def test_it_is_right_with_the_most_drafts_up_to_the_contexts_end(settings):
    asked = request(0, 1, max_tokens=None, **WARM)
    watched = Watched(itself(15), lambda: 15, kv_cache_tokens=SPEC.context, **settings)
    assert watched.check([Arrival(0, asked)], {0: alone(asked)}).all_kept and (15, 15) in watched.entries


@pytest.mark.parametrize("grammar", [None, Grammar("regex", "([a-z]{4}-one-){7}")], ids=["rejected", "forced"])
def test_after_other_tokens_than_its_own_it_drafts_as_if_it_had_read_the_row_anew(grammar):
    """With a drafter that never runs in two steps running, no KV of its own drafts is ever used again."""
    asked, proposed = request(0, max_tokens=63, grammar=grammar, temperature=0.2, ignore_eos=not grammar), []

    def proposals(depth):
        watched, found = Watched(a_likeness(), depth, pipeline_depth=1), {}
        learn = watched.core.scheduler.policy.learn

        def learn_and_note(plan, output):
            learn(plan, output)
            proposed.extend(plan.decodes)

        watched.core.scheduler.policy.learn = learn_and_note
        watched.core.add(asked)
        while watched.core.has_work:
            watched.core.tick()
            found |= {len(row.state.tokens): row.proposal for row in proposed if row.proposal}
            proposed.clear()
        watched.core.close()
        return found

    steady, anew = proposals(lambda: 4), proposals(cycle([0, 4, 0, 0, 4]).__next__)
    shared = steady.keys() & anew.keys()
    assert len(shared) > 4 and all(steady[length] == anew[length] for length in shared)


def test_a_long_row_is_read_over_several_steps_and_a_shared_prefix_once():
    first = request(0, length=64, max_tokens=30, **WARM)
    arrivals = [Arrival(0, first), Arrival(60, replace(first, id=1, prompt=[*first.prompt, 7]))]
    watched = Watched(itself(2), lambda: 2, max_num_seqs=2, max_num_batched_tokens=16)
    assert watched.check(arrivals, blocking(arrivals)).all_kept and 64 < watched.caught_up < 80


def test_it_reads_a_cached_prefix_that_was_made_while_it_rested():
    first, depths = request(0, length=40, max_tokens=12, **WARM), [0]
    watched = Watched(itself(), lambda: depths[0]).check([Arrival(0, first)], {0: alone(first)})
    depths[0] = 4
    assert watched.check([Arrival(0, replace(first, id=1))], {1: alone(first)}).all_kept


def test_a_resumed_request_goes_on_with_right_drafts():
    asked = request(0, max_tokens=40, **WARM)
    whole = alone(asked)
    rest = replace(whole, tokens=whole.tokens[17:], logprobs=whole.logprobs[17:])
    assert (
        Watched(itself(), lambda: 4).check([Arrival(0, replace(asked, resumed=whole.tokens[:17]))], {0: rest}).all_kept
    )


def test_a_row_whose_mask_is_late_gets_no_drafts_in_that_step(monkeypatch):
    arrivals = [Arrival(0, request(0, **WARM)), Arrival(0, request(1, allowed_token_ids=range(200), **WARM))]
    wanted, turns = blocking(arrivals), iter(range(999))

    def late_every_other_time(*arguments):
        return fill_masks(*arguments)[0], [0] * (next(turns) % 2)

    monkeypatch.setattr("engine.core.masking.fill_masks", late_every_other_time)
    assert Watched(itself(), lambda: 3).check(arrivals, wanted).all_kept


@pytest.mark.parametrize(("spec", "vocab"), [(MOONDREAM, 260), (SMOLVLM, 300)], ids=["moondream", "smolvlm"])
def test_a_text_model_with_other_padding_drafts_beside_images_and_regions(spec, vocab):
    drafter = DrafterCheckpoint(3, varied(SPEC, layers=1, vocab=vocab), random_weights)
    drafted = 0  # with some seeds, every reply ends too soon
    for seed in range(usually(1, full=8)):
        traffic = vision_scenario(spec, seed)
        watched = Watched(
            drafter, on_and_off(seed, 3), seed, **traffic.settings | {"spec": spec, "max_num_batched_tokens": 70}
        )
        drafted += watched.check(traffic.arrivals, blocking(traffic.arrivals, spec=spec)).core.stats().drafted_tokens
    assert drafted


def test_it_runs_no_kernel_while_no_drafts_are_wanted():
    watched = Watched(itself(), lambda: 0)
    watched.core.runner.graphs.first_pass.launches = watched.core.runner.graphs.later_pass.launches = None
    assert not watched.check([Arrival(0, request(0))], {0: alone(request(0))}).caught_up


def test_its_kv_counts_in_a_pages_size():
    automatic = ROOMY | {"kv_cache_tokens": None}
    plain, drafting = (strict_core(drafter=each, **automatic).info.kv_cache_tokens for each in (None, itself()))
    assert 2 * (drafting + 4 * 16) == plain  # each of 8 rows has a spare page, of the drafter's half alone


@pytest.mark.parametrize("fault", ["no page is forgotten", "no draft spills"])
def test_a_planted_fault_loses_drafts_and_changes_no_token(monkeypatch, fault):
    if fault == "no page is forgotten":
        monkeypatch.setattr(CatchUp, "note_pages", lambda catch_up, plan: None)
    else:
        monkeypatch.setattr("engine.runner.catch_up._spills", lambda row, proposals: False)
    arrivals = [Arrival(15 * id, request(id, 28 + id, max_tokens=24, **WARM)) for id in range(2)]
    watched = Watched(itself(), lambda: 4, enable_prefix_caching=False)
    assert not watched.check(arrivals, blocking(arrivals)).all_kept


def test_the_cpus_kernels_keep_its_right_drafts_and_get_valid_ids_from_nan():
    asked = [request(id, 5 + id, max_tokens=30, temperature=id, top_p=0.9, ignore_eos=True) for id in range(3)]
    broken = DrafterCheckpoint(4, SPEC, lambda name, shape: torch.full(shape, torch.nan))
    wanted = blocking([Arrival(0, each) for each in asked])
    for drafter in (itself(), broken):
        with closing(tiny_core(CpuDevice(reference=False), drafter=drafter)) as core:
            core.scheduler.policy.fixed = 4
            assert_same(play_together(core, *asked), wanted)
            stats = core.stats()
            assert stats.drafted_tokens and (stats.accepted_tokens == stats.drafted_tokens) == (drafter is not broken)
            assert all(0 <= id < SPEC.vocab for slot in core.runner.slots for id in slot.drafts.host[:3, :4].flat)


def test_the_simulated_device_keeps_its_assumed_share_and_changes_no_token():
    asked = [request(id, max_tokens=60, temperature=1, ignore_eos=True) for id in range(8)]
    plain, drafting = (tiny_core(SimulatedDevice(PROFILES["b200"]), drafter=each) for each in (None, itself()))
    drafting.scheduler.policy.fixed = 1
    assert_same(play_together(drafting, *asked), play_together(plain, *asked))
    stats = drafting.stats()
    assert stats.accepted_tokens / stats.drafted_tokens == pytest.approx(ACCEPTANCE, abs=0.1)
