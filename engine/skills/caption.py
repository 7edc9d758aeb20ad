"""A description of the image."""

from engine.errors import RequestError
from engine.skills.brief import TEXT_TOKENS, Brief, Plan
from engine.skills.reader import Prose
from engine.vision.moondream import ANSWER

_OPENING = (1, 32708, 2)
_LENGTHS = {  # Moondream's token, and the words for other models
    "short": (12492, "Describe this image in one short sentence."),
    "normal": (6382, "Describe this image briefly."),
    "long": (4059, "Describe this image in detail."),
}


def caption(brief: Brief, length: str = "normal") -> Plan:
    brief.need_image()
    if not isinstance(length, str) or length not in _LENGTHS:
        raise RequestError(f"length is {length!r} but must be one of {', '.join(_LENGTHS)}", "length")
    token, question = _LENGTHS[length]
    prompt = brief.tokens(*_OPENING, token, ANSWER) if brief.native else brief.ask(question)
    return Plan(prompt, brief.limit(prompt, TEXT_TOKENS), lambda: Prose("caption", brief.words()))
