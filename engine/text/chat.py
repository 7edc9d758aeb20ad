"""From a conversation to a prompt, with the grammar and the parser that its replies need."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.errors import RequestError
from engine.request import Grammar
from engine.text.conversation import ImagePart, read_messages
from engine.text.length import Allowance
from engine.text.reply import THINK_CLOSE, THINK_OPEN, ReplyFormat, Thinking
from engine.text.template import ChatTemplate, Json
from engine.text.tokenizer import Tokenizer
from engine.text.tools import chosen_tools, fit_to_template, read_tools

_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_DEEPEST = 100


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    grammar: Grammar | None  # for SamplingParams, in place of the one given; it has not been compiled yet
    format: ReplyFormat  # `format.parser()` makes the parser for one reply
    continues: Sequence[int]  # for the Transcript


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
) -> ChatPrompt:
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

    conversation = read_messages(messages, take_image, "") if show_images else read_messages(messages)
    offered = read_tools(tools)
    functions, choice = chosen_tools(offered, tool_choice)
    _check_plain([conversation, offered, variables], Allowance(context))
    conversation, shown, style = fit_to_template(template, conversation, offered if functions else [])
    begun = conversation[-1]["content"] if continue_final_message else None
    if show_images:
        conversation = [message | {"content": _parts(message["content"], slot)} for message in conversation]

    conversation, shown, variables = _escaped([conversation, shown, variables], tokenizer.escape)
    if continue_final_message:
        text = _render_unfinished(template, conversation, shown, variables, context)
    else:
        text = template.render(
            conversation, shown, variables | {"add_generation_prompt": add_generation_prompt}, context
        )
    if show_images:
        text = show_images(text, images)
    tokens = tokenizer.encode(text, add_special_tokens=False)  # a template writes its own BOS

    format = ReplyFormat(
        thinking=_thinking(template.source(bool(shown)), text, begun),
        style=style,
        functions=frozenset(function["name"] for function in functions),
        constrained=choice in ("required", "named"),
        parallel=parallel_tool_calls and choice != "named",
    )
    if grammar or format.constrained:
        from engine.text.lark import reply_grammar  # all else works where llguidance is not installed

        grammar = reply_grammar(format, functions, grammar, tokenizer.added_tokens)
    return ChatPrompt(tokens, grammar, format, tokens if begun else ())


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


def _check_plain(value: Any, allowance: Allowance, depth: int = 0) -> None:
    """A template gets only JSON's types: the sandbox cannot know which methods of other objects are safe."""
    if depth > _DEEPEST:
        raise RequestError(f"the messages or tools are nested more than {_DEEPEST} levels deep; flatten them")
    if isinstance(value, str):
        allowance.spend(len(value))
    elif isinstance(value, dict | list | tuple):
        allowance.spend(len(value) * depth)  # some templates indent their JSON
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_plain(each, allowance, depth + 1)
    elif isinstance(value, int):
        allowance.spend(value.bit_length() // 3)
    elif value is not None and not isinstance(value, float):
        raise RequestError(f"the messages or tools hold a {type(value).__name__}, but may hold only JSON's types")


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, dict):
        return {_escaped(key, escape): _escaped(each, escape) for key, each in value.items()}
    return [_escaped(each, escape) for each in value] if isinstance(value, list | tuple) else value
