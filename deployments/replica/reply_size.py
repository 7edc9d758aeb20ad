"""Refuses a call whose reply is sure to be too large, before the engine does any of its work."""

from collections.abc import Sequence

from engine.errors import RequestError
from engine.frontend.call import Call
from engine.frontend.input import Choice
from engine.protocol.request import Request

MAX_REPLY_LOGPROBS = 3_000_000
MAX_ECHOED_CHARACTERS = 64_000_000


def check_reply_size(call: Call, choices: Sequence[Choice]) -> None:
    """A reply may end long before max_tokens, so that alone is no reason. The gateway bounds what does come."""
    characters = sum(len(output.echo.text) for _, output in choices if output.echo)
    if characters > MAX_ECHOED_CHARACTERS:
        fault = f"echo {characters:,} characters but may echo {MAX_ECHOED_CHARACTERS:,}"
        raise RequestError(f"the reply would {fault}; lower n, or split the request", "echo", "reply_too_large")
    if (top := call.params.logprobs) is None:
        return
    tokens = sum(_sure_tokens(call, request) for request, _ in choices)
    if (logprobs := tokens * (1 + top)) > MAX_REPLY_LOGPROBS:
        fault = f"{logprobs:,} logprobs ({1 + top} for each of {tokens:,} tokens) but may have {MAX_REPLY_LOGPROBS:,}"
        advice = "ask for fewer logprobs or choices, or split the request"
        raise RequestError(f"the reply would have {fault}; {advice}", "logprobs", "reply_too_large")


def _sure_tokens(call: Call, request: Request) -> int:
    endless = call.params.ignore_eos and not (call.params.stop or call.params.stop_token_ids)
    generated = request.params.max_tokens if endless else request.params.min_tokens
    return (len(request.prompt) if call.echo else 0) + (generated or 0)
