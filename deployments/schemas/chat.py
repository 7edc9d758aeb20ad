"""The body of /v1/chat/completions."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from deployments.calls import Call, Conversation
from deployments.schemas.body import Body, Items, Refusal
from deployments.schemas.generation import Generation, TokenLimit, Whole
from deployments.schemas.shapes import MESSAGE, TOOL, TOOL_CHOICE
from engine.errors import RequestError
from engine.layout import MAX_LOGPROBS

MAX_MESSAGES = 8192
MAX_TOOLS = 1024

Messages = Items[Annotated[dict[str, Any], MESSAGE]]


class Dialogue(Body):
    """The fields that decide a conversation's prompt."""

    messages: Messages = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[Annotated[dict[str, Any], TOOL]] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Annotated[Any, TOOL_CHOICE] = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None

    def conversation(self) -> Conversation:
        effort = self.reasoning_effort
        thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return Conversation(
            self.messages,
            self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            self.add_generation_prompt,
            self.continue_final_message,
            thinking | self.chat_template_kwargs,
        )


class ChatBody(Generation, Dialogue):
    refused: ClassVar[dict[str, Refusal]] = Generation.refused | {
        "audio": Refusal("replies are text"),
        "modalities": Refusal("replies are text", (["text"], [])),
        "functions": Refusal("use tools", ([],)),
        "function_call": Refusal("use tool_choice", ("none",)),
        "moderation": Refusal("Degas runs no moderation model"),
        "web_search_options": Refusal("offer a search function in tools"),
        "echo": Refusal("use /v1/completions", (False,)),
        "chat_template": Refusal("the model's own template is always used"),
        "add_special_tokens": Refusal("the chat template adds them", (False,)),
        "documents": Refusal("put them in a message, or in chat_template_kwargs", ([],)),
    }

    max_tokens: TokenLimit | None = Field(None, ge=1)
    max_completion_tokens: TokenLimit | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Whole = Field(0, ge=0, le=MAX_LOGPROBS)

    def culprit(self, field: str | None) -> str | None:
        if field == "max_tokens" and self.max_completion_tokens:
            return "max_completion_tokens"
        if field == "grammar" and not self.response_format and not self.structured_outputs:
            return "tools"
        return "messages" if field == "prompt" else super().culprit(field)

    def to_call(self) -> Call:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self._call(
            [self.conversation()],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
