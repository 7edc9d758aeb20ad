"""Each engine's logprobs over the whole vocabulary, at the scored positions of one chunk after another."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks.llama_cpp import model_flags, run_program
from benchmarks.quality.divergence import Logprobs
from benchmarks.quality.text import CHUNK, SCORED, Chunks
from benchmarks.variants import Variant
from engine.core.engine import EngineCore
from engine.core.startup import start
from engine.protocol.request import Request, SamplingParams

_SCORING = SamplingParams(max_tokens=1, temperature=0, repetition_penalty=1, prompt_logprobs=True)


def transformers(folder: Path, chunks: Chunks) -> Iterator[Logprobs]:
    """In float32, so that the base has no rounding of either engine's."""
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32").requires_grad_(False)
    for chunk in torch.from_numpy(chunks).long():
        logits = model(chunk[None], use_cache=False, logits_to_keep=torch.arange(CHUNK)[SCORED]).logits
        yield logits[0].log_softmax(1).numpy()


def degas(variant: Variant, chunks: Chunks, lines: int) -> Iterator[Logprobs]:
    """`lines` tokens go through each step."""
    config = variant.config(
        pipeline_depth=1, enable_prefix_caching=False, max_num_seqs=lines, kv_cache_tokens=2 * CHUNK
    )
    with closing(start(config)) as core:
        for number, chunk in enumerate(chunks):
            yield _score(core, number, chunk.tolist())


def _score(core: EngineCore, number: int, tokens: list[int]) -> Logprobs:
    """A request reports only the likeliest tokens, so the logits are read where each step leaves them."""
    steps, reported = [], []
    core.add(Request(number, tokens, _SCORING))
    while core.has_work:
        if (results := core.tick()) and (scores := results.prompt_logprobs):
            steps.append(core.runner.model.logits[: len(scores)].numpy().copy())
            reported += [each.logprob for _, each in scores]
    logprobs = np.concatenate(steps)[SCORED]
    logprobs -= logprobs.max(1, keepdims=True)
    logprobs -= np.log(np.exp(logprobs).sum(1, keepdims=True))
    read = logprobs[np.arange(len(logprobs)), tokens[1:][SCORED]]
    if not np.allclose(read, reported[SCORED], atol=1e-3):
        raise click.ClickException("the logits that were read do not give the logprobs that the engine reported")
    return logprobs


def llama_cpp(program: Path, gguf: Path, text: str, chunks: Chunks, threads: int) -> Iterator[Logprobs]:
    """With llama-perplexity's defaults."""
    with tempfile.TemporaryDirectory() as scratch:
        source, saved = Path(scratch, "text"), Path(scratch, "logits")
        source.write_text(text)
        shape = ["-c", CHUNK, "-b", CHUNK, "--chunks", len(chunks), "--no-warmup"]
        run_program(program, *model_flags(gguf, threads), *shape, "-f", source, "--save-all-logits", saved)
        yield from read_saved(saved, chunks)


def read_saved(path: Path, chunks: Chunks) -> Iterator[Logprobs]:
    """After a header and the tokens, each position has a scale and an offset, and 16 bits for each logprob."""
    with path.open("rb") as file:
        _, _, _, vocab, _ = np.fromfile(file, "<i4", 5)
        tokens = np.fromfile(file, "<i4", chunks.size).reshape(chunks.shape)
        if not np.array_equal(tokens[:, 1:], chunks[:, 1:]):  # it saves them before it puts a special token first
            raise click.ClickException("llama.cpp read the text as other tokens; is the file a conversion of --model?")
        position = np.dtype([("scale", "<f4"), ("offset", "<f4"), ("codes", "<u2", (vocab + vocab % 2,))])
        for _ in chunks:
            saved = np.fromfile(file, position, SCORED.stop - SCORED.start)
            yield saved["codes"][:, :vocab] * saved["scale"][:, None] + saved["offset"][:, None]
