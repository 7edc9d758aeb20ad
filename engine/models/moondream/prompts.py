"""Moondream 2's prompts, which are lists of token ids."""

from dataclasses import replace
from typing import Literal

from engine.models.processor import SpatialRefs
from engine.protocol.automata import coordinate_token, size_token
from engine.protocol.request import Grammar
from engine.text.chat import Prompt
from engine.text.conversation import ImagePart
from engine.text.reply import ReplyFormat
from engine.text.tokenizer import Tokenizer

START = END = 0
ANSWER, THINK, SIZE, GROUND, GROUND_END = 3, 4, 6, 7, 9

_OPENINGS = {"caption": (1, 32708, 2), "query": (1, 15381, 2), "point": (1, 2581, 2), "detect": (1, 7235, 476, 2)}
_LENGTHS = {"short": 12492, "normal": 6382, "long": 4059}
_BANS = {ANSWER: -100.0}  # inside an answer


class MoondreamPrompts:
    """Its NativeSkills."""

    answer_token: int = ANSWER
    span_tokens: tuple[int, ...] = GROUND, GROUND_END

    def __init__(self, tokenizer: Tokenizer, image: ImagePart | None, image_tokens: int) -> None:
        self._tokenizer, self._image, self._image_tokens = tokenizer, image, image_tokens

    def caption(self, length: str) -> Prompt:
        return replace(self._prompt("caption", _LENGTHS[length], ANSWER), bans=_BANS)

    def query(self, question: str, refs: SpatialRefs, begun: str | None = "") -> Prompt:
        """`begun` is the answer so far. With None, the prompt does not ask for one yet."""
        answer = [] if begun is None else [ANSWER, *self._words(begun)]
        return replace(self._prompt("query", *self._about(refs, question), *answer), bans=_BANS)

    def reasoning(self, question: str, refs: SpatialRefs) -> Prompt:
        return replace(self._prompt("query", *self._about(refs, question), THINK), regions="free")

    def reasoning_grammar(self, most_thoughts: int, vocab: int) -> Grammar:
        """One request does what the reference does in two: no END or SIZE before ANSWER, and no ANSWER after it."""
        before = f"{END + 1}-{ANSWER - 1}"
        return Grammar(
            "grammar",
            f"start: thought{{0,{most_thoughts}}} <[{ANSWER}]> word*\n"
            f"thought: <[{before},{ANSWER + 1}-{SIZE - 1},{SIZE + 1}-{vocab - 1}]>\n"
            f"word: <[{before},{ANSWER + 1}-{vocab - 1}]>\n",
        )

    def locate(self, skill: Literal["point", "detect"], name: str, refs: SpatialRefs) -> Prompt:
        return replace(self._prompt(skill, *self._about(refs, f" {name}")), regions=skill)

    def _prompt(self, skill: str, *tokens: int) -> Prompt:
        """The image lies at position 1. Its places hold a token that is never read."""
        images = [self._image] if self._image else []
        start = [START] * (1 + self._image_tokens * len(images))
        return Prompt([*start, *_OPENINGS[skill], *tokens], None, ReplyFormat(), (), images, [1] * len(images))

    def _about(self, refs: SpatialRefs, text: str) -> list[int]:
        """A point is its x and y. A box is its centre, and then its size."""
        tokens = []
        for ref in refs:
            left, top, right, bottom = (*ref, *ref)[:4]
            tokens += [coordinate_token((left + right) / 2), coordinate_token((top + bottom) / 2)]
            if len(ref) == 4:
                tokens.append(size_token(right - left, bottom - top))
        return [*tokens, *self._words(text), ANSWER]

    def _words(self, text: str) -> list[int]:
        return self._tokenizer.encode(self._tokenizer.escape(text), add_special_tokens=False)
