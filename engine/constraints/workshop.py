"""Builds each job's constraint, keeping the compiling of grammars off the loop's thread."""

from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from engine.constraints.allowed import AllowedTokens
from engine.constraints.values import WithoutValues
from engine.errors import RequestError
from engine.messages import EngineInfo
from engine.request import Grammar
from engine.scheduler.job import Job

if TYPE_CHECKING:
    from engine.constraints.grammar import GrammarCompiler
    from engine.constraints.matching import CompiledGrammar

_THREADS = 4  # so that one slow grammar does not hold up the others


class Workshop:
    def __init__(self, info: EngineInfo, compiler: "GrammarCompiler | None") -> None:
        self.jobs: dict[int, Job] = {}  # whose grammars are being compiled
        self._info, self._compiler = info, compiler
        self._threads = ThreadPoolExecutor(_THREADS, "degas-grammar")
        self._wanted: dict[Grammar, list[int]] = {}  # each is compiled once, however many jobs wait for it
        self._done: SimpleQueue[tuple[Grammar, CompiledGrammar | str]] = SimpleQueue()

    @property
    def compiler(self) -> "GrammarCompiler":
        if not self._compiler:
            raise RequestError("structured output needs a model with a tokenizer, and llguidance", "grammar")
        return self._compiler

    def equip(self, job: Job) -> bool:
        """Whether the job can run now. If not, `collect` gives it back later."""
        params = job.request.params
        if params.allowed_token_ids is not None:
            job.constraint = AllowedTokens(params.allowed_token_ids, self._info.vocab)
        if not (grammar := params.grammar):
            return True
        if compiled := self.compiler.cached(grammar):
            self._attach(job, compiled)
            return True
        if grammar not in self._wanted:
            self._threads.submit(self._compile, grammar)
        self._wanted.setdefault(grammar, []).append(job.id)
        self.jobs[job.id] = job
        return False

    def collect(self, timeout: float) -> list[tuple[Job, str | None]]:
        """The jobs of a grammar that is done within `timeout`, each with the error if there was one."""
        try:
            grammar, outcome = self._done.get(timeout=timeout)
        except Empty:
            return []
        jobs = [self.jobs.pop(id) for id in self._wanted.pop(grammar) if id in self.jobs]
        if isinstance(outcome, str):
            return [(job, outcome) for job in jobs]
        for job in jobs:
            self._attach(job, outcome)
        return [(job, None) for job in jobs]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _attach(self, job: Job, compiled: "CompiledGrammar") -> None:
        job.constraint = compiled.start()
        if self._info.regions:
            job.constraint = WithoutValues(job.constraint, self._info.regions)
        for token in job.request.resumed:
            job.constraint.advance(token)

    def _compile(self, grammar: Grammar) -> None:
        try:
            self._done.put((grammar, self.compiler.compile(grammar)))
        except BaseException as failure:  # a Rust panic is no Exception, and the jobs must not hang on it
            self._done.put((grammar, str(failure)))
