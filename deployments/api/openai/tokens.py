"""The bodies of /tokenize and /detokenize, as vLLM has them."""

from pydantic import Field, StrictInt

from deployments.api.body import Body, Items
from deployments.api.openai.chat import MAX_MESSAGES, Dialogue, Messages
from deployments.messages import Prompt, Text
from engine.errors import RequestError


class TokenizeBody(Dialogue):
    messages: Messages = Field(default_factory=list, max_length=MAX_MESSAGES)
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    def to_prompt(self) -> Prompt:
        if (self.prompt is None) == (not self.messages):
            raise RequestError("give either prompt or messages", "prompt")
        return self.conversation() if self.prompt is None else Text(self.prompt, self.add_special_tokens)


class DetokenizeBody(Body):
    tokens: Items[StrictInt]
