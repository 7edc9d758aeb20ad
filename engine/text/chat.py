"""From a conversation to a prompt, with the grammar and the parser that its replies need."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from engine.errors import RequestError
from engine.protocol.request import Grammar
from engine.text.conversation import ImagePart, read_messages
from engine.text.fitting import fit
from engine.text.length import Allowance
from engine.text.reply import THINK_CLOSE, THINK_OPEN, ReplyFormat, Thinking
from engine.text.template import ChatTemplate, Json
from engine.text.tokenizer import Tokenizer, whole
from engine.text.tools import arguments_schema, chosen_tools, read_tools

_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_DEEPEST = 100


@dataclass(frozen=True)
class Prompt:
    """Its tokens are final, though of its images only the headers have been read."""

    tokens: list[int]
    grammar: Grammar | None  # for SamplingParams, in place of the one given; it has not been compiled yet
    format: ReplyFormat  # for the OutputProcessor, as is the next
    continues: Sequence[int]
    images: Sequence[ImagePart] = ()  # each with a SourceImage as its source
    positions: Sequence[int] = ()  # of the runs of tokens that the images will become
    bans: Mapping[int, float] = field(default_factory=dict)  # as logit_bias
    regions: Literal["point", "detect", "free"] | None = None


def prepare_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool = True,
    grammar: Grammar | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    show_images: Callable[[str, Sequence[ImagePart]], str] | None = None,
    context: int = 0,
) -> Prompt:
    """Takes OpenAI's shapes as plain dicts and lists, and checks them. Raises RequestError. Thread-safe.

    `grammar` is the format wanted of the content. `continue_final_message` overrides `add_generation_prompt`.
    Whatever the caller wrote stays text: only the template's own special tokens become control tokens.
    With `show_images`, the template gets each content as a list of parts, and that function rewrites its text.
    A model's `context` raises the bound on the prompt's characters.
    """
    template, variables = tokenizer.template, dict(chat_template_kwargs or {})
    for name in _RESERVED:
        if name in variables:
            raise RequestError(f"{name} is a field of the request, not of chat_template_kwargs", "chat_template_kwargs")
    images: list[ImagePart] = []
    slot = str(secrets.randbits(96))  # holds an image's place while contents are strings

    def take_image(image: ImagePart) -> str:
        images.append(image)
        return slot

    def for_template(turns: list[Json]) -> list[Json]:
        return [turn | {"content": _parts(turn["content"], slot)} for turn in turns] if show_images else turns

    conversation = read_messages(messages, take_image, "") if show_images else read_messages(messages)
    conversation, offered, variables = _as_json([conversation, read_tools(tools), variables], Allowance(context))
    functions, choice = chosen_tools(offered, tool_choice)
    variables = _escaped(variables, tokenizer.escape)
    variables["add_generation_prompt"] = add_generation_prompt and not continue_final_message
    conversation, shown, style = fit(
        template,
        conversation,
        offered if functions else [],
        lambda turns, listed: template.render(for_template(turns), listed, variables, context),
    )
    begun = conversation[-1]["content"] if continue_final_message else None

    conversation, shown = _escaped([for_template(conversation), shown], tokenizer.escape)
    if continue_final_message:
        text = _render_unfinished(template, conversation, shown, variables, context)
    else:
        text = template.render(conversation, shown, variables, context)
    if show_images:
        text = show_images(text, images)
    tokens = tokenizer.encode(text, add_special_tokens=False)  # a template writes its own BOS

    forced = choice in ("required", "named")
    format = ReplyFormat(
        thinking=_thinking(template.source(bool(shown)), text, begun),
        style=style,
        functions=frozenset(function["name"] for function in functions),
        constrained=forced,
        parallel=parallel_tool_calls and choice != "named",
        answer=None if forced else grammar,
        schemas=tuple((each["name"], arguments_schema(each)) for each in functions) if forced or grammar else (),
    )
    if grammar or forced:
        from engine.text.lark import reply_grammar  # all else works where llguidance is not installed

        grammar = reply_grammar(format, functions, grammar, tokenizer.added_tokens)
    return Prompt(tokens, grammar, format, tokens if begun else ())


def _parts(content: str, slot: str) -> list[Json]:
    parts: list[Json] = []
    for text in content.split(slot):
        parts += [{"type": "image"}, {"type": "text", "text": text}] if text else [{"type": "image"}]
    return parts[1:] or [{"type": "text", "text": ""}]


def _render_unfinished(
    template: ChatTemplate, messages: list[Json], tools: list[Json], variables: Json, context: int
) -> str:
    """The prompt up to the end of the last message's text, without whatever closes its turn."""
    *earlier, last = messages
    end = str(secrets.randbits(96))
    ending = f"{end} " if isinstance(last["content"], str) else [{"type": "text", "text": f"{end} "}]
    text = template.render([*earlier, last | {"content": last["content"] + ending}], tools, variables, context)
    before, found, after = text.rpartition(end)
    if not found:
        raise RequestError("the chat template drops the last message's text", "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()  # the template trims its messages


def _thinking(source: str, prompt: str, begun: str | None) -> Thinking:
    if THINK_OPEN not in source and THINK_CLOSE not in source:
        return "never"
    if begun:
        return "begun" if begun.rfind(THINK_OPEN) > begun.rfind(THINK_CLOSE) else "never"
    end = prompt.rstrip()
    return "begun" if end.endswith(THINK_OPEN) else "never" if end.endswith(THINK_CLOSE) else "optional"


def _as_json(value: Any, allowance: Allowance, depth: int = 0) -> Any:
    """A copy for the template, in JSON's types: the sandbox cannot know which methods of other objects are safe."""
    if depth > _DEEPEST:
        raise RequestError(f"the messages or tools are nested more than {_DEEPEST} levels deep; flatten them")
    if hasattr(value, "tolist"):  # numpy's numbers and arrays
        value = value.tolist()
    if isinstance(value, str):
        allowance.spend(len(value))
        return whole(value)
    if isinstance(value, dict | list | tuple):
        allowance.spend(len(value) * depth)  # some templates indent their JSON
        inner = partial(_as_json, allowance=allowance, depth=depth + 1)
        if isinstance(value, dict):
            return {inner(key): inner(each) for key, each in value.items()}
        return list(map(inner, value))
    if isinstance(value, int):
        allowance.spend(value.bit_length() // 3)
    elif value is not None and not isinstance(value, float):
        raise RequestError(f"the messages or tools hold a {type(value).__name__}, but may hold only JSON's types")
    return value


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, dict):
        return {_escaped(key, escape): _escaped(each, escape) for key, each in value.items()}
    return [_escaped(each, escape) for each in value] if isinstance(value, list | tuple) else value
