"""From a call to the engine's requests. Whatever can be refused without a grammar's compiler is refused here."""

import hashlib
import itertools
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from engine.constraints.limits import check_size
from engine.errors import RequestError
from engine.frontend.call import Call, Conversation, RawPrompt, Skill, Text, text_size
from engine.frontend.output import OutputProcessor, SkillOutput, TextOutput
from engine.frontend.prompts import Prompt, Prompter
from engine.frontend.reply_text import ReplyText, engine_params
from engine.frontend.scores import echo_of
from engine.frontend.skills.catalogue import prepare_skill
from engine.protocol.request import Grammar, Request
from engine.protocol.results import EngineInfo
from engine.text.length import Allowance, most_characters
from engine.text.reply import ReplyFormat
from engine.text.tokenizer import Tokenizer

Processed = tuple[Request, OutputProcessor]  # one choice: what the engine runs, and what reads its tokens
_MakeOutput = Callable[[int], OutputProcessor]  # from the choice's number


class InputProcessor:
    """One for each engine, whose requests it numbers. Thread-safe. Its methods raise RequestError."""

    def __init__(self, tokenizer: Tokenizer, info: EngineInfo) -> None:
        self.tokenizer, self._info = tokenizer, info
        self._prompter = Prompter(tokenizer, info)
        self._ids = itertools.count()

    def process(self, call: Call) -> Iterator[Processed]:
        """The call's choices in order. A prompt is read only when its first choice is asked for, which may be slow."""
        group = next(self._ids)
        for number, prompt in enumerate(call.prompts):
            request, make_output = self._skill(call, prompt) if isinstance(prompt, Skill) else self._text(call, prompt)
            # The choices share one array, which the garbage collector does not have to walk.
            request = replace(request, prompt=array("i", request.prompt), group=group if call.choices > 1 else None)
            for index in range(number * call.params.n, (number + 1) * call.params.n):
                yield self._choice(call, index, request, make_output(index))

    def tokenize(self, prompt: RawPrompt) -> list[int]:
        return self._encode(prompt, None).tokens

    def detokenize(self, tokens: list[int]) -> str:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._info.vocab:
            raise RequestError(f"tokens must be ids from 0 to {self._info.vocab - 1:,}", "tokens")
        return self.tokenizer.decode(tokens)

    def _skill(self, call: Call, skill: Skill) -> tuple[Request, _MakeOutput]:
        request, make_reader = prepare_skill(self._prompter, skill.arguments, cache_salt=call.cache_salt)
        return request, lambda index: SkillOutput(index, make_reader(), call.stream)

    def _text(self, call: Call, raw: RawPrompt) -> tuple[Request, _MakeOutput]:
        generates = not (call.echo and call.params.max_tokens == 0)
        params = call.params if generates else replace(call.params, max_tokens=1)  # that token is dropped
        prompt = self._encode(raw, params.grammar)
        request = self._prompter.request(prompt, params, cache_salt=call.cache_salt)
        params = request.params
        if params.grammar:  # the engine finds its other faults
            check_size(params.grammar)
        format = prompt.format if isinstance(raw, Conversation) else None
        make_text = partial(ReplyText, self.tokenizer, params, self._info.end_tokens, prompt.continues, format)
        echo = (
            echo_of(self.tokenizer, prompt.tokens, raw.text if isinstance(raw, Text) else None) if call.echo else None
        )
        request = replace(request, params=engine_params(params, format))
        return request, lambda index: TextOutput(index, make_text(), echo, generates)

    def _encode(self, raw: RawPrompt, grammar: Grammar | None) -> Prompt:
        if isinstance(raw, list):
            return Prompt(raw, grammar, ReplyFormat(), raw)
        context = self._info.max_model_len
        Allowance(context).spend(text_size([raw], most_characters(context)))
        if isinstance(raw, Text):
            tokens = self.tokenizer.encode(raw.text, add_special_tokens=raw.add_special_tokens)
            return Prompt(tokens, grammar, ReplyFormat(), tokens)
        return self._prompter.chat(**vars(raw), grammar=grammar)

    def _choice(self, call: Call, index: int, request: Request, output: OutputProcessor) -> Processed:
        params = request.params
        if index or params.n > 1:
            params = replace(params, n=1, seed=_seed(params.seed, index) if index else params.seed)
        if call.progress and (progress := call.progress.get(index)) and not progress.finished:
            output.replay(progress)
            params = replace(params, prompt_logprobs=False)  # they left no later than the first token
            request = replace(request, resumed=progress.tokens)
        return replace(request, id=next(self._ids), params=params), output


def _seed(seed: int | None, index: int) -> int:
    """Hashed, since with `seed + index` the second choice would be the first of a request with the next seed."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest(), "big") >> 1
