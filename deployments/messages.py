"""What crosses between a gateway and a replica: one Call for each HTTP request, and the messages that answer it.

The answer is Accepted and then Outputs, the last of which has the usage. A Failure or a Lost may end it at any point.
"""

from collections.abc import Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from engine.protocol.request import SamplingParams


@dataclass(frozen=True)
class Text:
    text: str
    add_special_tokens: bool = True


@dataclass(frozen=True)
class Conversation:
    """In OpenAI's shapes, as the client sent them. engine.text checks them, on the replica."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Skill:
    arguments: dict[str, Any]  # for engine.frontend.skills.catalogue.prepare_skill


Prompt = Text | Conversation | Skill | list[int]


@dataclass(slots=True)
class Progress:
    """What a gateway has received of one choice. From this, another replica goes on where the last one was."""

    tokens: MutableSequence[int]
    cached_tokens: int
    held: Sequence["Scored"] = ()
    finished: bool = False


@dataclass(frozen=True)
class Call:
    prompts: Sequence[Prompt]
    params: SamplingParams  # max_tokens may be 0 here: the prompt is run, and nothing is generated
    n: int = 1  # choices for each prompt
    stream: bool = False
    echo: bool = False
    cache_salt: str = ""  # from a gateway, it stands for the client too
    progress: Mapping[int, Progress] | None = None  # by choice; None unless a replica died with this call


class Accepted(NamedTuple):
    """The call is valid and in the engine's queue."""

    fingerprint: str
    simulated: bool
    prompt_tokens: int
    replica: str = ""


class Lost(NamedTuple):
    """This replica's engine is gone, so the call must go to another."""

    replica: str
    cause: str


class Failure(NamedTuple):
    status: int
    message: str
    field: str | None = None
    code: str | None = None


class Scored(NamedTuple):
    piece: bytes
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[bytes, float]]
    offset: int  # of its first character, in the choice's text


class ToolDelta(NamedTuple):
    number: int
    name: str | None  # in the first delta of each call only
    arguments: str


class Delta(NamedTuple):
    """What one choice has gained. Unless the call is streamed or its reply is large, that is all of it."""

    choice: int
    tokens: list[int]
    text: str
    reasoning: str
    tools: list[ToolDelta]
    logprobs: list[Scored] | None
    finish: str | None
    cached_tokens: int = 0
    held: Sequence[Scored] = ()  # logprobs not yet due, which no other replica could compute again
    frames: Sequence[dict[str, Any]] = ()  # a skill's; unless it is streamed, its result alone


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float


class Output(NamedTuple):
    deltas: list[Delta]
    usage: Usage | None
