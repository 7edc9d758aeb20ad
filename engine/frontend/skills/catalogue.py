"""The skills by name, and the way from a call of one to its prompt."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from engine.errors import RequestError
from engine.frontend.skills.caption import caption
from engine.frontend.skills.context import SkillContext, SkillParams, SkillPrompt
from engine.frontend.skills.detect import detect
from engine.frontend.skills.point import point
from engine.frontend.skills.query import query
from engine.frontend.skills.reader import Reader
from engine.frontend.skills.segment import segment
from engine.images.source_image import SourceImage
from engine.models.processor import VisionProcessor
from engine.protocol.request import SamplingParams
from engine.protocol.results import EngineInfo
from engine.text.chat import Prompt
from engine.text.conversation import DETAILS, ImagePart
from engine.text.tokenizer import Tokenizer

SKILLS: dict[str, Callable[..., SkillPrompt]] = {
    "caption": caption,
    "query": query,
    "point": point,
    "detect": detect,
    "segment": segment,
}

_TEMPERATURE, _TOP_P = 0.5, 0.3  # for prose, as in Moondream's API


class PreparedSkill(NamedTuple):
    prompt: Prompt
    params: SamplingParams
    reader: Callable[[], Reader]


def prepare_skill(
    call: Mapping[str, Any], tokenizer: Tokenizer, info: EngineInfo, vision: VisionProcessor | None
) -> PreparedSkill:
    """`call` is the body of one of Moondream's routes, with the route's name under `skill`. None means absent.

    Its `image_url` is a data URL, a file's bytes or a PIL image. Raises RequestError. Thread-safe.
    """
    if not isinstance(call, Mapping):
        raise RequestError('a call of a skill is a dict such as {"skill": "caption", "image_url": ...}')
    arguments = _given(call)
    name = arguments.pop("skill", None)
    if not isinstance(name, str) or name not in SKILLS:
        raise RequestError(f"skill is {name!r} but must be one of {', '.join(SKILLS)}", "skill")
    settings = _settings(arguments.pop("settings", {}))
    image = _image(info, arguments.pop("image_url", None), arguments.pop("detail", "auto"))
    _check_names(name, arguments)
    asked = SKILLS[name](SkillContext(tokenizer, info, vision, image, settings), **arguments)
    usual = 0.0 if asked.greedy else _TEMPERATURE
    params = SamplingParams(
        max_tokens=asked.max_tokens,
        temperature=usual if settings.temperature is None else settings.temperature,
        top_p=_TOP_P if settings.top_p is None else settings.top_p,
        seed=settings.seed,
        repetition_penalty=1.0,  # digits and coordinates must be free to repeat
    )
    return PreparedSkill(asked.prompt, params, asked.reader)


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _settings(values: object) -> SkillParams:
    known = [field.name for field in fields(SkillParams)]
    if not isinstance(values, Mapping) or values.keys() - known:
        raise RequestError(f"settings must be a dict with any of {', '.join(known)}", "settings")
    return SkillParams(**_given(values))


def _image(info: EngineInfo, image: object, detail: object) -> ImagePart | None:
    if detail not in DETAILS:
        raise RequestError(f"detail is {detail!r} but must be one of {', '.join(DETAILS)}", "detail")
    if image is None:
        return None
    if not info.vision:
        raise RequestError("this model takes only text; use a vision model for images", "image_url")
    return ImagePart(SourceImage(image), detail == "low", "image_url")


def _check_names(skill: str, arguments: Mapping[str, Any]) -> None:
    _, *parameters = inspect.signature(SKILLS[skill]).parameters.values()
    names = [parameter.name for parameter in parameters]
    for name in arguments:
        if name not in names:
            taken = ", ".join(["image_url", *names, "detail", "settings"])
            raise RequestError(f"{skill} does not take {name!r}; it takes {taken}", str(name))
    for parameter in parameters:
        if parameter.default is parameter.empty and parameter.name not in arguments:
            raise RequestError(f"{skill} needs {parameter.name}", parameter.name)
