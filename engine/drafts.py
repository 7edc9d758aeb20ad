"""Gathers a request's tokens into the reply that the Python API gives."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from engine.frontend.output import OutputProcessor
from engine.frontend.skills.reader import Json, Reader
from engine.protocol.request import Request
from engine.protocol.results import Logprobs, Reason
from engine.text.reply import Delta, ToolCall, assemble


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]  # all that were generated, with the one that ended the reply
    finish_reason: Literal["stop", "length", "tool_calls", "error"]
    prompt_token_ids: list[int]
    logprobs: list[Logprobs]  # one for each token, if they were asked for
    prompt_logprobs: list[Logprobs]  # from the prompt's second token on, if they were asked for
    reasoning: str
    tool_calls: list[ToolCall]
    error: str | None


@dataclass
class Draft:
    """A reply in the making."""

    request: Request
    output: OutputProcessor
    deltas: list[Delta] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    ended: bool = False
    error: str | None = None  # the engine's

    @property
    def reply(self) -> Reply | None:
        """Made by whoever asks for it, so that no step waits while a reply is checked against its schema."""
        return self._reply if self.ended else None

    def add(self, token: int, logprobs: Logprobs | None) -> bool:
        """Whether the text has ended the reply, which the engine does not know."""
        if logprobs:
            self.logprobs.append(logprobs)
        self.deltas += self.output.add(token)
        return self.output.reason is not None

    def finish(self, reason: Reason, error: str | None = None) -> None:
        self.deltas += self.output.finish(reason)
        self.error, self.ended = error, True

    @cached_property
    def _reply(self) -> Reply:
        message, error = assemble(self.deltas), self.error or self.output.fault()
        return Reply(
            text=message.content,
            token_ids=self.output.tokens,
            finish_reason=self.output.reason if self.output.reason and not error else "error",
            prompt_token_ids=list(self.request.prompt),
            logprobs=self.logprobs,
            prompt_logprobs=self.prompt_logprobs,
            reasoning=message.reasoning,
            tool_calls=message.tool_calls,
            error=error,
        )


@dataclass
class SkillDraft:
    """A skill's result in the making."""

    request: Request
    reader: Reader
    reply: Json | None = None

    def add(self, token: int, logprobs: Logprobs | None) -> bool:
        self.reader.add(token)
        return False

    def finish(self, reason: Reason, error: str | None = None) -> None:
        self.reader.finish()
        self.reply = {"error": error} if reason == "error" else self.reader.result()


AnyDraft = Draft | SkillDraft
