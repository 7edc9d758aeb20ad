"""Moondream 2's prompts, which are lists of token ids. It has no chat template, so a chat becomes one query."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine.errors import RequestError
from engine.protocol.automata import coordinate_token, size_token
from engine.text.conversation import ImagePart, read_messages
from engine.text.tokenizer import Tokenizer
from engine.text.tools import chosen_tools, read_tools

START = END = 0
ANSWER, THINK, SIZE, GROUND, GROUND_END = 3, 4, 6, 7, 9
QUERY = (1, 15381, 2)
BANS = {ANSWER: -100.0}  # as logit_bias, inside an answer


def opening(image_tokens: int) -> list[int]:
    """The image lies at position 1. Its places hold a token that is never read."""
    return [START] * (1 + image_tokens)


def words(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(tokenizer.escape(text), add_special_tokens=False)


def references(spatial_refs: Sequence[Sequence[float]]) -> list[int]:
    """A point is its x and y. A box is its centre, and then its size."""
    tokens = []
    for ref in spatial_refs:
        left, top, right, bottom = (*ref, *ref)[:4]
        tokens += [coordinate_token((left + right) / 2), coordinate_token((top + bottom) / 2)]
        if len(ref) == 4:
            tokens.append(size_token(right - left, bottom - top))
    return tokens


def query(tokenizer: Tokenizer, question: str, spatial_refs: Sequence[Sequence[float]] = ()) -> list[int]:
    """What follows the opening. One more ANSWER asks for the answer, or THINK for reasoning first."""
    return [*QUERY, *references(spatial_refs), *words(tokenizer, question), ANSWER]


def chat_as_query(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool = True,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
) -> tuple[list[int], ImagePart | None]:
    """What follows the opening, and the conversation's image. The options are those of `prepare_chat`."""
    if chosen_tools(read_tools(tools), tool_choice)[0]:
        raise RequestError("this model cannot call tools; leave them out, or ask for a response_format", "tools")
    images: list[ImagePart] = []
    turns = read_messages(messages, images.append)
    if len(images) > 1:
        raise RequestError(f"there are {len(images):,} images but this model takes one in a conversation", "messages")
    begun = turns.pop()["content"] if continue_final_message else ""
    spoken = [turn for turn in turns if turn["content"]]
    several = sum(turn["role"] != "system" for turn in spoken) > 1
    lines = [
        f"{turn['role'].capitalize()}: {turn['content']}" if several and turn["role"] != "system" else turn["content"]
        for turn in spoken
    ]
    tokens = query(tokenizer, "\n".join(lines))
    if add_generation_prompt or continue_final_message:
        tokens += [ANSWER, *words(tokenizer, begun)]
    return tokens, images[0] if images else None
