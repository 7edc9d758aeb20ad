"""Degas beside llama.cpp, vLLM and transformers on the CPU, with the same weights and threads, in alternating rounds.

\b
    python -m benchmarks.peers --llama-cpp build/bin --gguf model-bf16.gguf --gguf model-f16.gguf --vllm env/bin/vllm

The GGUF files must be conversions of --model, and llama.cpp a build for this processor. Medians are reported, and a
ratio is the median of each round's. DEGAS_CPU_THREADS sets the threads of all.
"""

import os
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import click

from benchmarks.peers import bandwidth, engines, over_http
from benchmarks.peers.report import Bandwidth, Report
from benchmarks.peers.rounds import DEGAS, compare
from deployments.cli.bench.workloads import Traffic
from engine.bench.options import file_option
from engine.config import EngineConfig
from engine.core.startup import start
from engine.errors import DegasError
from engine.kernels.cpu.machine import processor_name, thread_count
from engine.models.families import locate_model, read_spec

DECODES = [engines.Case(streams, 16, 32) for streams in (1, 8, 32)]
PREFILL = engines.Case(1, 512, 0)
HTTP_STREAMS = (8, 32)
TRAFFIC = Traffic(over_http.MODEL_NAME, prompt_tokens=16, reply_tokens=40, temperature=0)


@dataclass(frozen=True)
class Comparison:
    report: Report
    folder: Path
    llama_cpp: Path | None
    ggufs: tuple[Path, ...]
    rounds: int

    def engines_alone(self, with_transformers: bool) -> None:
        report, spec = self.report, read_spec(self.folder)
        with closing(start(EngineConfig(str(self.folder), device="cpu", enable_prefix_caching=False))) as loop:
            contenders = {DEGAS: engines.degas(loop)}
            if program := self._llama_program("llama-batched-bench"):
                contenders["llama.cpp"] = engines.llama_cpp(program, engines.llama_settings(self.ggufs, report.threads))
            if with_transformers and find_spec("transformers"):
                contenders["transformers"] = engines.transformers(self.folder, spec.vocab, report.threads)
            else:
                self._skip("transformers", "it is not installed" if with_transformers else "give --transformers")
            available = bandwidth.bytes_per_second(report.threads)
            for case in (*DECODES, PREFILL):
                report.lines += compare(contenders, [case], self.rounds)
                if case == DECODES[0]:
                    available = max(available, bandwidth.bytes_per_second(report.threads))
                    step = bandwidth.step_bytes(spec, loop.info.dtype, case.prompt_tokens + case.steps // 2)
                    report.bandwidth = Bandwidth(step, step * median(report.lines[-1].entries[DEGAS].rounds), available)

    def servers(self, vllm: Path | None, vllm_flags: str, seconds: float) -> None:
        threads = self.report.threads
        contenders = {DEGAS: over_http.degas(self.folder, threads)}
        if program := self._llama_program("llama-server"):
            settings = engines.llama_settings(self.ggufs, threads)
            contenders["llama.cpp"] = over_http.llama_server(
                program, {name: settings[name] for name in self._fit(settings)}
            )
        with ExitStack() as stack:
            if vllm and os.access(vllm, os.X_OK):
                contenders["vLLM"] = stack.enter_context(
                    over_http.vllm(vllm.absolute(), self.folder, threads, vllm_flags)
                )
            else:
                self._skip("vLLM", f"there is no program {vllm}" if vllm else "give --vllm")
            cases = [over_http.Case(streams, TRAFFIC, seconds) for streams in HTTP_STREAMS]
            self.report.lines += compare(contenders, cases, self.rounds)

    def _fit(self, settings: dict[str, list[object]]) -> list[str]:
        """Those of llama.cpp's settings that would serve such requests soonest, by the engine's figures if any."""
        tried = {
            line.case: line.entries["llama.cpp"].tried for line in self.report.lines if "llama.cpp" in line.entries
        }
        if not tried:
            return list(settings)
        prefill, decodes = tried[str(PREFILL)], [tried[str(case)] for case in DECODES if case.streams in HTTP_STREAMS]
        best = [
            min(
                (TRAFFIC.prompt_tokens / prefill[name] + TRAFFIC.reply_tokens / decode[name], name) for name in settings
            )
            for decode in decodes
        ]
        return [name for _, name in best]

    def _llama_program(self, name: str) -> Path | None:
        if not (self.llama_cpp and self.ggufs):
            self._skip(name, "give --llama-cpp and --gguf")
        elif missing := [path for path in (self.llama_cpp / name, *self.ggufs) if not path.is_file()]:
            self._skip(name, f"there is no file {missing[0]}")
        else:
            return self.llama_cpp.absolute() / name
        return None

    def _skip(self, peer: str, reason: str) -> None:
        self.report.skipped.append(f"{peer} is skipped: {reason}.")
        click.echo(self.report.skipped[-1], err=True)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--llama-cpp", type=Path, help="The folder of llama-batched-bench and llama-server.")
@click.option("--gguf", "ggufs", type=Path, multiple=True, help="The model in 16 bits. Of several, the fastest counts.")
@click.option("--vllm", type=Path, help="The vllm program of its CPU build.")
@click.option("--vllm-flags", default="", show_default=False, help="Added to vllm serve, such as --enforce-eager.")
@click.option("--transformers", is_flag=True, help="Also time transformers' generate, beside the engines.")
@click.option("--only", type=click.Choice(["engines", "servers"]), help="Default: both.")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--seconds", type=click.FloatRange(1), default=6.0, help="Of each measurement over HTTP.")
@file_option("--json", "json_path", help="Write the figures here, with each round's and the latencies.")
@file_option("--picture", help="Plot them here.")
def main(
    model: str,
    llama_cpp: Path | None,
    ggufs: tuple[Path, ...],
    vllm: Path | None,
    vllm_flags: str,
    transformers: bool,
    only: str | None,
    rounds: int,
    seconds: float,
    json_path: Path | None,
    picture: Path | None,
) -> None:
    report = Report(model, processor_name(), 0)
    try:
        report.threads = thread_count()
        comparison = Comparison(report, locate_model(model, weights=True), llama_cpp, ggufs, rounds)
        if only != "servers":
            comparison.engines_alone(transformers)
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
