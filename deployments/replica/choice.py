"""One choice of a reply: its tokens become text, thinking and tool calls, which gather until they are taken."""

from collections.abc import Collection

from deployments.calls import Delta, Progress, ToolDelta
from deployments.replica.prompts import Prepared
from deployments.replica.scores import Scores
from engine.messages import Logprobs, Reason
from engine.text import reply
from engine.text.tokenizer import Tokenizer
from engine.text.transcript import Transcript


class Choice:
    def __init__(self, index: int, prompt: Prepared, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self.index, self.prompt = index, prompt
        self.finish: str | None = None
        self.last_token_at, self.cached_tokens = 0.0, 0
        params, format = prompt.params, prompt.format
        self._transcript = Transcript(tokenizer, params, end_tokens, prompt.continues)
        self._parser = format.parser() if format and (format.functions or format.thinking != "never") else None
        self._taken = 0  # tokens
        self._text = [prompt.echo.text] if prompt.echo else []
        self._shown = len("".join(self._text))  # characters that can no longer be part of a stop string
        self._parsed: list[reply.Delta] = []
        self._cut = False
        self._scores = None if params.logprobs is None else Scores(tokenizer, self._shown)
        # A chat's logprobs spell its content. A completion's list every token, since harnesses count them.
        self._unscored = {*params.stop_token_ids, *(() if params.ignore_eos else end_tokens)} if format else ()
        self._prompt_scored = 0
        if params.prompt_logprobs:
            self.score_prompt(None)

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
        if text := self._transcript.add(token):
            self._write(text)
        if logprobs and self._scores and token not in self._unscored:
            self._scores.add(logprobs)
        if self._transcript.reason or (self._parser and self._parser.done):
            self._cut = self._transcript.reason is not None
            self.end("stop")

    def end(self, reason: Reason) -> None:
        self._write(self._transcript.finish(reason))
        self.finish = self._transcript.reason
        if self._parser:
            self._parsed += self._parser.finish()
            if self._parser.calls and self.finish == "stop":
                self.finish = "tool_calls"

    def take(self) -> Delta:
        tokens = self._transcript.tokens[self._taken :]
        self._taken += len(tokens)
        scores = None
        if self._scores:
            held = self._cut or (self.prompt.params.stop and not self.finish)
            scores = self._scores.take(self._shown if held else None, cut=self._cut)
        text, reasoning, tools = _sorted(self._parsed) if self._parser else ("".join(self._text), "", [])
        self._text, self._parsed = [], []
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

    def _write(self, text: str) -> None:
        self._shown += len(text)
        if self._parser:
            self._parsed += self._parser.feed(text)
        else:
            self._text.append(text)


def _sorted(deltas: list[reply.Delta]) -> tuple[str, str, list[ToolDelta]]:
    """Content, reasoning, and one delta for each call."""
    texts = {"content": "", "reasoning": ""}
    tools: dict[int, ToolDelta] = {}
    for kind, text, call in deltas:
        if kind == "call":
            tools[call] = ToolDelta(call, text, "")
        elif kind == "arguments":
            earlier = tools.get(call, ToolDelta(call, None, ""))
            tools[call] = earlier._replace(arguments=earlier.arguments + text)
        else:
            texts[kind] += text
    return texts["content"], texts["reasoning"], list(tools.values())
