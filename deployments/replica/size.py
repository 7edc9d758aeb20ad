"""Refuses a call whose reply is sure to be too large, before the engine does any of its work."""

from collections.abc import Sequence

from deployments.messages import Call
from deployments.replica.prompts import Prepared
from engine.errors import RequestError

MAX_REPLY_LOGPROBS = 3_000_000
MAX_ECHOED_CHARACTERS = 64_000_000


def check_size(call: Call, prompts: Sequence[Prepared]) -> None:
    """A reply may end long before max_tokens, so that alone is no reason. The gateway bounds what does come."""
    characters = call.n * sum(len(prompt.echo.text) for prompt in prompts if prompt.echo)
    if characters > MAX_ECHOED_CHARACTERS:
        fault = f"echo {characters:,} characters but may echo {MAX_ECHOED_CHARACTERS:,}"
        raise RequestError(f"the reply would {fault}; lower n, or split the request", "echo", "reply_too_large")
    if (top := call.params.logprobs) is None:
        return
    tokens = call.n * sum(map(_sure_tokens, prompts))
    if (logprobs := tokens * (1 + top)) > MAX_REPLY_LOGPROBS:
        fault = f"{logprobs:,} logprobs ({1 + top} for each of {tokens:,} tokens) but may have {MAX_REPLY_LOGPROBS:,}"
        advice = "ask for fewer logprobs or choices, or split the request"
        raise RequestError(f"the reply would have {fault}; {advice}", "logprobs", "reply_too_large")


def _sure_tokens(prompt: Prepared) -> int:
    params = prompt.params
    endless = params.ignore_eos and not (params.stop or params.stop_token_ids)
    generated = params.max_tokens if endless else params.min_tokens
    return (len(prompt.tokens) if prompt.echo else 0) + (generated or 0)
