"""A replica's output in the shapes of the OpenAI API, whole or as chunks."""

import secrets
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from deployments.api.openai.generation import StreamOptions
from deployments.messages import Accepted, Delta, Output, Scored, ToolDelta, Usage

Json = dict[str, Any]


class Reply:
    prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, request_id: str, model: str, accepted: Accepted, options: StreamOptions) -> None:
        self._options = options
        self._prompt_tokens, self._completion_tokens = accepted.prompt_tokens, 0
        self._begun = 0  # choices
        self._head: Json = {
            "id": f"{self.prefix}-{request_id}",
            "object": self.chunk_kind,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": accepted.fingerprint,
        }
        if accepted.simulated:
            self._head["simulated"] = True
        if options.include_usage:
            self._head["usage"] = None

    def whole(self, output: Output) -> Json:
        assert output.usage
        choices = [self.choice(delta) for delta in sorted(output.deltas, key=lambda delta: delta.choice)]
        return self._head | {"choices": choices} | self.envelope(output.usage)

    def envelope(self, usage: Usage) -> Json:
        """All of a whole reply but its choices."""
        return self._head | {"object": self.whole_kind, "usage": _usage(usage), "timings": _timings(usage)}

    def chunks(self, output: Output) -> list[Json]:
        chunks = []
        for delta in output.deltas:
            self._completion_tokens += len(delta.tokens)
            for choice in self._chunk_choices(delta):
                chunks.append({**self._head, "choices": [choice]})
                if self._options.continuous_usage_stats:
                    chunks[-1]["usage"] = _counts(self._prompt_tokens, self._completion_tokens)
        if output.usage:
            if self._options.include_usage:
                chunks.append({**self._head, "choices": [], "usage": _usage(output.usage)})
            chunks[-1]["timings"] = _timings(output.usage)
        return chunks

    def choice(self, delta: Delta) -> Json:
        raise NotImplementedError

    def logprobs(self, scores: list[Scored] | None) -> Json | None:
        """Each value is None, or a list with an item for each score."""
        raise NotImplementedError

    def _chunk_choices(self, delta: Delta) -> Iterator[Json]:
        yield self.choice(delta)


class CompletionReply(Reply):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def choice(self, delta: Delta) -> Json:
        logprobs = self.logprobs(delta.logprobs)
        return {"index": delta.choice, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish}

    def logprobs(self, scores: list[Scored] | None) -> Json | None:
        if scores is None:
            return None
        return {
            "tokens": [token_text(each.piece) for each in scores],
            "token_logprobs": [each.logprob for each in scores],
            "top_logprobs": [None if each.logprob is None else _top_by_text(each) for each in scores],
            "text_offset": [each.offset for each in scores],
        }


class ChatReply(Reply):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def choice(self, delta: Delta) -> Json:
        content = delta.text or (None if delta.tools else "")
        message = {"role": "assistant", "content": content, "refusal": None} | _reasoning(delta)
        if delta.tools:
            message["tool_calls"] = [_tool_call(each) for each in delta.tools]
        logprobs = self.logprobs(delta.logprobs)
        return {"index": delta.choice, "message": message, "logprobs": logprobs, "finish_reason": delta.finish}

    def logprobs(self, scores: list[Scored] | None) -> Json | None:
        if scores is None:
            return None
        content = [
            _entry(each.piece, each.logprob) | {"top_logprobs": [_entry(*top) for top in each.top]} for each in scores
        ]
        return {"content": content, "refusal": None}

    def _chunk_choices(self, delta: Delta) -> Iterator[Json]:
        index = delta.choice
        while self._begun <= index:  # OpenAI's client files choices in the order in which they begin
            opening = {"role": "assistant", "content": ""}
            yield {"index": self._begun, "delta": opening, "logprobs": None, "finish_reason": None}
            self._begun += 1
        change: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            change |= _reasoning(delta)
        if delta.tools:
            change["tool_calls"] = [{"index": each.number} | _tool_call(each) for each in delta.tools]
        if change or delta.logprobs:
            yield {"index": index, "delta": change, "logprobs": self.logprobs(delta.logprobs), "finish_reason": None}
        if delta.finish:
            yield {"index": index, "delta": {}, "logprobs": None, "finish_reason": delta.finish}


def token_text(piece: bytes) -> str:
    """A token that is not whole UTF-8 is spelled as OpenAI spells it, so that two such tokens stay apart."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _top_by_text(scored: Scored) -> Json:
    """The likeliest tokens, and the chosen one whether or not it is among them."""
    top: Json = {}
    for piece, logprob in [*scored.top, (scored.piece, scored.logprob)]:
        top.setdefault(token_text(piece), logprob)
    return top


def _entry(piece: bytes, logprob: float | None) -> Json:
    return {"token": token_text(piece), "logprob": logprob, "bytes": list(piece)}


def _reasoning(delta: Delta) -> Json:
    """Under both of the names that clients look for."""
    return {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning} if delta.reasoning else {}


def _tool_call(delta: ToolDelta) -> Json:
    if delta.name is None:
        return {"function": {"arguments": delta.arguments}}
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _usage(usage: Usage) -> Json:
    details = {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}
    return _counts(usage.prompt_tokens, usage.completion_tokens) | details


def _timings(usage: Usage) -> Json:
    seconds = {"queue_ms": usage.queue_seconds, "prefill_ms": usage.prefill_seconds, "decode_ms": usage.decode_seconds}
    return {name: round(value * 1000, 2) for name, value in seconds.items()}
