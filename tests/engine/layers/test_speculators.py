"""EAGLE-3 and DFlash, from checkpoints in their published layouts, against their forwards in plain torch."""

import os
from dataclasses import replace
from functools import cache

import pytest
import torch

from engine import LLM, SamplingParams
from engine.core.drafters import DrafterCheckpoint
from engine.devices.cpu import CpuDevice
from engine.devices.profiles import PROFILES
from engine.devices.simulated import SimulatedDevice
from engine.kernels.ops.spread import ABSENT
from engine.kernels.reference import ReferenceKernels
from engine.layers.weights import random_weights
from engine.protocol import layout
from engine.protocol.speculator import DFlashSpec, Eagle3Spec, SpeculatorSpec
from tests.counts import usually
from tests.engine.core import harness
from tests.engine.models.plain_speculators import PlainDFlash, PlainEagle3
from tests.engine.scenarios import (
    BLOCKING,
    END,
    SPEC,
    assert_nothing_held,
    assert_same,
    play,
    play_together,
    scenario,
    undisturbed,
)
from tests.engine.specs import varied
from tests.engine.speculators import USUAL, drafting_core, greedy, proposals_of, settings_for, target, target_core
from tests.engine.strict import StrictDevice, raw
from tests.engine.vision_scenarios import MOONDREAM, SMOLVLM, vision_scenario

PROMPT = 6
VARIANTS = {
    "eagle3": lambda: PlainEagle3(target(8), draft_vocab=200),
    "eagle3 of speculators": lambda: PlainEagle3(
        target(), True, "qwen3", [0, 1, 3], ["norm_before_residual", "norm_before_fc"], own_embedding=True, bias=True
    ),
    "eagle3.1, narrower": lambda: PlainEagle3(target(), taps=[1, 3], options=["fc_norm", "norm_output"], size=48),
    "dflash": USUAL["dflash"],
    "dflash of speculators": lambda: PlainDFlash(target(), True, 1, 16, (0, 2), draft_vocab=99, own_embedding=True),
}
each_method = pytest.mark.parametrize("method", USUAL)


class Watching(ReferenceKernels):
    """Notes each row's tokens, its drafts so far and the logits of the latest, whenever a pass has drawn some."""

    def __init__(self):
        self.logits, self.passes = None, []

    def watch(self, core):
        core.scheduler.policy.fixed, self.logits = 3, raw(core.runner.model.logits)

    def assert_as(self, plain):
        assert any(len(drafts) == 3 for _, drafts, _ in self.passes)
        for known, drafts, logits in self.passes:
            with torch.no_grad():
                wanted = plain.next_logits(known, drafts)[-len(logits) :]
            torch.testing.assert_close(logits, wanted.clamp(ABSENT), atol=1e-4, rtol=0)
            assert drafts[-len(logits) :].equal(wanted.argmax(1))

    def store_drafts(self, inputs, tokens, rows, batch, drafts):
        ReferenceKernels.store_drafts(inputs, tokens, rows, batch, drafts)
        for row, _, _, _, lines, first, *_ in batch.entries[: int(batch.live_entries)].tolist():
            cells, last = rows.cells[row].long(), int(batch.draws[first + lines - 1, layout.DRAW_POSITION])
            known = cells[rows.history_column :][: cells[layout.LENGTH] + 1]
            drafted = cells[layout.DRAFTS :][: last + 1 - len(known)]
            self.passes.append((known, drafted, self.logits[first : first + lines].clone()))


@cache
def trained(method):
    """On the target's greedy replies to random prompts."""
    prompts = torch.randint(END, (192, PROMPT), generator=torch.Generator().manual_seed(0))
    texts = target().generate(prompts, max_new_tokens=18, do_sample=False, eos_token_id=None, pad_token_id=END)
    if method == "eagle3":
        return PlainEagle3(target(), taps=[1, 2, 3]).train(texts, PROMPT, steps=40)
    return PlainDFlash(target(), layers=1, own_head=True, bias=True).train(texts, PROMPT, steps=150)


def hostile_core(monkeypatch, seed, kernels=None, **settings):
    monkeypatch.setattr(harness, "tiny_core", lambda device, **settings: target_core(device, **settings).thing)
    return harness.strict_core(seed, kernels, **settings)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_layout_and_option_gives_the_plain_forwards_logits_and_drafts(variant, tmp_path, monkeypatch):
    plain, kernels = VARIANTS[variant](), Watching()
    monkeypatch.setattr("engine.core.startup.open_device", lambda config: StrictDevice(2, kernels))
    settings = settings_for(plain, tmp_path) | {"max_num_batched_tokens": 12, "max_num_seqs": 2}
    asked = greedy([PROMPT, 29], 3)
    with LLM(plain.target.name_or_path, **settings) as llm:
        kernels.watch(llm._driver._core)
        llm.generate([each.prompt for each in asked], SamplingParams(max_tokens=3, temperature=0, ignore_eos=True))
    kernels.assert_as(plain)


@each_method
def test_rejection_preemption_and_the_prefix_cache_change_no_token_and_no_logit_of_a_draft(
    method, tmp_path, monkeypatch
):
    plain, kernels, asked = trained(method), Watching(), greedy([14, 27], 20)
    with target_core(StrictDevice(0), **BLOCKING) as core:
        wanted = play_together(core, *asked)
        turn = replace(greedy([1], 3)[0], id=2, prompt=[*asked[1].prompt, *wanted[1].tokens[:9]])
        wanted |= play_together(core, turn)
    tight = {"max_num_batched_tokens": 12, "max_num_seqs": 2, "kv_cache_tokens": 64}
    core = hostile_core(monkeypatch, 3, kernels, **settings_for(plain, tmp_path) | tight)
    kernels.watch(core)
    assert_same(replies := play_together(core, *asked) | play_together(core, turn), wanted)
    core.close()
    kernels.assert_as(plain)
    stats = core.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens and stats.preemptions and replies[2].cached_tokens == 32


@each_method
def test_a_trained_speculator_has_drafts_kept_on_new_prompts_and_changes_no_token(method, tmp_path):
    asked, rates = greedy([PROMPT] * 24, 18), []
    with target_core(CpuDevice(reference=False)) as core:
        wanted = play_together(core, *asked)
    for plain in (USUAL[method](), trained(method)):
        with drafting_core(CpuDevice(reference=False), plain, tmp_path / str(len(rates)), 2) as core:
            assert_same(play_together(core, *asked), wanted)
            rates.append(core.stats().accepted_tokens / core.stats().drafted_tokens)
    assert rates[0] < 0.05 and rates[1] > 0.3  # always guessing the commonest token would get under 0.2


@each_method
@pytest.mark.skipif(usually(True, full=False), reason="--full runs it")
def test_no_token_changes_in_mixed_traffic(method, tmp_path, monkeypatch):
    accepted = 0
    for seed in range(5):
        traffic = scenario(seed)
        with target_core(StrictDevice(0), **BLOCKING) as core:
            wanted = play(core, undisturbed(traffic.arrivals))
        core = hostile_core(monkeypatch, seed, **settings_for(trained(method), tmp_path) | traffic.settings)
        core.scheduler.policy.fixed = 3
        assert_same(play(core, traffic.arrivals), wanted)
        core.close()
        assert_nothing_held(core)
        accepted += core.stats().accepted_tokens
    assert accepted


def proposed(device, method, folder, tokens):
    with drafting_core(device, USUAL[method](), folder, 2, max_num_seqs=2, max_num_batched_tokens=8) as core:
        found = proposals_of(core)
        play_together(core, *greedy([3, 14], tokens))
    assert found
    return found


@each_method
def test_the_cpus_kernels_propose_what_the_references_do(method, tmp_path):
    assert proposed(CpuDevice(reference=False), method, tmp_path, 8) == proposed(StrictDevice(0), method, tmp_path, 8)


@each_method
@pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="tests/gpu runs this on the card")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_interpreted_triton_kernels_propose_what_the_references_do(method, tmp_path):
    from engine.kernels.triton import TritonKernels

    kernels = triton = TritonKernels(1, (9, 0))
    if usually(True, full=False):  # only those that a speculator uses as no model does; all take 15 seconds
        kernels = ReferenceKernels()
        kernels.scatter, kernels.spread, kernels.rotate_and_store = (
            triton.scatter,
            triton.spread,
            triton.rotate_and_store,
        )
    interpreted = StrictDevice(0, kernels)
    assert proposed(interpreted, method, tmp_path, 2) == proposed(StrictDevice(0), method, tmp_path, 2)


@pytest.mark.parametrize("spec", [MOONDREAM, SMOLVLM], ids=["moondream", "smolvlm"])
@pytest.mark.skipif(usually(True, full=False), reason="--full runs it")
@each_method
def test_no_token_changes_beside_images_and_regions(method, spec):
    body = replace(SPEC, vocab=spec.vocab, hidden_size=spec.hidden_size, draft_vocab=spec.vocab)
    kind, layers = (Eagle3Spec(), 1) if method == "eagle3" else (DFlashSpec(4, 9), 2)
    speculator = SpeculatorSpec(kind, varied(body, layers=layers), (0, 1), spec.hidden_size, False, False)
    for seed in range(2):
        traffic = vision_scenario(spec, seed)
        settings = traffic.settings | {"spec": spec, "max_num_batched_tokens": 70}
        core = harness.strict_core(seed, drafter=DrafterCheckpoint(3, speculator, random_weights), **settings)
        core.scheduler.policy.fixed = 3
        assert_same(play(core, traffic.arrivals), harness.blocking(traffic.arrivals, spec=spec))
        assert core.stats().drafted_tokens


@each_method
def test_the_simulated_device_drafts_from_the_config_alone(method, tmp_path):
    plain = USUAL[method]()
    settings = settings_for(plain, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with target_core(SimulatedDevice(PROFILES["b200"]), **settings) as core:
        core.scheduler.policy.fixed = 3
        play_together(core, *greedy([5, 20], 40))
        assert core.stats().accepted_tokens
