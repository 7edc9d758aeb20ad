"""Who runs which weights, alone and as a server."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import click

from benchmarks.peers import bandwidth, engines, over_http
from benchmarks.peers.report import Bandwidth, Report
from benchmarks.peers.rounds import DEGAS, LLAMA_CPP, SIXTEEN_BITS, Contender, compare
from benchmarks.peers.weights import Weights
from deployments.cli.bench.workloads import Traffic
from engine.core.engine import EngineCore
from engine.core.startup import start
from engine.models.families import read_spec

HTTP_STREAMS = (8, 32)
TRAFFIC = Traffic(over_http.MODEL_NAME, prompt_tokens=16, reply_tokens=40, temperature=0)


@dataclass(frozen=True)
class Comparison:
    report: Report
    weights: Weights
    llama_cpp: Path | None
    llama_flags: Sequence[str]
    rounds: int

    def engines_alone(self, cases: Sequence[engines.Case], with_transformers: bool) -> None:
        """All of Degas's engines are loaded once, and wait between their turns."""
        report, program = self.report, self._llama_program("llama-batched-bench", self.weights.ggufs)
        with ExitStack() as stack:
            cores: dict[str, EngineCore] = {}
            groups: dict[str, dict[str, Contender]] = {}
            for name, (model, ggufs) in self.weights.groups.items():
                cores[name] = stack.enter_context(closing(start(engines.degas_config(model, cases))))
                groups[name] = {DEGAS: engines.degas(cores[name], model)}
                if program and ggufs:
                    groups[name][LLAMA_CPP] = engines.llama_cpp(program, self._llama_settings(ggufs))
            if with_transformers and SIXTEEN_BITS in groups and find_spec("transformers"):
                folder = self.weights.folder()
                groups[SIXTEEN_BITS]["transformers"] = engines.transformers(
                    folder, read_spec(folder).vocab, report.threads
                )
            elif with_transformers:
                self._skip("transformers", "it is not installed" if SIXTEEN_BITS in groups else "give --model")
            else:
                self._skip("transformers", "give --transformers")
            lone = next((case for case in cases if case.streams == 1 and case.steps), None)
            available = bandwidth.bytes_per_second(report.threads) if lone else 0
            report.lines += compare(groups, cases, self.rounds)
            if lone:
                self._note_bandwidth(cores, lone, max(available, bandwidth.bytes_per_second(report.threads)))

    def servers(self, vllm: Path | None, vllm_flags: str, seconds: float) -> None:
        """In 16 bits."""
        threads, folder = self.report.threads, self.weights.folder()
        contenders, ggufs = {DEGAS: over_http.degas(folder, threads)}, self.weights.sixteen_bits
        if program := self._llama_program("llama-server", ggufs):
            settings = self._llama_settings(ggufs)
            contenders[LLAMA_CPP] = over_http.llama_server(
                program, {name: settings[name] for name in self._fit(settings)}
            )
        with ExitStack() as stack:
            if vllm and os.access(vllm, os.X_OK):
                contenders["vLLM"] = stack.enter_context(over_http.vllm(vllm.absolute(), folder, threads, vllm_flags))
            else:
                self._skip("vLLM", f"there is no program {vllm}" if vllm else "give --vllm")
            cases = [over_http.Case(streams, TRAFFIC, seconds) for streams in HTTP_STREAMS]
            self.report.lines += compare({SIXTEEN_BITS: contenders}, cases, self.rounds)

    def _note_bandwidth(self, cores: dict[str, EngineCore], lone: engines.Case, available: float) -> None:
        for line in self.report.lines:
            if line.case == str(lone):
                step = bandwidth.step_bytes(cores[line.weights], lone.prompt_tokens + lone.steps // 2)
                reached = step * median(line.entries[DEGAS].rounds)
                self.report.bandwidth[line.weights] = Bandwidth(step, reached, available)

    def _fit(self, settings: dict[str, list[object]]) -> list[str]:
        """Those of llama.cpp's settings that would serve such requests soonest, by the engine's figures if any."""
        lines = [line for line in self.report.lines if line.weights == SIXTEEN_BITS and LLAMA_CPP in line.entries]
        tried = {line.case: line.entries[LLAMA_CPP].tried for line in lines}
        prefill = next((rates for case, rates in tried.items() if case.startswith("prefill")), None)
        decodes = [tried.get(str(engines.Case(streams, 1, 1)), {}) for streams in HTTP_STREAMS]
        if not (prefill and all(decodes)):
            return list(settings)
        best = [
            min(
                (TRAFFIC.prompt_tokens / prefill[name] + TRAFFIC.reply_tokens / decode[name], name) for name in settings
            )
            for decode in decodes
        ]
        return [name for _, name in best]

    def _llama_settings(self, ggufs: Sequence[Path]) -> dict[str, list[object]]:
        return engines.llama_settings(ggufs, self.report.threads, self.llama_flags)

    def _llama_program(self, name: str, ggufs: Sequence[Path]) -> Path | None:
        if not (self.llama_cpp and ggufs):
            self._skip(name, "give --llama-cpp and --gguf" + " in 16 bits" * (name == "llama-server"))
        elif not (program := self.llama_cpp.absolute() / name).is_file():
            self._skip(name, f"there is no file {program}")
        else:
            return program
        return None

    def _skip(self, peer: str, reason: str) -> None:
        self.report.skipped.append(f"{peer} is skipped: {reason}.")
        click.echo(self.report.skipped[-1], err=True)
