"""From a call to checked prompts. Only small ones are read on the event loop, which is sending other streams."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from deployments.messages import Call, Conversation, Prompt, Skill, Text
from deployments.replica.pixels import Pixels
from deployments.replica.scores import offsets
from engine.constraints.limits import check_size
from engine.errors import DegasError, RequestError, context_exceeded
from engine.frontend import prompts as prompter
from engine.frontend.skills.catalogue import prepare_skill
from engine.frontend.skills.reader import Reader
from engine.protocol.request import Grammar, ImageInput, SamplingParams
from engine.protocol.results import EngineInfo
from engine.text.conversation import IMAGE_PARTS
from engine.text.length import most_characters
from engine.text.reply import ReplyFormat
from engine.text.tokenizer import Tokenizer

IMAGE_WAIT_SECONDS = 60  # for a thread and for room in the arena

_SMALL = 2000  # characters or tokens: under a millisecond of work
_PROMPTS_A_TURN = 16  # so that a long list takes turns with other calls, and stops when its client leaves
_IMAGE_THREADS = min(8, max(2, (os.cpu_count() or 1) // 4))


class NoRoomError(DegasError):
    """The request is valid, but cannot be taken now."""


class Echo(NamedTuple):
    text: str
    offsets: list[int]  # of each token in the text


@dataclass(frozen=True)
class Prepared:
    tokens: list[int]
    params: SamplingParams  # resolved
    format: ReplyFormat | None
    continues: Sequence[int]
    echo: Echo | None
    generates: bool  # if not, the engine still samples one token, which is dropped
    visuals: Sequence[ImageInput] = ()
    regions: Literal["point", "detect", "free"] | None = None
    reader: Callable[[], Reader] | None = None  # a skill's


class Prompts:
    def __init__(self, tokenizer: Tokenizer, info: EngineInfo, pixels: Pixels | None) -> None:
        self._tokenizer, self._info, self._pixels = tokenizer, info, pixels
        self._prompter = prompter.Prompter(tokenizer, info)
        # Apart, so that images and bulk tokenizing never hold up a prompt.
        self._readers = ThreadPoolExecutor(2, "prompts")
        self._viewers = ThreadPoolExecutor(_IMAGE_THREADS, "images")
        self._clerk = ThreadPoolExecutor(1, "tokens")  # for /tokenize and /detokenize
        self._outside_arena = asyncio.Semaphore(2 * _IMAGE_THREADS)  # calls whose crops are not stored yet
        self._most_characters = most_characters(info.max_model_len)

    async def prepare(self, call: Call) -> list[Prepared]:
        """Raises RequestError or NoRoomError. The caller must `release` the result."""
        if _has_images(call.prompts[0]):
            return [await self._prepare_images(call)]
        if len(call.prompts) + len(call.params.allowed_token_ids or ()) < 16 and _fits(call.prompts, _SMALL):
            return self._prepare(call)
        prepared: list[Prepared] = []
        for at in range(0, len(call.prompts), _PROMPTS_A_TURN):
            part = replace(call, prompts=call.prompts[at : at + _PROMPTS_A_TURN])
            prepared += await asyncio.get_running_loop().run_in_executor(self._readers, self._prepare, part)
        return prepared

    def release(self, prepared: Sequence[Prepared]) -> None:
        for each in prepared:
            if self._pixels and each.visuals:
                self._pixels.release(each.visuals)

    async def tokenize(self, prompt: Prompt) -> list[int]:
        pool = self._viewers if _has_images(prompt) else self._clerk
        return (await asyncio.get_running_loop().run_in_executor(pool, self._encode, prompt, None)).tokens

    async def detokenize(self, tokens: list[int]) -> str:
        def decode() -> str:
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._info.vocab:
                raise RequestError(f"tokens must be ids from 0 to {self._info.vocab - 1:,}", "tokens")
            return self._tokenizer.decode(tokens)

        return await asyncio.get_running_loop().run_in_executor(self._clerk, decode)

    async def _prepare_images(self, call: Call) -> Prepared:
        try:
            async with asyncio.timeout(IMAGE_WAIT_SECONDS), self._outside_arena:
                (prepared,) = await asyncio.get_running_loop().run_in_executor(self._viewers, self._prepare, call)
                if not self._pixels:
                    return prepared
                return replace(prepared, visuals=await self._pixels.store(prepared.visuals))
        except TimeoutError:
            full = f"earlier images left no room for this request's within {IMAGE_WAIT_SECONDS:g} seconds"
            raise NoRoomError(f"{full}; send it again later") from None

    def _prepare(self, call: Call) -> list[Prepared]:
        if isinstance(skill := call.prompts[0], Skill):
            request, reader = prepare_skill(self._prompter, skill.arguments, cache_salt=call.cache_salt)
            tokens, regions = list(request.prompt), request.regions
            return [Prepared(tokens, request.params, None, (), None, True, request.visuals, regions, reader)]
        prepared = []
        generates = call.params.max_tokens != 0
        params = call.params if generates else replace(call.params, max_tokens=1)
        for prompt in call.prompts:
            encoded = self._encode(prompt, params.grammar)
            if encoded.grammar:  # the engine finds its other faults
                check_size(encoded.grammar)
            request = self._prompter.request(encoded, params, cache_salt=call.cache_salt)
            tokens, format = encoded.tokens, encoded.format if isinstance(prompt, Conversation) else None
            echo = self._echo(prompt, tokens) if call.echo else None
            prepared.append(
                Prepared(tokens, request.params, format, encoded.continues, echo, generates, request.visuals)
            )
        return prepared

    def _encode(self, prompt: Prompt, grammar: Grammar | None) -> prompter.Prompt:
        if isinstance(prompt, list):
            return prompter.Prompt(prompt, grammar, ReplyFormat(), prompt)
        # Tokenizing takes a hundred times the text's size in memory.
        if not _fits([_without_images(prompt)], self._most_characters):
            complaint = f"prompt has over {self._most_characters} characters; shorten it"
            raise context_exceeded(self._info.max_model_len, complaint, "prompt")
        if isinstance(prompt, Text):
            tokens = self._tokenizer.encode(prompt.text, add_special_tokens=prompt.add_special_tokens)
            return prompter.Prompt(tokens, grammar, ReplyFormat(), tokens)
        assert isinstance(prompt, Conversation)
        return self._prompter.chat(
            prompt.messages,
            tools=prompt.tools,
            tool_choice=prompt.tool_choice,
            parallel_tool_calls=prompt.parallel_tool_calls,
            grammar=grammar,
            chat_template_kwargs=prompt.template_kwargs,
            add_generation_prompt=prompt.add_generation_prompt,
            continue_final_message=prompt.continue_final_message,
        )

    def _echo(self, prompt: Prompt, tokens: list[int]) -> Echo:
        spelled = self._tokenizer.decode(tokens)
        text = prompt.text if isinstance(prompt, Text) else spelled
        # A start token that the tokenizer added takes no room in the text that the caller sent.
        pieces = map(self._tokenizer.token_bytes if text == spelled else self._tokenizer.shown_bytes, tokens)
        return Echo(text, offsets(pieces, len(text)))


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def _has_images(prompt: Prompt) -> bool:
    if isinstance(prompt, Conversation):
        contents = (message.get("content") for message in prompt.messages)
        return any(isinstance(content, list) and any(map(_is_image, content)) for content in contents)
    return isinstance(prompt, Skill) and prompt.arguments.get("image_url") is not None


def _without_images(prompt: Prompt) -> Prompt:
    if not isinstance(prompt, Conversation) or not _has_images(prompt):
        return prompt
    messages = [
        message | {"content": [part for part in content if not _is_image(part)]}
        if isinstance(content := message.get("content"), list)
        else message
        for message in prompt.messages
    ]
    return replace(prompt, messages=messages)


def _fits(prompts: Sequence[Prompt], most: int) -> bool:
    """Whether they hold at most `most` characters and items. It looks no further than that."""
    pending: list[Any] = list(prompts)
    while pending and most >= 0:
        value = pending.pop()
        if isinstance(value, Text | Conversation | Skill):
            value = list(vars(value).values())
        if isinstance(value, str | list | dict):
            most -= len(value)
            if most >= 0 and not isinstance(value, str):
                pending += [*value, *value.values()] if isinstance(value, dict) else value
    return most >= 0
