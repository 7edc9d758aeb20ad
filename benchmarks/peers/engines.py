"""The engines alone, on prompts of random tokens.

Decoding is timed from the step that gives every stream its first token, and prefill until the first token.
Degas and transformers pick tokens greedily; llama-batched-bench picks none.
"""

import itertools
import json
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any, NamedTuple

import click
import torch

from benchmarks.llama_cpp import model_flags, run_program
from benchmarks.peers.rounds import Contender, Score, Turn
from engine.config import EngineConfig
from engine.core.engine import EngineCore
from engine.protocol.layout import PAGE_TOKENS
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


def degas_config(model: str, cases: Sequence[Case]) -> EngineConfig:
    """The CPU's default sizes, or more if the streams' prompts would not share a step and then decode together."""
    rows = max(64, *(case.streams for case in cases))
    return EngineConfig(
        model,
        device="cpu",
        max_num_seqs=rows,
        max_num_batched_tokens=max([512, rows, *(case.streams * case.prompt_tokens for case in cases if case.steps)]),
        kv_cache_tokens=max(case.streams * (case.prompt_tokens + case.steps + 2 * PAGE_TOKENS) for case in cases),
        enable_prefix_caching=False,
    )


def degas(core: EngineCore, model: str) -> Contender:
    def run(prompts: Prompts, tokens: int) -> list[float]:
        params = SamplingParams(max_tokens=tokens, temperature=0, repetition_penalty=1, ignore_eos=True)
        for prompt in prompts:
            core.add(Request(next(_request_ids), prompt, params))
        times = []
        while core.has_work:
            if (results := core.tick()) and len(results.tokens) == len(prompts):
                times.append(perf_counter())
        return times

    return {f"{Path(model).name}, {core.info.dtype}": _timed(run, core.info.vocab)}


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
        began = perf_counter()
        times = run(prompts, 1 + case.steps)
        if not case.steps:
            return Score(case.prompt_tokens / (times[0] - began))
        return Score(case.streams * (len(times) - 1) / (times[-1] - times[0]))

    def turn(cases: Sequence[Case], seed: int) -> list[Score]:
        run([[0]], 1)  # llama-batched-bench warms up too
        return [score(case, seed) for case in cases]

    return turn


def llama_settings(ggufs: Sequence[Path], threads: int, choices: Sequence[str]) -> dict[str, list[object]]:
    """The flags that llama.cpp's programs share, by a name for them."""
    return {
        f"{gguf.name} {choice}": [*model_flags(gguf, threads), *shlex.split(choice)]
        for gguf in ggufs
        for choice in choices
    }


def llama_cpp(program: Path, settings: dict[str, list[object]]) -> Contender:
    def score(flags: list[object], cases: list[Case]) -> list[Score]:
        """Of cases that differ only in their streams, with one load."""
        streams, (_, prompt_tokens, steps) = [case.streams for case in cases], cases[0]
        shape = ["-npl", ",".join(map(str, streams)), "-npp", prompt_tokens, "-ntg", max(steps, 1)]
        context = max(streams) * -(-(prompt_tokens + steps + 1) // 256) * 256  # it rounds a stream up to this
        output = run_program(program, *flags, *shape, "-c", context, "--output-format", "jsonl")
        figures = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        if [each["pl"] for each in figures] != streams:
            raise click.ClickException(f"{program.name} left out one of {', '.join(map(str, cases))}")
        return [Score(each["speed_tg" if steps else "speed_pp"]) for each in figures]

    def turn(flags: list[object], cases: Sequence[Case], seed: int) -> list[Score]:
        alike = itertools.groupby(cases, lambda case: (case.prompt_tokens, case.steps))
        return [each for _, group in alike for each in score(flags, list(group))]

    return {name: partial(turn, flags) for name, flags in settings.items()}
