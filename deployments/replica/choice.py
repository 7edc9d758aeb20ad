"""One choice of a reply: its tokens become text, thinking and tool calls, which gather until they are taken."""

from collections.abc import Collection

from deployments.messages import Delta, Progress, ToolDelta
from deployments.replica.prompts import Prepared
from deployments.replica.scores import Scores
from engine.frontend.output import OutputProcessor
from engine.protocol.results import Logprobs, Reason
from engine.text import reply
from engine.text.tokenizer import Tokenizer


class Choice:
    def __init__(self, index: int, prompt: Prepared, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self.index, self.prompt = index, prompt
        self.finish: str | None = None
        self.last_token_at, self.cached_tokens = 0.0, 0
        params, format = prompt.params, prompt.format
        self._output = OutputProcessor(tokenizer, params, end_tokens, prompt.continues, format)
        self._taken = 0  # tokens
        self._text = [prompt.echo.text] if prompt.echo else []
        self._reasoning: list[str] = []
        self._tools: dict[int, ToolDelta] = {}
        self._echoed = len("".join(self._text))
        self._scores = None if params.logprobs is None else Scores(tokenizer, self._echoed)
        # A chat's logprobs spell its content. A completion's list every token, since harnesses count them.
        self._unscored = self._output.endings if format else ()
        self._prompt_scored = 0
        if params.prompt_logprobs:
            self.score_prompt(None)

    @property
    def unchecked(self) -> bool:
        """Whether its finish may be sent only after `fault` has found nothing."""
        return self._output.unchecked

    def fault(self) -> str | None:
        """How it breaks its schema, if it does. Slow, so it belongs on a thread."""
        return self._output.fault()

    def replay(self, progress: Progress) -> None:
        """All that a choice sends depends on its tokens alone, so this leaves it where the lost one was."""
        for token in progress.tokens:
            self.add(token, Logprobs(token, 0.0, []) if self._scores else None)
        self.take()
        if self._scores:
            self._scores.restore(progress.held)

    def score_prompt(self, logprobs: Logprobs | None) -> None:
        assert self._scores and self.prompt.echo
        at = self._prompt_scored
        self._scores.add_prompt(self.prompt.tokens[at], logprobs, self.prompt.echo.offsets[at])
        self._prompt_scored += 1

    def add(self, token: int, logprobs: Logprobs | None) -> None:
        """If this sets `finish`, the text has ended the choice, and the engine does not know."""
        self._gather(self._output.add(token))
        if logprobs and self._scores and token not in self._unscored:
            self._scores.add(logprobs)

    def end(self, reason: Reason) -> None:
        self._gather(self._output.finish(reason))

    def take(self) -> Delta:
        output = self._output
        tokens = output.tokens[self._taken :]
        self._taken += len(tokens)
        scores = None
        if self._scores:
            held = output.cut or (output.may_cut and not self.finish)
            scores = self._scores.take(self._echoed + output.shown if held else None, cut=output.cut)
        text, reasoning, tools = "".join(self._text), "".join(self._reasoning), list(self._tools.values())
        self._text, self._reasoning, self._tools = [], [], {}
        return Delta(
            self.index,
            tokens,
            text,
            reasoning,
            tools,
            scores,
            self.finish,
            self.cached_tokens,
            self._scores.held if self._scores else (),
        )

    def _gather(self, deltas: list[reply.Delta]) -> None:
        self.finish = self._output.reason
        for kind, text, call, _ in deltas:
            if kind == "content":
                self._text.append(text)
            elif kind == "reasoning":
                self._reasoning.append(text)
            elif kind == "call":
                self._tools[call] = ToolDelta(call, text, "")
            else:
                earlier = self._tools.get(call, ToolDelta(call, None, ""))
                self._tools[call] = earlier._replace(arguments=earlier.arguments + text)
