"""Builds each job's constraint, and keeps the job until its grammar has compiled."""

from functools import partial
from queue import Empty, SimpleQueue

from engine.constraints.allowed import AllowedTokens
from engine.constraints.grammar import GrammarCompiler
from engine.constraints.values import WithoutValues
from engine.errors import RequestError
from engine.messages import EngineInfo
from engine.scheduler.job import Job


class Workshop:
    def __init__(self, info: EngineInfo, compiler: GrammarCompiler | None) -> None:
        self.jobs: dict[int, Job] = {}  # whose grammars are being compiled
        self._info, self._compiler = info, compiler
        self._settled: SimpleQueue[int] = SimpleQueue()

    @property
    def compiler(self) -> GrammarCompiler:
        if not self._compiler:
            raise RequestError("structured output needs a model with a tokenizer, and llguidance", "grammar")
        return self._compiler

    def equip(self, job: Job) -> bool:
        """Whether the job can run now. If not, `collect` gives it back later."""
        params = job.request.params
        if params.allowed_token_ids is not None:
            job.constraint = AllowedTokens(params.allowed_token_ids, self._info.vocab)
        if not params.grammar:
            return True
        job.constraint = self.compiler.start(params.grammar, partial(self._settled.put, job.id))
        if self._info.regions:
            job.constraint = WithoutValues(job.constraint, self._info.regions)
        for token in job.request.resumed:
            job.constraint.advance(token)
        self.jobs[job.id] = job
        return False

    def collect(self, timeout: float) -> list[tuple[Job, str | None]]:
        """The jobs whose grammars are done within `timeout`, each with the error if there was one."""
        self.tend()
        found: list[tuple[Job, str | None]] = []
        while timeout or not self._settled.empty():
            try:
                job, timeout = self.jobs.get(self._settled.get(timeout=timeout)), 0
            except Empty:
                break
            grammar = job and job.constraint and job.constraint.grammar
            if job and grammar and (grammar.compiled or grammar.failure):  # else an aborted job had this id before
                found.append((self.jobs.pop(job.id), grammar.failure))
        return found

    def abort(self, request: int) -> None:
        """Its grammar is compiled no further, unless another job waits for it too."""
        if job := self.jobs.pop(request, None):
            job.constraint = None
            self.tend()

    def tend(self) -> None:
        if self._compiler:
            self._compiler.tend()

    def close(self) -> None:
        if self._compiler:
            self._compiler.close()
