"""The servers, under the chat workload of `degas bench serve`, greedy.

Only the server whose turn it is runs, since an idle one takes some of the cores too.
"""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Sequence
from ctypes.util import find_library
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import click

from benchmarks.peers.rounds import Contender, Score
from benchmarks.servers import Server, serving, serving_degas
from deployments.cli.bench.client import BenchClient
from deployments.cli.bench.figures import figures
from deployments.cli.bench.load import OfferedLoad, complete, measure
from deployments.cli.bench.workloads import Traffic

MODEL_NAME = "model"

_CONTEXT, _WARM_UP_SECONDS = 256, 1
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}


@dataclass(frozen=True)
class Case:
    streams: int
    traffic: Traffic
    seconds: float

    def __str__(self) -> str:
        return f"over HTTP, {self.streams} at once"


def degas(folder: Path, threads: int) -> Contender:
    """Started anew for each turn: Ray takes a suspended process for a dead one."""
    arguments = [folder, "--device", "cpu", "--served-model-name", MODEL_NAME]
    return {"defaults": partial(_turn, partial(serving_degas, arguments, {"DEGAS_CPU_THREADS": str(threads)}))}


def llama_server(program: Path, settings: dict[str, list[object]]) -> Contender:
    """Started anew for each case, with as many slots as it has streams."""

    def turn(flags: list[object], cases: Sequence[Case], seed: int) -> list[Score]:
        scores = []
        for case in cases:
            slots = ["-np", case.streams, "-c", case.streams * _CONTEXT, "--threads-http", case.streams + 2]
            command = [program, *flags, *slots, "--cache-ram", 0, "--alias", MODEL_NAME, "--offline"]
            scores += _turn(partial(serving, command), [case], seed)
        return scores

    return {
        f"{name}, {cache}": partial(turn, [*flags, cache])
        for name, flags in settings.items()
        for cache in ("--kv-unified", "--no-kv-unified")
    }


@contextlib.contextmanager
def vllm(program: Path, folder: Path, threads: int, flags: str) -> Iterator[Contender]:
    """Started once, which takes minutes, and suspended between its turns."""
    # Without bfloat16 instructions, its matrix products take several times as long in 16 bits as in 32.
    cpu = Path("/proc/cpuinfo")
    flags = f"--dtype {'bfloat16' if cpu.exists() and 'bf16' in cpu.read_text() else 'float32'} {flags}".strip()
    command = [program, "serve", folder, "--served-model-name", MODEL_NAME, "--max-model-len", _CONTEXT]
    command += ["--max-num-seqs", 64, "--disable-log-stats", "--disable-uvicorn-access-log", *shlex.split(flags)]
    # By default its worker is a process apart, which gets a core fewer and for which the scheduler waits by spinning.
    variables = _QUIET | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": str(threads), "KMP_BLOCKTIME": "5"}
    openmp = program.parents[1] / "lib/libiomp5.so"
    wanted = [find_library("tcmalloc_minimal"), str(openmp) if openmp.exists() else None]  # it warns without these two
    variables |= {"LD_PRELOAD": ":".join(filter(None, wanted)), "VLLM_CPU_KVCACHE_SPACE": "1"}
    click.echo("starting vLLM", err=True)
    with serving(command, variables) as server:

        @contextlib.contextmanager
        def awake() -> Iterator[Server]:
            server.resume()
            yield server
            server.suspend()

        server.suspend()
        yield {flags: partial(_turn, awake)}


def _turn(
    start: Callable[[], contextlib.AbstractContextManager[Server]], cases: Sequence[Case], seed: int
) -> list[Score]:
    with start() as server:
        return [complete(_score(server, case, seed)) for case in cases]


async def _score(server: Server, case: Case, seed: int) -> Score:
    async with BenchClient(server.url) as client:
        run = await measure(
            client, replace(case.traffic, seed=seed), OfferedLoad(case.streams), _WARM_UP_SECONDS, case.seconds
        )
    found = figures(run, MODEL_NAME)
    if found.errors:
        raise click.ClickException(f"{found.errors[0].count} requests failed, {case}: {found.errors[0].first}")
    if not found.tokens_per_second:
        raise click.ClickException(f"no token came in {case.seconds:g} seconds, {case}; raise --seconds")
    return Score(found.tokens_per_second, asdict(found))
