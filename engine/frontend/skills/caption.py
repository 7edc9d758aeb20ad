"""A description of the image."""

from engine.errors import RequestError
from engine.frontend.skills.context import TEXT_TOKENS, SkillContext, SkillPrompt
from engine.frontend.skills.reader import Prose

_QUESTIONS = {
    "short": "Describe this image in one short sentence.",
    "normal": "Describe this image briefly.",
    "long": "Describe this image in detail.",
}


def caption(context: SkillContext, length: str = "normal") -> SkillPrompt:
    context.need_image()
    if not isinstance(length, str) or length not in _QUESTIONS:
        raise RequestError(f"length is {length!r} but must be one of {', '.join(_QUESTIONS)}", "length")
    prompt = context.native.caption(length) if context.native else context.ask(_QUESTIONS[length])
    return SkillPrompt(prompt, context.limit(prompt, TEXT_TOKENS), lambda: Prose("caption", context.words()))
