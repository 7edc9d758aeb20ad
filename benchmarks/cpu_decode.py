"""Degas beside transformers' `generate` on the CPU: the same weights, threads and prompts, run in turn.

    python benchmarks/cpu_decode.py

Decoding is timed from the step that gives every stream its first token, and prefill until the first token.
transformers runs in bfloat16 and in float32, and the faster one counts.
"""

import itertools
import random
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import click
import torch
import transformers
from rich.console import Console
from rich.table import Table

from engine.config import EngineConfig
from engine.kernels.cpu.machine import thread_count
from engine.models.hub import locate
from engine.pipeline.loop import Loop
from engine.pipeline.startup import start
from engine.request import Request, SamplingParams

STREAMS = (1, 8, 32)
SHORT_PROMPT, LONG_PROMPT = 16, 512
PEER_DTYPES = ("bfloat16", "float32")

Prompts = list[list[int]]
Runner = Callable[[Prompts, int], list[float]]  # the times at which every stream got a token

_request_ids = itertools.count()


def run_degas(loop: Loop, prompts: Prompts, tokens: int) -> list[float]:
    params = SamplingParams(max_tokens=tokens, temperature=0, repetition_penalty=1, ignore_eos=True)
    for prompt in prompts:
        loop.add(Request(next(_request_ids), prompt, params))
    times = []
    while loop.has_work:
        if (results := loop.tick()) and len(results.tokens) == len(prompts):
            times.append(time.perf_counter())
    return times


class Clock(list[float]):
    """A streamer for `generate`, which hands it the prompts and then each step's tokens."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        del self[0]


def run_transformers(model: Any, prompts: Prompts, tokens: int) -> list[float]:
    ids, clock = torch.tensor(prompts), Clock()
    settings = {"max_new_tokens": tokens, "do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None}
    with torch.inference_mode():
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **settings)
    return clock


def rate(runner: Runner, prompts: Prompts, tokens: int) -> float:
    """Tokens a second: the prompt's if one token is asked for, else the replies'."""
    time.sleep(0.3)  # the previous runner's threads stop spinning
    began = time.perf_counter()
    times = runner(prompts, tokens)
    assert len(times) == tokens, f"{len(times)} steps served every stream, not {tokens}"
    if tokens == 1:
        return len(prompts[0]) / (times[0] - began)
    return len(prompts) * (tokens - 1) / (times[-1] - times[0])


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--tokens", default=48, type=click.IntRange(2), show_default=True, help="Tokens in each reply.")
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True, help="The medians are reported.")
def main(model: str, tokens: int, rounds: int) -> None:
    console, draw, threads = Console(), random.Random(0), thread_count()
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = locate(model, weights=True)
    cases = {f"decode, {streams} at once": (streams, SHORT_PROMPT, tokens) for streams in STREAMS}
    cases[f"prefill of {LONG_PROMPT}"] = (1, LONG_PROMPT, 1)

    with closing(start(EngineConfig(str(folder), device="cpu", enable_prefix_caching=False))) as loop:
        runners: dict[str, Runner] = {"Degas": partial(run_degas, loop)}
        for dtype in PEER_DTYPES:
            peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
            runners[f"transformers {dtype}"] = partial(run_transformers, peer)
        for runner in runners.values():
            runner([[1] * SHORT_PROMPT], 4)

        title = f"Tokens a second: {model} in {loop.info.dtype}, {threads} threads of {loop.info.device_name}"
        table = Table("", *runners, "ratio (range)", title=title)
        for name, (streams, length, count) in cases.items():
            with console.status(name):
                rates = []
                for _ in range(rounds):
                    prompts = [draw.choices(range(loop.info.vocab), k=length) for _ in range(streams)]
                    rates.append([rate(runner, prompts, count) for runner in runners.values()])
            ratios = [ours / max(theirs) for ours, *theirs in rates]
            medians = [f"{statistics.median(column):,.1f}" for column in zip(*rates, strict=True)]
            table.add_row(name, *medians, f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")
    console.print(table)


if __name__ == "__main__":
    main()
