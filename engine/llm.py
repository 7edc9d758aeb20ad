"""The Python API: a model in this process, without Ray or a server."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from engine.checkpoint.hub import Progress, quiet
from engine.config import EngineConfig
from engine.core.startup import start
from engine.core.vetting import vet
from engine.drafts import AnyDraft, Draft, Reply, SkillDraft
from engine.driver import Driver
from engine.errors import INVALID_REPLY, RequestError
from engine.frontend import prompts as prompter
from engine.frontend.output import OutputProcessor, engine_params
from engine.frontend.plain import plain, plain_params
from engine.frontend.skills.catalogue import prepare_skill
from engine.protocol.request import SamplingParams
from engine.text.length import Allowance
from engine.text.reply import ReplyFormat

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Loads `model`, a name on the hub or a folder. `settings` are EngineConfig's fields. Raises DegasError.

    The engine runs only inside calls to this object and its streams. Threads may share it.
    """

    def __init__(self, model: str | os.PathLike[str], *, progress: Progress = quiet, **settings: Any) -> None:
        vetted = vet(EngineConfig(os.fspath(model), **settings), progress)
        self._tokenizer = vetted.tokenizer
        self._driver = Driver(start(vetted.download(progress), progress))
        self._close = weakref.finalize(self, self._driver.close)
        self.info = self._driver.info
        self._prompter = prompter.Prompter(self._tokenizer, self.info)

    def generate(self, prompts: str | Sequence[Prompt], params: Params = None) -> list[Reply]:
        """Continue each prompt, which is text or token ids. `params` is one for all, or one for each.

        If any prompt or setting is invalid, RequestError is raised before anything runs.
        """
        prompts = plain(prompts, 0)
        return self._batch([prompts] if isinstance(prompts, str) else prompts, params, self._completion)

    def chat(
        self, conversations: Conversation | Sequence[Conversation], params: Params = None, **options: Any
    ) -> list[Reply]:
        """Answer each conversation, a list of messages in OpenAI's shape. Otherwise like `generate`.

        `options` are tools, tool_choice, parallel_tool_calls, chat_template_kwargs, add_generation_prompt and
        continue_final_message. The url of an image_url part is a data URL, a file's bytes or a PIL image.
        """
        conversations = plain(conversations, 0)
        single = not isinstance(conversations, list | tuple) or any(isinstance(c, Mapping) for c in conversations)
        return self._batch([conversations] if single else conversations, params, partial(self._answer, **options))

    def skills(self, calls: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Run caption, query, point, detect or segment for each call, all in one batch.

        A call is the body of Moondream's route with `skill` added, such as {"skill": "point", "image_url": image,
        "object": "cat"}, and its result is the route's answer. The image is as in `chat`.
        """
        each = calls if isinstance(calls, list | tuple) else [calls]
        return self._run([partial(self._skill, call) for call in each])

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> "Stream":
        """Continue one prompt, piece by piece."""
        return Stream(self, self._completion(prompt, params))

    def stream_chat(self, messages: Conversation, params: SamplingParams | None = None, **options: Any) -> "Stream":
        """Answer one conversation, piece by piece. Thinking and tool calls are in the stream's `reply`."""
        return Stream(self, self._answer(messages, params, **options))

    def close(self) -> None:
        """Stop the engine and free its memory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _batch(self, inputs: Sequence[Any], params: Params, draft: Callable[..., Draft]) -> list[Reply]:
        params = plain(params, 0)
        each = params if isinstance(params, Sequence) else [params] * len(inputs)
        if len(each) != len(inputs):
            raise RequestError(f"there are {len(inputs):,} prompts but {len(each):,} params; give one, or one for each")
        return self._run([partial(draft, *pair) for pair in zip(inputs, each, strict=True)])

    def _run(self, makers: Sequence[Callable[[], AnyDraft]]) -> list[Any]:
        drafts = []
        for index, make in enumerate(makers):
            try:
                drafts.append(make())
                self._driver.check(drafts[-1])
            except RequestError as error:
                where = f"item {index} of the batch: " if len(makers) > 1 else ""
                raise RequestError(f"{where}{error}", error.field, error.code) from None
        for draft in drafts:  # so that a long batch shares the rows with other threads' calls
            draft.request = replace(draft.request, group=drafts[0].request.id)
        try:
            self._driver.add(drafts)
            for waited in drafts:
                while waited.reply is None:
                    self._driver.step()
        finally:
            self._driver.abort(drafts)
        return [each.reply for each in drafts]

    def _completion(self, prompt: Prompt, params: SamplingParams | None) -> Draft:
        prompt = plain(prompt, 0)
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            kind = type(prompt).__name__
            raise RequestError(f"a prompt is text or a list of token ids, not {kind}; a batch is a list of those")
        params = _or_default(params)
        if isinstance(prompt, str):
            Allowance(self.info.max_model_len).spend(len(prompt))
        tokens = self._tokenizer.encode(prompt) if isinstance(prompt, str) else plain(list(prompt), 1)
        return self._draft(prompter.Prompt(tokens, params.grammar, ReplyFormat(), tokens), params)

    def _answer(self, messages: Conversation, params: SamplingParams | None, **options: Any) -> Draft:
        params = _or_default(params)
        return self._draft(self._prompter.chat(plain(messages, 0), grammar=params.grammar, **options), params)

    def _skill(self, call: Any) -> SkillDraft:
        if isinstance(call, Mapping):
            call = {name: value if name == "image_url" else plain(value) for name, value in call.items()}
        request, reader = prepare_skill(self._prompter, call, id=next(self._driver.ids))
        return SkillDraft(request, reader())

    def _draft(self, prompt: prompter.Prompt, params: SamplingParams) -> Draft:
        request = self._prompter.request(prompt, params, id=next(self._driver.ids))
        output = OutputProcessor(self._tokenizer, request.params, self.info.end_tokens, prompt.continues, prompt.format)
        return Draft(replace(request, params=engine_params(request.params, prompt.format)), output)


def _or_default(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise RequestError(f"params must be a SamplingParams, not {type(params).__name__}")
    return plain_params(params) if params else SamplingParams()


class Stream(Iterator[str]):
    """The pieces of one reply's text. Closing or dropping it before its end aborts the request."""

    def __init__(self, llm: LLM, draft: Draft) -> None:
        self._llm = llm  # keeps the engine open
        self._driver, self._draft = llm._driver, draft
        self._read = 0
        self._closed = False
        self._driver.check(draft)
        self._driver.add([draft])

    @property
    def reply(self) -> Reply | None:
        """The whole reply, once it has ended."""
        return self._draft.reply

    def __next__(self) -> str:
        deltas = self._draft.deltas
        while not self._closed:
            reply = self.reply  # read first: another thread's step may add the last deltas, and then the reply
            if self._read < len(deltas):
                delta = deltas[self._read]
                self._read += 1
                if delta.kind == "content":
                    return delta.text
            elif reply:
                self._closed = True
                if reply.error:
                    raise RequestError(reply.error, code=None if self._draft.error else INVALID_REPLY)
            else:
                self._driver.step()
        raise StopIteration

    def close(self) -> None:
        self._closed = True
        self._driver.abort([self._draft])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._driver.abandoned.append(self._draft)
