"""A description of the image."""

from engine.errors import RequestError
from engine.frontend.skills.context import TEXT_TOKENS, Plan, SkillContext
from engine.frontend.skills.reader import Prose
from engine.models.moondream_prompts import ANSWER

_OPENING = (1, 32708, 2)
_LENGTHS = {  # Moondream's token, and the words for other models
    "short": (12492, "Describe this image in one short sentence."),
    "normal": (6382, "Describe this image briefly."),
    "long": (4059, "Describe this image in detail."),
}


def caption(context: SkillContext, length: str = "normal") -> Plan:
    context.need_image()
    if not isinstance(length, str) or length not in _LENGTHS:
        raise RequestError(f"length is {length!r} but must be one of {', '.join(_LENGTHS)}", "length")
    token, question = _LENGTHS[length]
    prompt = context.tokens(*_OPENING, token, ANSWER) if context.native else context.ask(question)
    return Plan(prompt, context.limit(prompt, TEXT_TOKENS), lambda: Prose("caption", context.words()))
