"""What a skill is given: the model, the image and the settings, with checks for the arguments that skills share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

from engine.errors import RequestError
from engine.frontend.call import MAX_OBJECTS, MAX_SPATIAL_REFS
from engine.frontend.skills.reader import Reader, Words
from engine.models.processor import NativeSkills, SpatialRefs, VisionProcessor
from engine.protocol.request import Grammar
from engine.protocol.results import EngineInfo
from engine.text.chat import Prompt, prepare_chat
from engine.text.conversation import ImagePart
from engine.text.length import Allowance
from engine.text.tokenizer import Tokenizer

TEXT_TOKENS = 768  # by default, in a caption or an answer


@dataclass(frozen=True)
class SkillParams:
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    max_objects: int = 50
    seed: int | None = None

    def __post_init__(self) -> None:
        """The others are checked with the request."""
        for name, most in (("max_tokens", 2**31 - 1), ("max_objects", MAX_OBJECTS)):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not 1 <= value <= most):
                raise RequestError(f"{name} is {value!r} but must be a whole number from 1 to {most:,}", name)


class SkillPrompt(NamedTuple):
    """What a skill asks of the model, and how it reads the reply."""

    prompt: Prompt
    max_tokens: int
    reader: Callable[[], Reader]
    greedy: bool = False  # unless the settings have a temperature


@dataclass(frozen=True)
class SkillContext:
    tokenizer: Tokenizer
    info: EngineInfo
    vision: VisionProcessor | None
    image: ImagePart | None
    settings: SkillParams

    @property
    def native(self) -> NativeSkills | None:
        """The model's own prompts for the skills, if it was trained with some."""
        return self.vision.native_skills(self.tokenizer, self.image) if self.vision else None

    def ask(self, question: str, refs: SpatialRefs = (), pattern: str | None = None) -> Prompt:
        """A question to any model, whose answer matches the regular expression `pattern`."""
        if self.native:
            prompt = self.native.query(question, refs)
        else:
            parts: list[Any] = [_in_words(refs) + question]
            if self.image:
                detail = "low" if self.image.low_detail else "auto"
                parts.insert(0, {"type": "image", "image": self.image.source, "detail": detail})
            chat = self.vision.prepare_chat if self.vision else prepare_chat
            messages, plainly = [{"role": "user", "content": parts}], {"enable_thinking": False}
            prompt = chat(self.tokenizer, messages, chat_template_kwargs=plainly, context=self.info.max_model_len)
        return replace(prompt, grammar=Grammar("regex", pattern)) if pattern else prompt

    def limit(self, prompt: Prompt, default: int) -> int:
        """Tokens for the reply, within the context: Moondream's clients do not know how long an image is."""
        return max(1, min(self.settings.max_tokens or default, self.info.max_model_len - len(prompt.tokens)))

    def words(self) -> Words:
        return Words(self.tokenizer, self.info.end_tokens)

    def need_image(self) -> None:
        if not self.image:
            raise RequestError("there is no image; send one", "image_url")

    def text(self, name: str, value: object) -> str:
        if not isinstance(value, str) or not value.strip():
            raise RequestError(f"{name} must be text that is not empty", name)
        Allowance(self.info.max_model_len, name).spend(len(value))
        return value

    def refs(self, value: object) -> SpatialRefs:
        if not isinstance(value, list | tuple) or len(value) > MAX_SPATIAL_REFS:
            raise RequestError(f"spatial_refs must be a list of at most {MAX_SPATIAL_REFS}", "spatial_refs")
        if value and not self.image:
            raise RequestError("spatial_refs need an image to refer to; send one", "spatial_refs")
        for index, ref in enumerate(value):
            if not _is_ref(ref):
                raise RequestError(
                    f"spatial_refs[{index}] must be [x, y] or [x_min, y_min, x_max, y_max], "
                    "in shares of the image from 0 to 1, not in pixels",
                    "spatial_refs",
                )
        return [[float(number) for number in ref] for ref in value]


def _is_ref(ref: Any) -> bool:
    if not isinstance(ref, list | tuple) or len(ref) not in (2, 4):
        return False
    if not all(isinstance(number, Real) and not isinstance(number, bool) for number in ref):
        return False
    return all(0 <= number <= 1 for number in ref) and ref[0] <= ref[-2] and ref[1] <= ref[-1]


def _in_words(refs: SpatialRefs) -> str:
    places = [f"the {'point' if len(ref) == 2 else 'box'} [{', '.join(f'{n:.2f}' for n in ref)}]" for ref in refs]
    return f"Look at {' and '.join(places)}, where [0, 0] is the top left and [1, 1] the bottom right. " if refs else ""
