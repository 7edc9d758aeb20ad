"""The answer to a question, with or without an image, and with reasoning before it if that is asked for."""

from dataclasses import replace

from engine.errors import RequestError
from engine.frontend.skills.context import TEXT_TOKENS, SkillContext, SkillPrompt
from engine.frontend.skills.reader import Json, Prose, Reader, Words, chunk
from engine.frontend.skills.shapes import groups
from engine.models.processor import NativeSkills, SpatialRefs
from engine.protocol.automata import is_value, values_of
from engine.protocol.request import Grammar

_LABEL = "Answer:"


def query(context: SkillContext, question: str, reasoning: bool = False, spatial_refs: SpatialRefs = ()) -> SkillPrompt:
    """Reasoning gets at most half of the reply's tokens, so that an answer follows it."""
    question, refs = context.text("question", question), context.refs(spatial_refs)
    if not isinstance(reasoning, bool):
        raise RequestError(f"reasoning is {reasoning!r} but must be true or false", "reasoning")
    if not reasoning:
        prompt = context.ask(question, refs)
        return SkillPrompt(prompt, context.limit(prompt, TEXT_TOKENS), lambda: Prose("answer", context.words()))
    if native := context.native:
        prompt = native.reasoning(question, refs)
        limit = context.limit(prompt, 2 * TEXT_TOKENS)
        prompt = replace(prompt, grammar=native.reasoning_grammar(max(1, limit // 2), context.info.vocab))
        return SkillPrompt(prompt, limit, lambda: _Grounded(native, context.words(), context.words()))
    prompt = context.ask(f'{question}\nThink it through in one line. Then write "{_LABEL}" and your answer.', refs)
    limit = context.limit(prompt, 2 * TEXT_TOKENS)
    grammar = Grammar("regex", rf" ?[^\s\x1c-\x1f][^\n]{{0,{limit // 2}}}\n{_LABEL} (?s:.+)")
    return SkillPrompt(replace(prompt, grammar=grammar), limit, lambda: _Spelled(context.words()))


class _Grounded(Reader):
    """A model's own reasoning, in spans to which the points inside them belong."""

    def __init__(self, native: NativeSkills, thought: Words, answer: Words) -> None:
        self._native, self._thought, self._answer = native, thought, answer
        self._spans: list[tuple[int, list[float]]] = [(0, [])]  # where each starts in the text, and its coordinates
        self._answering = False

    def add(self, token: int) -> list[Json]:
        if self._answering:
            return chunk(self._answer.add(token))
        if token == self._native.answer_token:
            self._answering = True
        elif token in self._native.span_tokens:
            self._spans.append((len(self._thought.text), []))
        elif is_value(token):
            self._spans[-1][1].extend(values_of(token))
        else:
            self._thought.add(token)
        return []

    def finish(self) -> list[Json]:
        self._thought.flush()
        return [{"chunk": self._answer.flush(), "completed": True, "reasoning": self.result()["reasoning"]}]

    def result(self) -> Json:
        ends = [*(start for start, _ in self._spans[1:]), len(self._thought.text)]
        grounding = [
            {"start_idx": start, "end_idx": end, "points": [list(point) for point in groups(values, 2)]}
            for (start, values), end in zip(self._spans, ends, strict=True)
            if len(values) > 1
        ]
        return {"answer": self._answer.text, "reasoning": {"text": self._thought.text, "grounding": grounding}}


class _Spelled(Reader):
    """Another model's reasoning: a line of text, with no grounding."""

    def __init__(self, words: Words) -> None:
        self._words, self._sent = words, 0

    def add(self, token: int) -> list[Json]:
        self._words.add(token)
        return chunk(self._unsent())

    def finish(self) -> list[Json]:
        self._words.flush()
        return [{"chunk": self._unsent(), "completed": True, "reasoning": self.result()["reasoning"]}]

    def result(self) -> Json:
        thought, _, rest = self._words.text.partition("\n")
        return {"answer": rest[len(_LABEL) :].lstrip(), "reasoning": {"text": thought, "grounding": []}}

    def _unsent(self) -> str:
        piece = self.result()["answer"][self._sent :]
        self._sent += len(piece)
        return piece
