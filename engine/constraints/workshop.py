"""Builds each job's constraint, keeping grammars off the loop's thread."""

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

_THREADS = 4  # so that one slow grammar does not hold up the others


class Workshop:
    def __init__(self, info: EngineInfo, compiler: "GrammarCompiler | None") -> None:
        self.jobs: dict[int, Job] = {}  # whose grammars are being compiled
        self._info, self._compiler = info, compiler
        self._threads = ThreadPoolExecutor(_THREADS, "degas-grammar")
        self._done: SimpleQueue[tuple[Job, str | None]] = SimpleQueue()

    def equip(self, job: Job) -> bool:
        """Whether the job can run now. If not, `collect` gives it back later."""
        params = job.request.params
        if params.allowed_token_ids is not None:
            job.constraint = AllowedTokens(params.allowed_token_ids, self._info.vocab)
        if not params.grammar:
            return True
        if not self._compiler:
            raise RequestError("structured output needs a model with a tokenizer, and llguidance", "grammar")
        self.jobs[job.id] = job
        self._threads.submit(self._compile, self._compiler, job, params.grammar)
        return False

    def collect(self, timeout: float) -> list[tuple[Job, str | None]]:
        """The jobs that are done, each with its error if it has one. Waits `timeout` for the first."""
        done = []
        try:
            while timeout or not self._done.empty():
                job, error = self._done.get(timeout=timeout)
                timeout = 0
                if self.jobs.pop(job.id, None):
                    done.append((job, error))
        except Empty:
            pass
        return done

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, compiler: "GrammarCompiler", job: Job, grammar: Grammar) -> None:
        error = None
        try:
            if job.id in self.jobs:
                job.constraint = compiler.compile(grammar)
                if self._info.regions:
                    job.constraint = WithoutValues(job.constraint, self._info.regions)
                for token in job.request.resumed:
                    job.constraint.advance(token)
        except BaseException as failure:  # a Rust panic is no Exception, and the job must not hang on it
            error = str(failure)
        self._done.put((job, error))
