"""What a drafter gains and costs, on real weights on the CPU. The contenders take turns, and medians are reported.

\b
    python -m benchmarks.speculation copies --llama-cpp build/bin --gguf model-f16.gguf
    python -m benchmarks.speculation chats --speculative-config '{"method": "ngram"}'

A ratio is the median of each round's. DEGAS_CPU_THREADS sets the threads of all.
"""

import json
import shlex
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import click
from rich.console import Console

from benchmarks.llama_cpp import model_flags
from benchmarks.peers.rounds import DEGAS, LLAMA_CPP, Contender, Entry, Line, Score, compare, spread
from benchmarks.prompts import CHATS, COPIES
from benchmarks.servers import serving
from engine.bench.columns import table_of_figures
from engine.bench.options import counts, file_option, number_option
from engine.bench.run import frozen_heap
from engine.config import EngineConfig
from engine.core.engine import EngineCore
from engine.core.startup import start
from engine.core.vetting import vet
from engine.errors import DegasError
from engine.frontend.call import Call, Conversation
from engine.frontend.input import InputProcessor
from engine.kernels.cpu.machine import processor_name, thread_count
from engine.protocol.request import Request, SamplingParams

PLAIN = "no drafter"
# In build 9222, these beat its defaults, flash attention and its four other lookups on the tasks here.
LLAMA_LOOKUPS = [
    f"-fa off --spec-type ngram-simple --spec-ngram-simple-size-n {match} --spec-ngram-simple-size-m {drafts} "
    f"--spec-draft-n-max {drafts}"
    for match, drafts in [(2, 8), (3, 16), (3, 32)]
]

_CONTEXT, _KV_TOKENS = 2048, 16384
_CHATS_IN_A_ROW = 4  # at one stream


@dataclass(frozen=True)
class Batch:
    replies: list[list[int]]
    seconds: float
    decode_seconds: float  # from the first token on
    drafted: int
    accepted: int


@dataclass(frozen=True)
class Engine:
    core: EngineCore
    inputs: InputProcessor

    def request(self, text: str, params: SamplingParams) -> Request:
        (choice,) = self.inputs.process(Call([Conversation([{"role": "user", "content": text}])], params))
        return choice.request

    def run(self, requests: Sequence[Request]) -> Batch:
        core, replies = self.core, {request.id: list[int]() for request in requests}
        before, began, first = core.stats(), perf_counter(), 0.0
        ended = began
        for request in requests:
            core.add(request)
        while core.has_work:
            if (results := core.tick()) and results.tokens:
                ended = perf_counter()
                first = first or ended
                for id, token in zip(results.requests, results.tokens, strict=True):
                    replies[id].append(token)
        after = core.stats()
        drafts = after.drafted_tokens - before.drafted_tokens, after.accepted_tokens - before.accepted_tokens
        return Batch(list(replies.values()), ended - began, ended - first, *drafts)


@contextmanager
def _engines(model: str, dtype: Any, drafter: Any) -> Iterator[dict[str, Engine]]:
    """With the drafter and without. They keep no prefix, since every round has the same prompts."""
    with ExitStack() as stack:
        try:
            sizes: dict[str, Any] = {"max_model_len": _CONTEXT, "kv_cache_tokens": _KV_TOKENS}
            vetted = vet(EngineConfig(model, "cpu", dtype, **sizes, speculative_config=drafter))
            config, engines = replace(vetted.download(), enable_prefix_caching=False), {}
            for name, each in {DEGAS: config, PLAIN: replace(config, speculative_config=None)}.items():
                core = stack.enter_context(closing(start(each)))
                engines[name] = Engine(core, InputProcessor(vetted.tokenizer, core.info))
            with frozen_heap():
                yield engines
        except DegasError as error:
            raise click.ClickException(str(error)) from None


def _score(tokens: int, seconds: float, replies: list[list[int]], drafted: int, accepted: int) -> Score:
    if not tokens:
        raise click.ClickException("a reply ended with its first token, which leaves nothing to time")
    detail = {"tokens": tokens, "seconds": seconds, "replies": replies, "drafted": drafted, "accepted": accepted}
    return Score(tokens / seconds, detail)


def _copying(engine: Engine, params: SamplingParams, tasks: Sequence[str], seed: int) -> list[Score]:
    batches = [engine.run([engine.request(COPIES[task], params)]) for task in tasks]
    return [_score(len(b.replies[0]) - 1, b.decode_seconds, b.replies, b.drafted, b.accepted) for b in batches]


def _llama_copying(
    command: list[object], prompts: dict[str, list[int]], max_tokens: int, tasks: Sequence[str], seed: int
) -> list[Score]:
    """Started anew for each turn, since some of its lookups remember earlier replies."""
    opener, scores = urllib.request.build_opener(urllib.request.ProxyHandler({})), []
    with serving(command) as server:
        for task in tasks:
            body = {"prompt": prompts[task], "n_predict": max_tokens, "cache_prompt": False, "return_tokens": True}
            body |= {"temperature": 0, "samplers": ["top_k"], "top_k": 1}
            with opener.open(f"{server.url}/completion", json.dumps(body).encode()) as answer:
                reply = json.load(answer)
            times = reply["timings"]  # its clock starts at the first token, which it counts
            drafts = times.get("draft_n", 0), times.get("draft_n_accepted", 0)
            scores.append(_score(times["predicted_n"] - 1, times["predicted_ms"] / 1000, [reply["tokens"]], *drafts))
    return scores


def _chatting(engine: Engine, params: SamplingParams, cases: Sequence[int], seed: int) -> list[Score]:
    scores = []
    for streams in cases:
        batches, wanted = [], max(streams, _CHATS_IN_A_ROW)
        for first in range(seed * wanted, (seed + 1) * wanted, streams):
            numbers = range(first, first + streams)
            batches.append(
                engine.run([engine.request(CHATS[n % len(CHATS)], replace(params, seed=n)) for n in numbers])
            )
        replies = [reply for batch in batches for reply in batch.replies]
        drafts = sum(batch.drafted for batch in batches), sum(batch.accepted for batch in batches)
        scores.append(_score(sum(map(len, replies)), sum(batch.seconds for batch in batches), replies, *drafts))
    return scores


def _totals(entry: Entry, key: str) -> list[Any]:
    return [detail[key] for detail in entry.details if detail]


def _together(lines: Sequence[Line]) -> Line:
    """All the cases' tokens over all their seconds."""
    entries = {}
    for name in lines[0].entries:
        entries[name] = whole = Entry({}, "each case's best")
        for details in zip(*(line.entries[name].details for line in lines), strict=True):
            own = [detail for detail in details if detail]
            sums = {key: sum(each[key] for each in own) for key in ("tokens", "seconds", "drafted", "accepted")}
            whole.add(_score(**sums, replies=[reply for each in own for reply in each["replies"]]))
    return Line(lines[0].weights, "all", entries)


def _report(title: str, heading: str, lines: Sequence[Line], json_path: Path | None) -> None:
    names = list(lines[0].entries)
    ratios = [f"over {name} (range)" for name in names[1:]]
    table = table_of_figures(["tokens", *names, *ratios, "drafted", "accepted", "equal replies"], labels=[heading])
    for line in lines:
        ours, cells = line.entries[DEGAS], [f"{median(entry.rounds):,.1f}" for entry in line.entries.values()]
        cells += [spread(line.ratios(name)) for name in names[1:]]
        cells += [f"{median(_totals(ours, key)):,.0f}" for key in ("drafted", "accepted")]
        rounds = zip(_totals(ours, "replies"), _totals(line.entries[PLAIN], "replies"), strict=True)
        equal = [a == b for pair in rounds for a, b in zip(*pair, strict=True)]
        table.add_row(line.case, f"{median(_totals(ours, 'tokens')):,.0f}", *cells, f"{sum(equal)} of {len(equal)}")
    console = Console(width=180, highlight=False, markup=False)
    console.print(f"Tokens a second: {title}; {thread_count()} threads of {processor_name()}", table)
    for line in lines:
        if (entry := line.entries.get(LLAMA_CPP)) and entry.tried:
            console.print(f"{line.case}: {LLAMA_CPP} wrote {_totals(entry, 'tokens')[0]} tokens, with {entry.settings}")
    if json_path:
        json_path.write_text(json.dumps({"title": title, "lines": [asdict(line) for line in lines]}) + "\n")


@click.group(help=__doc__, context_settings={"show_default": True})
def main() -> None:
    pass


def _part(command: Callable[..., None]) -> click.Command:
    for option in (
        file_option("--json", "json_path", help="Write the figures here, with each round's and the replies."),
        number_option("--rounds", default=3),
        click.option("--speculative-config", "drafter", default='{"method": "ngram"}', metavar="JSON"),
        click.option("--dtype", type=click.Choice(["auto", "bfloat16", "float16", "float32"]), default="auto"),
        click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct"),
    ):
        command = option(command)
    return main.command()(command)


@_part
@number_option("--max-tokens", default=160)
@click.option("--llama-cpp", type=click.Path(exists=True, path_type=Path), help="The folder of llama-server.")
@click.option("--gguf", type=click.Path(exists=True, path_type=Path), help="A conversion of --model, in 16 bits.")
@click.option("--llama-flags", multiple=True, help="One setting of its lookup. Of several, the fastest counts.")
@click.option("--show", is_flag=True, help="Print the replies.")
def copies(
    model: str,
    dtype: str,
    drafter: str,
    rounds: int,
    json_path: Path | None,
    max_tokens: int,
    llama_cpp: Path | None,
    gguf: Path | None,
    llama_flags: tuple[str, ...],
    show: bool,
) -> None:
    """One greedy stream, on replies that copy or edit their prompt. Decoding is timed, from the first token."""
    if bool(llama_cpp) != bool(gguf) or (llama_cpp and not (llama_cpp / "llama-server").is_file()):
        raise click.UsageError("--llama-cpp must be a folder with llama-server, and goes with --gguf")
    params = SamplingParams(max_tokens=max_tokens, temperature=0, repetition_penalty=1)
    with _engines(model, dtype, drafter) as engines:
        plain = engines[PLAIN]
        contenders: dict[str, Contender] = {
            name: {each.core.info.dtype: partial(_copying, each, params)} for name, each in engines.items()
        }
        if llama_cpp and gguf:
            prompts = {task: list(plain.request(text, params).prompt) for task, text in COPIES.items()}
            command = [llama_cpp.absolute() / "llama-server", *model_flags(gguf, thread_count())]
            command += ["-np", 1, "-c", _CONTEXT, "--cache-ram", 0, "--offline"]
            contenders[LLAMA_CPP] = {
                flags: partial(_llama_copying, [*command, *shlex.split(flags)], prompts, max_tokens)
                for flags in llama_flags or LLAMA_LOOKUPS
            }
        lines = compare({model: contenders}, list(COPIES), rounds)
    for line in lines if show else ():
        click.echo(f"{line.case}:\n{plain.inputs.detokenize(_totals(line.entries[PLAIN], 'replies')[0][0])}\n")
    _report(f"{model} with {drafter}, one stream", "task", [*lines, _together(lines)], json_path)


@_part
@number_option("--max-tokens", default=64)
@click.option("--streams", default="1,8,32", callback=counts)
@click.option("--temperature", type=click.FloatRange(0, 2), default=0.7)
def chats(
    model: str,
    dtype: str,
    drafter: str,
    rounds: int,
    json_path: Path | None,
    max_tokens: int,
    streams: list[int],
    temperature: float,
) -> None:
    """Ordinary questions, so many at once. The prompts are timed too, since a drafter may have to read them."""
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=0.9)
    with _engines(model, dtype, drafter) as engines:
        contenders = {name: {each.core.info.dtype: partial(_chatting, each, params)} for name, each in engines.items()}
        lines = [line for count in streams for line in compare({model: contenders}, [count], rounds)]
    _report(f"{model} with {drafter}, chats at temperature {temperature:g}", "streams", lines, json_path)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.speculation")
