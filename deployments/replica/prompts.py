"""From a call to checked prompts. Only small ones are read on the event loop, which is sending other streams."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from deployments.calls import Call, Conversation, Prompt, Text
from deployments.replica.scores import offsets
from engine.constraints.grammar import GrammarCompiler
from engine.errors import RequestError
from engine.messages import EngineInfo
from engine.request import Grammar, Request, SamplingParams, resolve
from engine.text.chat import prepare_chat
from engine.text.reply import ReplyFormat
from engine.text.tokenizer import Tokenizer

_SMALL = 2000  # characters or tokens: under a millisecond of work


class Encoded(NamedTuple):
    tokens: list[int]
    grammar: Grammar | None
    format: ReplyFormat | None  # of a chat's reply
    continues: Sequence[int]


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


class Prompts:
    def __init__(self, tokenizer: Tokenizer, info: EngineInfo) -> None:
        self._tokenizer, self._info = tokenizer, info
        self._grammars = GrammarCompiler(tokenizer.path, info.vocab, info.end_tokens)
        # Apart, so that slow grammars never hold up a prompt.
        self._readers, self._checkers = ThreadPoolExecutor(2, "prompts"), ThreadPoolExecutor(4, "grammars")
        self._most_characters = max(2**20, 32 * info.max_model_len)

    async def prepare(self, call: Call) -> list[Prepared]:
        """Raises RequestError."""
        loop = asyncio.get_running_loop()
        if len(call.prompts) + len(call.params.allowed_token_ids or ()) < 16 and _fits(call.prompts, _SMALL):
            prepared = self._prepare(call)
        else:
            prepared = await loop.run_in_executor(self._readers, self._prepare, call)
        for grammar in {each.params.grammar for each in prepared if each.params.grammar}:
            await loop.run_in_executor(self._checkers, self._grammars.check, grammar)
        return prepared

    async def tokenize(self, prompt: Prompt) -> list[int]:
        return (await asyncio.get_running_loop().run_in_executor(self._readers, self._encode, prompt, None)).tokens

    async def detokenize(self, tokens: list[int]) -> str:
        def decode() -> str:
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._info.vocab:
                raise RequestError(f"tokens must be ids from 0 to {self._info.vocab - 1:,}", "tokens")
            return self._tokenizer.decode(tokens)

        return await asyncio.get_running_loop().run_in_executor(self._readers, decode)

    def _prepare(self, call: Call) -> list[Prepared]:
        prepared = []
        generates = call.params.max_tokens != 0
        params = call.params if generates else replace(call.params, max_tokens=1)
        for prompt in call.prompts:
            tokens, grammar, format, continues = self._encode(prompt, params.grammar)
            request = resolve(Request(0, tokens, replace(params, grammar=grammar)), self._info)
            echo = self._echo(prompt, tokens) if call.echo else None
            prepared.append(Prepared(tokens, request.params, format, continues, echo, generates))
        return prepared

    def _encode(self, prompt: Prompt, grammar: Grammar | None) -> Encoded:
        if isinstance(prompt, list):
            return Encoded(prompt, grammar, None, prompt)
        # Tokenizing takes a hundred times the text's size in memory.
        if not _fits([prompt], self._most_characters):
            raise RequestError(
                f"prompt has over {self._most_characters:,} characters but the model's context is "
                f"{self._info.max_model_len:,} tokens; shorten it",
                "prompt",
            )
        if isinstance(prompt, Text):
            tokens = self._tokenizer.encode(prompt.text, add_special_tokens=prompt.add_special_tokens)
            return Encoded(tokens, grammar, None, tokens)
        chat = prepare_chat(
            self._tokenizer,
            prompt.messages,
            tools=prompt.tools,
            tool_choice=prompt.tool_choice,
            parallel_tool_calls=prompt.parallel_tool_calls,
            grammar=grammar,
            chat_template_kwargs=prompt.template_kwargs,
            add_generation_prompt=prompt.add_generation_prompt,
            continue_final_message=prompt.continue_final_message,
        )
        return Encoded(chat.tokens, chat.grammar, chat.format, chat.continues)

    def _echo(self, prompt: Prompt, tokens: list[int]) -> Echo:
        spelled = self._tokenizer.decode(tokens)
        text = prompt.text if isinstance(prompt, Text) else spelled
        # A start token that the tokenizer added takes no room in the text that the caller sent.
        pieces = map(self._tokenizer.token_bytes if text == spelled else self._tokenizer.shown_bytes, tokens)
        return Echo(text, offsets(pieces, len(text)))


def _fits(prompts: Sequence[Prompt], most: int) -> bool:
    """Whether they hold at most `most` characters and items. It looks no further than that."""
    pending: list[Any] = list(prompts)
    while pending and most >= 0:
        value = pending.pop()
        if isinstance(value, Text | Conversation):
            value = list(vars(value).values())
        if isinstance(value, str | list | dict):
            most -= len(value)
            if most >= 0 and not isinstance(value, str):
                pending += value.values() if isinstance(value, dict) else value
    return most >= 0
