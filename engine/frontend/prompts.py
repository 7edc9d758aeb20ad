"""From a conversation, with or without images, to a checked request for any model. No torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from engine.frontend.image_cache import ImageCache, View
from engine.images.picture import Picture
from engine.images.sources import check_count
from engine.models import moondream_prompts as moondream
from engine.models.tiles import tile_positions, with_tiles
from engine.protocol.request import Grammar, Request, SamplingParams, resolve
from engine.protocol.results import EngineInfo
from engine.text.chat import ChatPrompt, prepare_chat
from engine.text.conversation import ImagePart
from engine.text.reply import ReplyFormat
from engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt(ChatPrompt):
    """Its tokens are final, though of its images only the headers have been read."""

    views: Sequence[View] = ()
    positions: Sequence[int] = ()  # of the visuals that the views will become
    bans: Mapping[int, float] = field(default_factory=dict)  # as logit_bias
    regions: Literal["point", "detect", "free"] | None = None


class Prompter:
    """Thread-safe. Its methods raise RequestError, and belong on a thread if there are images."""

    def __init__(self, tokenizer: Tokenizer, info: EngineInfo) -> None:
        self.tokenizer, self.info = tokenizer, info
        self._viewer = ImageCache(tokenizer.path.parent, info.vision) if info.vision else None

    def chat(self, messages: Sequence[Mapping[str, Any]], *, grammar: Grammar | None = None, **options: Any) -> Prompt:
        """Takes the arguments of `prepare_chat`. An image part's url is a data URL, a file's bytes or a PIL image."""
        tokenizer, spec, viewer = self.tokenizer, self.info.vision, self._viewer
        prepare = partial(
            prepare_chat, tokenizer, messages, grammar=grammar, context=self.info.max_model_len, **options
        )
        if not spec or not viewer:
            return Prompt(**vars(prepare()))
        if self.info.regions:
            tokens, image = moondream.chat_as_query(tokenizer, messages, **options)
            prompt = self.after_image(_view(image) if image else None, tokens)
            continues = prompt.tokens if options.get("continue_final_message") else ()
            return replace(prompt, grammar=grammar, continues=continues, bans=moondream.BANS)
        views: list[View] = []

        def show(text: str, images: Sequence[ImagePart]) -> str:
            check_count(len(images), "messages")
            views.extend(map(_view, images))
            return with_tiles(tokenizer, text, [viewer.grid(view) for view in views], spec.tokens)

        chat = prepare(show_images=show)
        positions = tile_positions(tokenizer, chat.tokens, spec.tokens) if views else []
        return Prompt(**vars(chat), views=views, positions=positions)

    def after_image(self, view: View | None, tokens: Sequence[int]) -> Prompt:
        """Moondream's form of prompt: the image if there is one, and then `tokens`."""
        assert self.info.vision
        opening = moondream.opening(self.info.vision.tokens if view else 0)
        return Prompt([*opening, *tokens], None, ReplyFormat(), (), [view] if view else [], [1] if view else [])

    def request(self, prompt: Prompt, params: SamplingParams, *, id: int = 0, cache_salt: str = "") -> Request:
        """Resolved, with its visuals. Pixels are decoded last, when nothing else can refuse the request."""
        params = replace(params, grammar=prompt.grammar)
        if prompt.bans:
            params = replace(params, logit_bias={**prompt.bans, **params.logit_bias})
        request = resolve(Request(id, prompt.tokens, params, cache_salt, regions=prompt.regions), self.info)
        if not self._viewer or not prompt.views:
            return request
        visuals = self._viewer.visuals(prompt.views, prompt.positions, cache_salt)
        return resolve(replace(request, visuals=visuals), self.info)


def _view(image: ImagePart) -> View:
    picture = image.source
    if not isinstance(picture, Picture):
        picture = Picture(picture, f"the image in {image.where}", "messages")
    return View(picture, image.low_detail)
