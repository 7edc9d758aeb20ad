"""One reply on its way from the engine's tokens to text."""

from collections.abc import Collection, Sequence

from engine.messages import Reason
from engine.request import SamplingParams
from engine.text.detokenizer import Detokenizer, StopStrings
from engine.text.tokenizer import Tokenizer


class Transcript:
    """Call `add` for each token in the Results, and `finish` for the Finish. Each returns the text to send.

    If `reason` is set after `add`, a stop string has ended the reply: abort the request, which gets no Finish.
    Later calls change nothing, so tokens that were already on their way need no care.

    `params` have passed `resolve`, and `end_tokens` are the EngineInfo's. Give `continues` the prompt of a
    completion, whose reply keeps its leading space, and `ChatPrompt.continues` for a chat.
    """

    def __init__(
        self, tokenizer: Tokenizer, params: SamplingParams, end_tokens: Collection[int], continues: Sequence[int] = ()
    ) -> None:
        self.tokens: list[int] = []  # all that count as generated, with the one that ended the reply
        self.reason: Reason | None = None
        # A grammar has seen every byte of the reply, so none may be taken off.
        starts_text = not params.grammar and not any(map(tokenizer.shown_bytes, continues))
        self._detokenizer = Detokenizer(tokenizer, starts_text=starts_text)
        self._stops = StopStrings(params.stop) if params.stop else None
        self._min_tokens = params.min_tokens
        self._silent = {*params.stop_token_ids, *(() if params.ignore_eos else end_tokens)}

    def add(self, token: int) -> str:
        if self.reason:
            return ""
        self.tokens.append(token)
        return "" if token in self._silent else self._before_stop(self._detokenizer.add(token))

    def finish(self, reason: Reason) -> str:
        """The text that was held back."""
        if self.reason:
            return ""
        text = self._before_stop(self._detokenizer.flush())
        self.reason = self.reason or reason
        return text + self._stops.flush() if self._stops else text

    def _before_stop(self, text: str) -> str:
        if self._stops:
            text = self._stops.add(text, armed=len(self.tokens) > self._min_tokens)
            if self._stops.found:
                self.reason = "stop"
        return text
