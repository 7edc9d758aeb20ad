"""What a gateway has received of a call, from which another replica goes on."""

from array import array

from deployments.messages import DeltaBatch
from engine.frontend.call import ChoiceProgress
from engine.frontend.delta import Delta


class Received:
    def __init__(self) -> None:
        self._choices: dict[int, ChoiceProgress] = {}  # those with a token or a finish
        # A long echo comes before its choice's first token. The next replica begins such a choice again.
        self._echoed: dict[int, tuple[int, int]] = {}  # by choice: the characters and the logprobs so far
        self._repeated: dict[int, tuple[int, int]] = {}  # and how many of them are yet to come a second time

    def note(self, batch: DeltaBatch) -> DeltaBatch:
        """The output, without what an earlier replica has sent."""
        if self._repeated:
            batch = batch._replace(deltas=[self._news(delta) for delta in batch.deltas])
        for delta in batch.deltas:
            if (known := self._choices.get(delta.choice)) is None:
                characters, scores = self._echoed.pop(delta.choice, (0, 0))
                if not delta.tokens and not delta.finish:
                    self._echoed[delta.choice] = characters + len(delta.text), scores + len(delta.logprobs or ())
                    continue
                known = self._choices[delta.choice] = ChoiceProgress(array("i"), delta.cached_tokens)
            known.tokens.extend(delta.tokens)
            known.pending_logprobs, known.finished = delta.pending_logprobs, delta.finish is not None
        return batch

    def resume(self) -> dict[int, ChoiceProgress]:
        """For the call to the next replica."""
        self._repeated = dict(self._echoed)
        return self._choices

    def _news(self, delta: Delta) -> Delta:
        characters, scores = self._repeated.pop(delta.choice, (0, 0))
        logprobs = delta.logprobs or []
        if scores > len(logprobs):
            self._repeated[delta.choice] = 0, scores - len(logprobs)  # the text is all in the first delta
        return delta._replace(text=delta.text[characters:], logprobs=delta.logprobs and logprobs[scores:])
