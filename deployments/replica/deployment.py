"""The replica deployment. It owns one engine process and does all the work that is about text and pixels."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from time import perf_counter, time
from typing import Any

import ray

from autoscaling.hint import Hint
from autoscaling.load import Load
from autoscaling.tracker import Tracker
from deployments import notices, priority
from deployments.config.classes import ModelConfig
from deployments.messages import Accepted, Call, Conversation, Failure, Lost, Output, Prompt
from deployments.metrics import Report
from deployments.ray_compat import internals
from deployments.replica.answer import Answer
from deployments.replica.dispatcher import Dispatcher
from deployments.replica.engine_client import EngineClient
from deployments.replica.pace import Pace
from deployments.replica.pixels import Pixels
from deployments.replica.prompts import NoRoomError, Prompts
from deployments.replica.size import check_size
from engine.checkpoint.hub import locate
from engine.errors import DegasError, RequestError
from engine.images.buffer import ImageBuffer, new_arena_file
from engine.protocol.request import Request
from engine.protocol.results import History, Results, Stats
from engine.text.tokenizer import Tokenizer


class Replica:
    async def __init__(self, config: ModelConfig, gives_way: bool) -> None:  # type: ignore[misc]  # Serve awaits it
        began, self._config, self._pace = perf_counter(), config, Pace()
        self._id, self._gpu = _identity()
        self._label = "" if config.bounds[1] == 1 else f"replica {self._id}: "
        self._child = EngineClient(self._progress, self._deliver, self._note, self._engine_died)
        self._board: Dispatcher | None = None
        self._errands = 0
        self._pixels: Pixels | None = None
        try:
            await self._start(config)
        except Exception as error:
            notices.tell("down", str(error) if isinstance(error, DegasError) else f"a replica failed: {error!r}")
            self._child.stop()
            raise
        if gives_way:
            priority.give_way()
        info, self._startup_seconds = self._info, perf_counter() - began
        limits = f"context {info.max_model_len:,}, KV cache {info.kv_cache_tokens:,} tokens, {info.max_num_seqs} rows"
        notices.tell("up", f"{self._label}ready on {info.device_name}: {limits}")

    async def _start(self, config: ModelConfig) -> None:
        weights = config.engine.device != "simulated"
        folder = await asyncio.to_thread(
            locate, config.engine.model, weights=weights, revision=config.engine.revision, progress=self._progress
        )
        self._progress("starting the engine")
        arena = new_arena_file()
        try:
            self._info, self._tokenizer = await asyncio.gather(
                self._child.start(replace(config.engine, model=str(folder), revision=None), arena),
                asyncio.to_thread(Tokenizer, folder),
            )
            if self._info.vision:
                self._pixels = Pixels(ImageBuffer(arena, self._info.vision))
        finally:
            os.close(arena)
        self._prompts = await asyncio.to_thread(Prompts, self._tokenizer, self._info, self._pixels)
        tracker = Tracker(
            self._info.max_num_seqs, self._info.kv_cache_tokens, time(), config.engine.enable_prefix_caching
        )
        self._board = Dispatcher(self._tokenizer, self._info.end_tokens, tracker, self._add, self._child.abort)
        with contextlib.suppress(RequestError):  # the first chat compiles the template, if there is one
            await self._prompts.tokenize(Conversation([{"role": "user", "content": "Hello"}]))

    async def generate(self, call: Call, hint: Hint | None = None) -> AsyncIterator[Accepted | Output | Failure | Lost]:
        """Serve cancels this when the caller hangs up."""
        board, info = self._board, self._info
        assert board
        if self._child.death:
            yield Lost(self._id, self._child.death)
            return
        answer, outcome = Answer(call), "aborted"
        try:
            await self._open(board, answer, call, hint)
            await answer.usable.wait()
            # A call that is lost once the engine has it may be the cause, and is counted only if it was accepted.
            if answer.prompt_tokens and not isinstance(answer.failure, Failure):
                fingerprint = f"degas-{info.device}-{info.dtype}"
                yield Accepted(fingerprint, info.device == "simulated", answer.prompt_tokens, self._id)
            while isinstance(message := await answer.next(), Output) and not message.usage:
                yield message
            outcome = "failed" if answer.failure else "completed"
            if isinstance(message, Failure) and message.field:
                outcome = "refused"
        except RequestError as error:
            outcome, message = "refused", Failure(400, str(error), error.field, error.code)
        except NoRoomError as error:
            outcome, message = "refused", Failure(429, str(error), code="queue_full")
        except Exception:
            outcome = "failed"
            raise
        finally:
            board.close(answer)
            board.tally.outcomes[outcome] += 1
        if outcome == "completed":
            board.tally.request.observe(perf_counter() - answer.arrived)
        yield message

    async def _open(self, board: Dispatcher, answer: Answer, call: Call, hint: Hint | None) -> None:
        if call.progress is None:
            self._check_room(board, answer.unopened)
        board.admit(answer)
        prompts = await self._prompts.prepare(call)
        try:
            check_size(call, prompts)
            if self._child.death:
                answer.fail(Lost(self._id, self._child.death))
            else:
                await board.open(answer, call, prompts, hint)
                if board.has_only(answer):  # the engine is idle, and should not wait while Accepted is sent
                    self._child.flush()
        finally:
            self._prompts.release(prompts)  # each of the engine's requests holds the cells now

    def _check_room(self, board: Dispatcher, choices: int) -> None:
        """The choices of others keep out no call that would not wait for them, or one call could keep out all."""
        most, rows = self._config.max_queued_requests, self._info.max_num_seqs
        # If sequences wait though rows are free, it is pages or time that they lack.
        usable = 0 if self._child.stats and self._child.stats.waiting else rows
        if board.queued(usable) >= most:
            full = f"{most:,} requests are already queued"
        elif choices > board.share(rows) and (queued := board.queued_choices(usable)) >= most:
            full = f"{queued:,} choices are already queued, and the queue takes {most:,}"
        else:
            return
        raise NoRoomError(f"{full} (--max-queued-requests); send this request again later")

    async def tokenize(self, prompt: Prompt, with_pieces: bool) -> tuple[list[int], list[bytes], int] | Failure:
        """The tokens, their bytes if wanted, and the context's length."""
        if isinstance(tokens := await self._errand(self._prompts.tokenize, prompt), Failure):
            return tokens
        return tokens, list(map(self._tokenizer.token_bytes, tokens if with_pieces else ())), self._info.max_model_len

    async def detokenize(self, tokens: list[int]) -> str | Failure:
        return await self._errand(self._prompts.detokenize, tokens)

    async def _errand(self, work: Callable[[Any], Awaitable[Any]], argument: Any) -> Any:
        """Work on text alone. It has a queue of its own, with the same bound."""
        if self._errands > (most := self._config.max_queued_requests):
            return Failure(429, f"{most:,} requests for tokens are already queued; try again later", code="queue_full")
        self._errands += 1
        try:
            return await work(argument)
        except RequestError as error:
            return Failure(400, str(error), error.field, error.code)
        finally:
            self._errands -= 1

    async def condition(self) -> str:
        return "dead" if self._child.death else "alive"

    async def report(self) -> Report | None:
        if self._child.death or not self._child.stats or not self._board:
            return None
        about = self._config.name, self._id, self._info, self._child.stats, self._board.tally
        return Report(*about, self._startup_seconds, self._gpu, self._pace.bubble(), self._pace.tokens_per_second())

    async def history(self, seconds: float, replica: str | None) -> tuple[str, History] | None:
        history = await self._child.history(seconds) if replica in (None, self._id) else None
        return (self._id, history) if history else None

    async def record_routing_stats(self) -> dict[str, Any]:
        return self._load().routing_stats()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._load().autoscaling_stats()

    async def check_health(self) -> None:
        if self._child.death:
            raise DegasError("the engine is gone")  # Serve logs each failed check, and the cause was told once

    def _load(self) -> Load:
        return self._board.tracker.load(time(), not self._child.death) if self._board else Load(time(), alive=False)

    def _note(self, stats: Stats) -> None:
        if self._board:
            self._board.tracker.stats(stats)
            self._pace.add(stats, self._board.tally.generation_tokens, perf_counter())

    def _progress(self, text: str) -> None:
        notices.tell("progress", self._label + text)

    def _add(self, request: Request) -> None:
        if self._pixels and request.visuals:
            self._pixels.lend(request.id, request.visuals)
        self._child.add(request)

    def _deliver(self, results: Results) -> None:
        assert self._board
        self._board.deliver(results)
        if self._pixels and (results.finishes or results.aborted):
            self._pixels.take_back([*(finish.request for finish in results.finishes), *results.aborted])

    def _engine_died(self, cause: str) -> None:
        notices.tell("warning", f"{self._label}{cause}; starting another")
        if self._board:
            self._board.fail_all(Lost(self._id, cause))
        if self._pixels:
            self._pixels.take_all_back()


def _identity() -> tuple[str, str | None]:
    """The replica's name, and the GPU that Ray gave it."""
    gpus = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
    return internals.replica_name(), ",".join(gpus) or None
