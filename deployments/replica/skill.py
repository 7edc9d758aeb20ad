"""The one choice of a skill's call: its tokens become the frames of Moondream's API, or its result."""

from deployments.messages import Delta, Progress
from deployments.replica.prompts import Prepared
from engine.frontend.skills.reader import Json
from engine.protocol.results import Logprobs, Reason


class SkillChoice:
    unchecked = False  # no skill has a JSON Schema

    def __init__(self, index: int, prompt: Prepared, stream: bool) -> None:
        assert prompt.reader
        self.index, self.prompt = index, prompt
        self.finish: str | None = None
        self.last_token_at, self.cached_tokens = 0.0, 0
        self._reader, self._stream = prompt.reader(), stream
        self._tokens: list[int] = []
        self._frames: list[Json] = []

    def fault(self) -> None:
        return None

    def replay(self, progress: Progress) -> None:
        for token in progress.tokens:
            self._reader.add(token)

    def add(self, token: int, logprobs: Logprobs | None) -> None:
        self._tokens.append(token)
        self._frames += self._reader.add(token)

    def end(self, reason: Reason) -> None:
        self._frames += self._reader.finish()
        self.finish = reason

    def take(self) -> Delta:
        tokens, frames = self._tokens, self._frames if self._stream else [self._reader.result()]
        self._tokens, self._frames = [], []
        return Delta(self.index, tokens, "", "", [], None, self.finish, self.cached_tokens, frames=frames)
