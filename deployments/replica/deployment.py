"""The replica deployment. It owns one engine process and does all the work that is about text."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from time import perf_counter

from ray import serve

from deployments import notices
from deployments.calls import Accepted, Call, Failure, Output, Prompt
from deployments.config import ModelConfig
from deployments.metrics import Report
from deployments.replica.answer import Answer
from deployments.replica.child import Child
from deployments.replica.prompts import Prompts
from deployments.replica.switchboard import Switchboard
from engine.errors import DegasError, RequestError
from engine.messages import Results
from engine.models.hub import locate
from engine.text.tokenizer import Tokenizer


class Replica:
    async def __init__(self, config: ModelConfig) -> None:  # type: ignore[misc]  # Serve awaits it
        self._model, self._id = config.name, serve.get_replica_context().replica_id.unique_id
        self._label = "" if config.replicas in (None, 1) else f"replica {self._id}: "
        self._child = Child(self._progress, self._deliver, self._engine_died)
        self._board: Switchboard | None = None
        try:
            await self._start(config)
        except Exception as error:
            notices.tell("down", str(error) if isinstance(error, DegasError) else f"a replica failed: {error!r}")
            self._child.stop()
            raise
        info = self._info
        limits = f"context {info.max_model_len:,}, KV cache {info.kv_cache_tokens:,} tokens, {info.max_num_seqs} rows"
        notices.tell("up", f"{self._label}ready on {info.device_name}: {limits}")

    async def _start(self, config: ModelConfig) -> None:
        weights = config.engine.device != "simulated"
        folder = await asyncio.to_thread(locate, config.engine.model, weights=weights, progress=self._progress)
        self._progress("starting the engine")
        self._info, self._tokenizer = await asyncio.gather(
            self._child.start(replace(config.engine, model=str(folder))), asyncio.to_thread(Tokenizer, folder)
        )
        self._prompts = await asyncio.to_thread(Prompts, self._tokenizer, self._info)
        self._board = Switchboard(self._tokenizer, self._info.end_tokens, self._child.add, self._child.abort)

    async def generate(self, call: Call) -> AsyncIterator[Accepted | Output | Failure]:
        """Serve cancels this when the caller hangs up."""
        board, info = self._board, self._info
        assert board
        answer, outcome = Answer(call.stream), "aborted"
        try:
            prompts = await self._prompts.prepare(call)
            if self._child.death:
                answer.fail(self._death())
            else:
                board.open(answer, call, prompts)
                yield Accepted(f"degas-{info.device}-{info.dtype}", info.device == "simulated", answer.prompt_tokens)
            while isinstance(message := await answer.next(), Output) and not message.usage:
                yield message
            outcome = "failed" if answer.failure else "completed"
        except RequestError as error:
            outcome, message = "refused", Failure(400, str(error), error.field)
        except Exception:
            outcome = "failed"
            raise
        finally:
            board.close(answer)
            board.tally.outcomes[outcome] += 1
        if outcome == "completed":
            board.tally.request.observe(perf_counter() - answer.arrived)
        yield message

    async def tokenize(self, prompt: Prompt, with_pieces: bool) -> tuple[list[int], list[bytes], int] | Failure:
        """The tokens, their bytes if wanted, and the context's length."""
        try:
            tokens = await self._prompts.tokenize(prompt)
        except RequestError as error:
            return Failure(400, str(error), error.field)
        return tokens, list(map(self._tokenizer.token_bytes, tokens if with_pieces else ())), self._info.max_model_len

    async def detokenize(self, tokens: list[int]) -> str | Failure:
        try:
            return await self._prompts.detokenize(tokens)
        except RequestError as error:
            return Failure(400, str(error), error.field)

    async def report(self) -> Report | None:
        if self._child.death or not self._child.stats or not self._board:
            return None
        return Report(self._model, self._id, self._info, self._child.stats, self._board.tally)

    async def check_health(self) -> None:
        if self._child.death:
            raise DegasError(self._child.death)

    def _progress(self, text: str) -> None:
        notices.tell("progress", self._label + text)

    def _deliver(self, results: Results) -> None:
        assert self._board
        self._board.deliver(results)

    def _engine_died(self, cause: str) -> None:
        notices.tell("warning", f"{self._label}{cause}; starting another")
        if self._board:
            self._board.fail_all(self._death())

    def _death(self) -> Failure:
        return Failure(503, f"{self._child.death}; send the request again")
