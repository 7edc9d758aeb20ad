"""A tiny target on disk, and engines that draft for it with a speculator from a folder."""

import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from engine.config import EngineConfig
from engine.core.startup import start
from engine.protocol.layout import SAMPLE
from engine.protocol.request import Request, SamplingParams
from tests.engine.models.folders import SIZES, randomise
from tests.engine.models.plain_speculators import PlainDFlash, PlainEagle3
from tests.engine.scenarios import END, ROOMY, SPEC, byte_tokenizer

USUAL = {
    "eagle3": lambda: PlainEagle3(target(), taps=[1, 2, 3], draft_vocab=200),
    "dflash": lambda: PlainDFlash(target()),
}


@cache
def _folder(layers):
    folder = tempfile.TemporaryDirectory()
    sizes = {"vocab_size": SPEC.vocab, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": layers}
    config = AutoConfig.for_model(
        "llama", **SIZES | sizes | {"max_position_embeddings": SPEC.context}, eos_token_id=END
    )
    model = randomise(AutoModelForCausalLM.from_config(config))
    # So that its replies can be learnt in a second: the last token says much of the next, and 32 tokens are common.
    model.model.embed_tokens.weight.data *= 32
    model.lm_head.weight.data[32:] /= 8
    model.save_pretrained(folder.name)
    byte_tokenizer().save(f"{folder.name}/tokenizer.json")
    return folder


@cache
def target(layers=4):
    """transformers' model. Its folder is its `name_or_path`."""
    return AutoModelForCausalLM.from_pretrained(_folder(layers).name).requires_grad_(False)


def settings_for(plain, folder: Path):
    return {"dtype": "float32", "speculative_config": {"method": plain.method, "model": plain.save(folder)}} | ROOMY


def target_core(device, **settings):
    return closing(start(EngineConfig(target().name_or_path, **{"dtype": "float32"} | ROOMY | settings), device=device))


def drafting_core(device, plain, folder, depth, **settings):
    core = target_core(device, **settings_for(plain, folder) | settings)
    core.thing.scheduler.policy.fixed = depth
    return core


def proposals_of(core):
    """A list that gets all that the drafter proposes from now on."""
    found, collect = [], core.runner.collect

    def collect_and_note(step):
        output = collect(step)
        sampled = [True] * len(step.plan.decodes) + [chunk.action == SAMPLE for chunk in step.plan.chunks]
        found.extend(each for each, counts in zip(output.proposals or (), sampled, strict=False) if counts)
        return output

    core.runner.collect = collect_and_note
    return found


def greedy(lengths, max_tokens):
    generator, params = (
        torch.Generator().manual_seed(5),
        SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True),
    )
    prompts = (torch.randint(END, (length,), generator=generator).tolist() for length in lengths)
    return [Request(id, prompt, params) for id, prompt in enumerate(prompts)]
