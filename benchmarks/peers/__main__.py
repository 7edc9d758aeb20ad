"""Degas beside llama.cpp, vLLM and transformers on the CPU, with the same weights and threads, in alternating rounds.

\b
    python -m benchmarks.peers --llama-cpp build/bin --gguf model-bf16.gguf --gguf model-f16.gguf --vllm env/bin/vllm
    python -m benchmarks.peers --only engines --llama-cpp build/bin --gguf model-f16.gguf --gguf model-q4_k_m.gguf

The GGUF files must be of one model, and llama.cpp a build for this processor. Both engines run each quantized file. In
16 bits llama.cpp gets the fastest of the files, and Degas runs --model, or without it the first of them. Servers are
compared in 16 bits. Medians are reported, and a ratio is the median of each round's. DEGAS_CPU_THREADS sets the threads
of all.
"""

from pathlib import Path

import click

from benchmarks.peers.comparison import Comparison
from benchmarks.peers.engines import Case
from benchmarks.peers.report import Report
from benchmarks.peers.weights import Weights
from benchmarks.variants import MODEL
from engine.bench.options import counts, file_option, number_option
from engine.errors import DegasError
from engine.kernels.cpu.machine import processor_name, thread_count


def _cases(streams: list[int], steps: list[int], prompt_tokens: int, prefill: int) -> list[Case]:
    if len(steps) not in (1, len(streams)):
        raise click.UsageError(f"--steps has {len(steps)} numbers but needs one, or one for each of --streams")
    if len(set(streams)) < len(streams):
        raise click.UsageError("--streams has a number twice")
    decodes = [Case(count, prompt_tokens, steps[at % len(steps)]) for at, count in enumerate(streams)]
    return [*decodes, Case(1, prefill, 0)] if prefill else decodes


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", help=f"In 16 bits. Where one is needed, the default is {MODEL}.")
@click.option("--llama-cpp", type=Path, help="The folder of llama-batched-bench and llama-server.")
@click.option(
    "--gguf",
    "ggufs",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="The model in 16 bits or quantized. May be repeated.",
)
@click.option(
    "--llama-flags",
    multiple=True,
    default=["-fa on", "-fa off"],
    help="Settings that llama.cpp tries in the first round. May be repeated; each case keeps its best.",
)
@click.option("--vllm", type=Path, help="The vllm program of its CPU build.")
@click.option("--vllm-flags", default="", show_default=False, help="Added to vllm serve, such as --enforce-eager.")
@click.option("--transformers", is_flag=True, help="Also time transformers' generate, beside the engines.")
@click.option("--only", type=click.Choice(["engines", "servers"]), help="Default: both.")
@number_option("--rounds", default=3)
@click.option("--streams", default="1,8,32", callback=counts, help="At which the engines decode.")
@click.option("--steps", default="32", callback=counts, help="Of decoding: one number, or one for each of --streams.")
@number_option("--prompt-tokens", default=16, help="Before those steps.")
@click.option("--prefill", type=click.IntRange(0), default=512, help="Tokens in the prompt that is timed; 0 for none.")
@click.option("--seconds", type=click.FloatRange(1), default=6.0, help="Of each measurement over HTTP.")
@file_option("--json", "json_path", help="Write the figures here, with each round's and the latencies.")
@file_option("--picture", help="Plot them here.")
def main(
    model: str | None,
    llama_cpp: Path | None,
    ggufs: tuple[Path, ...],
    llama_flags: tuple[str, ...],
    vllm: Path | None,
    vllm_flags: str,
    transformers: bool,
    only: str | None,
    rounds: int,
    streams: list[int],
    steps: list[int],
    prompt_tokens: int,
    prefill: int,
    seconds: float,
    json_path: Path | None,
    picture: Path | None,
) -> None:
    cases = _cases(streams, steps, prompt_tokens, prefill)
    report = Report(model or (ggufs[0].name if ggufs else MODEL), processor_name(), 0)
    try:
        report.threads, weights = thread_count(), Weights(model, ggufs)
        if only != "engines":
            weights.folder()  # refused now rather than after the engines
        comparison = Comparison(report, weights, llama_cpp, llama_flags, rounds)
        if only != "servers":
            comparison.engines_alone(cases, transformers)
        if only != "engines":
            comparison.servers(vllm, vllm_flags, seconds)
    except DegasError as error:
        raise click.ClickException(str(error)) from None
    finally:  # a server that fails does not cost the engines' figures
        if report.lines:
            report.print()
            for path, write in [(json_path, report.write_json), (picture, report.write_picture)]:
                if path:
                    write(path)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.peers")
