"""From a conversation, with or without images, to a checked request for any model. No torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from engine.frontend.image_cache import ImageCache
from engine.models.families import processor_of
from engine.protocol.request import Request, SamplingParams, resolve
from engine.protocol.results import EngineInfo
from engine.text.chat import Prompt, prepare_chat
from engine.text.tokenizer import Tokenizer


class Prompter:
    """Thread-safe. Its methods raise RequestError, and belong on a thread if there are images."""

    def __init__(self, tokenizer: Tokenizer, info: EngineInfo) -> None:
        self.tokenizer, self.info = tokenizer, info
        self.processor = processor_of(tokenizer.path.parent, info.vision) if info.vision else None
        self._images = ImageCache(self.processor) if self.processor else None

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Prompt:
        """Takes the arguments of `prepare_chat`. An image part's url is a data URL, a file's bytes or a PIL image."""
        prepare = self.processor.prompt if self.processor else prepare_chat
        return prepare(self.tokenizer, messages, context=self.info.max_model_len, **options)

    def request(self, prompt: Prompt, params: SamplingParams, *, id: int = 0, cache_salt: str = "") -> Request:
        """Resolved, with its images. Pixels are decoded last, when nothing else can refuse the request."""
        params = replace(params, grammar=prompt.grammar)
        if prompt.bans:
            params = replace(params, logit_bias={**prompt.bans, **params.logit_bias})
        request = resolve(Request(id, prompt.tokens, params, cache_salt, regions=prompt.regions), self.info)
        if not self._images or not prompt.images:
            return request
        images = self._images.placed(prompt.images, prompt.positions, cache_salt)
        return resolve(replace(request, visuals=images), self.info)
