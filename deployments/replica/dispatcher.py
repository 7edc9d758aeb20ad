"""Fans each call out into the engine's requests, and each step's results back into answers."""

import asyncio
import hashlib
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from time import perf_counter, time
from typing import NamedTuple

from autoscaling.hint import Hint
from autoscaling.tracker import Tracker
from deployments.messages import Call, Failure, Lost, Progress
from deployments.metrics import RequestMetrics
from deployments.replica.answer import Answer, AnyChoice
from deployments.replica.choice import Choice
from deployments.replica.prompts import Prepared
from deployments.replica.skill import SkillChoice
from engine.frontend.output import engine_params
from engine.protocol.request import Request
from engine.protocol.results import Results, Start
from engine.scheduler.state import compact
from engine.text.tokenizer import Tokenizer

# A message to a gateway costs far more than a token. So a stream's first and last tokens leave at once,
# and those between are joined as far as it takes for all streams together to stay within this rate.
MESSAGES_PER_SECOND = 1000

_OPENING_SECONDS = 0.005  # for one call's choices, in one turn of the event loop


class Line(NamedTuple):
    answer: Answer
    choice: AnyChoice
    counts_prompt: bool  # usage has each prompt once, however many choices it gets
    resumed: bool


class Dispatcher:
    def __init__(
        self,
        tokenizer: Tokenizer,
        end_tokens: Collection[int],
        tracker: Tracker,
        add: Callable[[Request], None],
        abort: Callable[[int], None],
    ) -> None:
        self.tally, self.tracker = RequestMetrics(), tracker
        self._tokenizer, self._end_tokens, self._add, self._abort = tokenizer, end_tokens, add, abort
        self._ids, self._groups = itertools.count(), itertools.count()
        self._answers: set[Answer] = set()
        self._unopened = 0  # choices of those answers
        self._lines: dict[int, Line] = {}
        self._streams: set[Answer] = set()  # those that are getting tokens
        self._queued: set[Answer] = set()  # admitted, and without a step yet
        self._running: set[int] = set()

    def queued(self, rows: int) -> int:
        """Calls that wait, and for which none of so many rows is free."""
        return max(0, len(self._queued) - max(0, rows - len(self._running)))

    def queued_choices(self, rows: int) -> int:
        """The same of choices, also those of calls that have begun."""
        return max(0, self._unopened + len(self._lines) - max(rows, len(self._running)))

    def share(self, rows: int) -> int:
        """How many of so many rows the engine would give to one more call."""
        return rows // (len(self._answers) + 1)

    def has_only(self, answer: Answer) -> bool:
        return len(self._lines) == len(answer.open)

    def admit(self, answer: Answer) -> None:
        """It counts as queued from here, while its prompt is still being read."""
        self._answers.add(answer)
        self._queued.add(answer)
        self._unopened += answer.unopened

    async def open(self, answer: Answer, call: Call, prompts: list[Prepared], hint: Hint | None = None) -> None:
        """Thousands of choices take many turns of the event loop. The first may fail before the last is opened."""
        answer.submitted = rested = perf_counter()
        answer.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        answer.group = next(self._groups) if answer.unopened > 1 else None
        for number, prompt in enumerate(prompts):
            tokens = compact(prompt.tokens)
            for copy in range(call.n):
                self._open_choice(answer, call, prompt, tokens, number * call.n + copy, hint)
                if answer.unopened and perf_counter() > rested + _OPENING_SECONDS:
                    await asyncio.sleep(0)
                    rested = perf_counter()
                    if answer.failure:
                        return
        if not any(prompt.params.grammar for prompt in prompts):
            answer.usable.set()

    def close(self, answer: Answer) -> None:
        """Abort whatever of it is still running."""
        if answer in self._answers:
            self._answers.remove(answer)
            self._unopened -= answer.unopened
        self._streams.discard(answer)
        self._queued.discard(answer)
        for id in list(answer.open):
            self._end(id)
            self._abort(id)

    def fail_all(self, failure: Lost) -> None:
        for answer in list(self._answers):
            self._fail(answer, failure)

    def deliver(self, results: Results) -> None:
        now, lines, tally = perf_counter(), self._lines, self.tally
        gap = len(self._streams) / MESSAGES_PER_SECOND
        for id in results.compiled:
            if line := lines.get(id):
                line.answer.usable.set()
        for start in results.starts:
            if line := lines.get(start.request):
                self._started(line, start)
        for id, logprobs in results.prompt_logprobs:
            if (line := lines.get(id)) and isinstance(line.choice, Choice):
                line.choice.score_prompt(logprobs)
                line.answer.grew(line.choice)
        tally.sampled += len(results.tokens)
        for index, (id, token) in enumerate(zip(results.requests, results.tokens, strict=True)):
            if not (line := lines.get(id)):
                continue  # it was aborted while this step was in flight
            answer, choice, _, _ = line
            if previous := choice.last_token_at:
                tally.between_tokens.observe(now - previous)
            else:
                self._first_token(id, answer, now)
            choice.last_token_at = now
            if choice.prompt.generates:
                answer.completion_tokens += 1
                tally.generation_tokens += 1
                choice.add(token, results.logprobs.get(index))
            if choice.finish:
                self._abort(id)
                self._end(id)
            answer.changed(choice, now, gap if previous and not choice.finish else 0)
        for id, reason, error in results.finishes:
            if not (line := lines.get(id)):
                continue
            answer, choice, _, _ = line
            if reason == "error":
                # An engine gives a request up only for what it asks. After a 500, clients would ask it again.
                field = "grammar" if choice.prompt.params.grammar and not answer.usable.is_set() else None
                self._fail(answer, Failure(400, error or "the engine refused the request", field))
            else:
                choice.end(reason if choice.prompt.generates else "length")
                self._end(id)
                answer.changed(choice, now, 0)

    def _open_choice(
        self, answer: Answer, call: Call, prompt: Prepared, tokens: Sequence[int], index: int, hint: Hint | None
    ) -> None:
        answer.unopened -= 1
        self._unopened -= 1
        if progress := call.progress.get(index) if call.progress else None:
            answer.completion_tokens += len(progress.tokens)
            answer.cached_tokens += progress.cached_tokens
            if progress.finished:
                return
        params = replace(prompt.params, seed=_seed(prompt.params.seed, index)) if index else prompt.params
        id, resumed = next(self._ids), progress.tokens if progress else ()
        if progress:
            params = replace(params, prompt_logprobs=False)  # they left no later than the first token
        answer.open[id] = choice = self._choice(index, prompt, call.stream, progress)
        self._lines[id] = Line(answer, choice, index % call.n == 0, progress is not None)
        self.tracker.opened(id, len(tokens) + len(resumed), (params.max_tokens or 1) - len(resumed), hint, time())
        params = engine_params(params, prompt.format)
        self._add(Request(id, tokens, params, call.cache_salt, prompt.visuals, prompt.regions, resumed, answer.group))

    def _choice(self, index: int, prompt: Prepared, stream: bool, progress: Progress | None) -> AnyChoice:
        choice: AnyChoice
        if prompt.reader:
            choice = SkillChoice(index, prompt, stream)
        else:
            choice = Choice(index, prompt, self._tokenizer, self._end_tokens)
        if progress:
            choice.replay(progress)
        return choice

    def _end(self, id: int) -> None:
        del self._lines.pop(id).answer.open[id]
        self._running.discard(id)
        self.tracker.closed(id, time())

    def _started(self, line: Line, start: Start) -> None:
        self.tracker.started(start.request, start.cached_tokens)
        line.answer.usable.set()
        self._queued.discard(line.answer)
        self._running.add(start.request)
        self.tally.queue.observe(start.queue_seconds)
        if line.answer.queue_seconds is None:
            line.answer.queue_seconds = start.queue_seconds
        if line.counts_prompt:
            self.tally.prompt_tokens += len(line.choice.prompt.tokens)
            self.tally.cached_tokens += min(start.cached_tokens, len(line.choice.prompt.tokens))
            if not line.resumed:  # else it keeps the count of its first replica
                line.choice.cached_tokens = start.cached_tokens
                line.answer.cached_tokens += start.cached_tokens

    def _first_token(self, id: int, answer: Answer, now: float) -> None:
        self.tracker.first_token(id, time())
        if answer.first_token_at:
            return
        answer.first_token_at = now
        self.tally.first_token.observe(now - answer.arrived)
        if answer.stream:
            self._streams.add(answer)

    def _fail(self, answer: Answer, failure: Failure | Lost) -> None:
        self.close(answer)
        answer.fail(failure)


def _seed(seed: int | None, index: int) -> int:
    """Hashed, since with `seed + index` the second choice would be the first of a request with the next seed."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest(), "big") >> 1
