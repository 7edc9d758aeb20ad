"""The engines alone, on prompts of random tokens.

Decoding is timed from the step that gives every stream its first token, and prefill until the first token.
Degas and transformers pick tokens greedily; llama-batched-bench picks none.
"""

import itertools
import json
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any, NamedTuple

import click
import torch

from benchmarks.peers.rounds import Contender, Score, Turn
from engine.core.engine import EngineCore
from engine.protocol.request import Request, SamplingParams

Prompts = list[list[int]]
Runner = Callable[[Prompts, int], list[float]]  # for replies of a length: the times at which every stream got a token

_request_ids = itertools.count()


class Case(NamedTuple):
    streams: int
    prompt_tokens: int
    steps: int  # of decoding; 0 times the prefill

    def __str__(self) -> str:
        return f"decode, {self.streams} at once" if self.steps else f"prefill of {self.prompt_tokens}"


def degas(core: EngineCore) -> Contender:
    def run(prompts: Prompts, tokens: int) -> list[float]:
        params = SamplingParams(max_tokens=tokens, temperature=0, repetition_penalty=1, ignore_eos=True)
        for prompt in prompts:
            core.add(Request(next(_request_ids), prompt, params))
        times = []
        while core.has_work:
            if (results := core.tick()) and len(results.tokens) == len(prompts):
                times.append(perf_counter())
        return times

    return {core.info.dtype: _timed(run, core.info.vocab)}


class _Clock(list[float]):
    """A streamer for `generate`, which hands it the prompts and then each step's tokens."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(perf_counter())

    def end(self) -> None:
        del self[0]


def transformers(folder: Path, vocab: int, threads: int) -> Contender:
    """float32 is tried too, since without bfloat16 instructions it is the faster."""
    from transformers import AutoModelForCausalLM, logging

    def run(model: Any, prompts: Prompts, tokens: int) -> list[float]:
        ids, clock = torch.tensor(prompts), _Clock()
        settings = {"max_new_tokens": tokens, "do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None}
        with torch.inference_mode():
            model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **settings)
        return clock

    torch.set_num_threads(threads)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    models = {dtype: AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in ("bfloat16", "float32")}
    return {dtype: _timed(partial(run, model), vocab) for dtype, model in models.items()}


def _timed(run: Runner, vocab: int) -> Turn:
    def score(case: Case, seed: int) -> Score:
        chance = Random(seed)
        prompts = [chance.choices(range(vocab), k=case.prompt_tokens) for _ in range(case.streams)]
        run([prompts[0][:16]], 1)  # as llama-batched-bench warms up
        began = perf_counter()
        times = run(prompts, 1 + case.steps)
        if not case.steps:
            return Score(case.prompt_tokens / (times[0] - began))
        return Score(case.streams * (len(times) - 1) / (times[-1] - times[0]))

    return lambda cases, seed: [score(case, seed) for case in cases]


def llama_settings(ggufs: Sequence[Path], threads: int) -> dict[str, list[object]]:
    """The flags that llama.cpp's programs share, by a name for them."""
    return {
        f"{gguf.name}, flash attention {flash}": ["-m", gguf, "-fa", flash, "-t", threads, "-tb", threads, "-ngl", 0]
        for gguf in ggufs
        for flash in ("on", "off")
    }


def llama_cpp(program: Path, settings: dict[str, list[object]]) -> Contender:
    def score(flags: list[object], case: Case) -> Score:
        shape = ["-npl", case.streams, "-npp", case.prompt_tokens, "-ntg", max(case.steps, 1)]
        context = case.streams * max(case.prompt_tokens + case.steps + 1, 256)  # it rounds a stream up to this
        words = list(map(str, [program, *flags, *shape, "-c", context, "--output-format", "jsonl"]))
        done = subprocess.run(words, capture_output=True, text=True, errors="replace")
        if not (lines := [line for line in done.stdout.splitlines() if line.startswith("{")]):
            ending = "\n".join(done.stderr.splitlines()[-10:])
            raise click.ClickException(f"{' '.join(words)} gave no figures. Its output ends:\n{ending}")
        return Score(json.loads(lines[0])["speed_tg" if case.steps else "speed_pp"])

    def turn(flags: list[object], cases: Sequence[Case], seed: int) -> list[Score]:
        return [score(flags, case) for case in cases]

    return {name: partial(turn, flags) for name, flags in settings.items()}
