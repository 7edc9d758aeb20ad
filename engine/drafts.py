"""Gathers a request's tokens into the reply that the Python API gives."""

from dataclasses import dataclass, field
from typing import Literal

from engine.messages import Logprobs, Reason
from engine.request import Request
from engine.skills.reader import Json, Reader
from engine.text.reply import Delta, ReplyParser, ToolCall, assemble
from engine.text.transcript import Transcript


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
    transcript: Transcript
    parser: ReplyParser
    deltas: list[Delta] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    reply: Reply | None = None

    def add(self, token: int, logprobs: Logprobs | None) -> bool:
        """Whether the text has ended the reply, which the engine does not know."""
        if logprobs:
            self.logprobs.append(logprobs)
        if text := self.transcript.add(token):
            self.deltas += self.parser.feed(text)
        return bool(self.transcript.reason or self.parser.done)

    def finish(self, reason: Reason, error: str | None = None) -> None:
        self.deltas += self.parser.finish(self.transcript.finish(reason))
        message, reason = assemble(self.deltas), self.transcript.reason or reason
        self.reply = Reply(
            text=message.content,
            token_ids=self.transcript.tokens,
            finish_reason="tool_calls" if message.tool_calls and reason == "stop" else reason,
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
