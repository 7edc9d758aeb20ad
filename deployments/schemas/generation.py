"""The fields that chat and text completions share. The engine checks the ranges of those it reads."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ConfigDict, Field, StrictInt

from deployments.calls import Call, Prompt
from deployments.schemas.body import Body, Items, Part, Refusal, few
from deployments.schemas.structure import ResponseFormat, StructuredOutputs
from engine.errors import RequestError
from engine.layout import MAX_BIASES
from engine.request import Grammar, SamplingParams

MAX_N = 128
MAX_CHOICES = 2048
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


def _listed(value: Any) -> Any:
    return ([value] if value else []) if isinstance(value, str) else value


Whole = Annotated[int, BeforeValidator(_not_boolean)]
TokenLimit = Annotated[Whole, Field(ge=0, le=2**31 - 1)]  # the router reads it before the engine has checked it
Number = Annotated[float, BeforeValidator(_not_boolean)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_Stops = Annotated[Items[_Stop], Field(max_length=MAX_STOPS)]
_BY_TOKEN: dict[str, Any] = {"propertyNames": {"pattern": "^[0-9]+$"}, "maxProperties": MAX_BIASES}


class StreamOptions(Part):
    model_config = ConfigDict(frozen=True)  # or pydantic copies the default for each request

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generation(Body):
    # These are vLLM's. Ignoring one would change the reply without a word.
    refused: ClassVar[dict[str, Refusal]] = {
        "guided_json": Refusal("use structured_outputs.json"),
        "guided_regex": Refusal("use structured_outputs.regex"),
        "guided_choice": Refusal("use structured_outputs.choice"),
        "guided_grammar": Refusal("use structured_outputs.grammar"),
        "best_of": Refusal("ask for n choices with logprobs, and pick one", (1,)),
        "use_beam_search": Refusal("sample n choices instead", (False,)),
        "length_penalty": Refusal("it belongs to beam search", (1,)),
        "bad_words": Refusal("use logit_bias", ([],)),
        "logits_processors": Refusal("use logit_bias or structured_outputs", ([],)),
        "prompt_logprobs": Refusal("use echo and logprobs in /v1/completions"),
        "prompt_embeds": Refusal("send text or token ids"),
        "truncate_prompt_tokens": Refusal("shorten the prompt with the help of /tokenize"),
        "include_stop_str_in_output": Refusal("a reply ends before its stop string", (False,)),
        "skip_special_tokens": Refusal("special tokens are always left out of the text", (True,)),
        "return_token_ids": Refusal("use /tokenize", (False,)),
        "return_tokens_as_token_ids": Refusal("use /tokenize", (False,)),
        "priority": Refusal("requests run in their order of arrival", (0,)),
    }

    n: Whole = Field(1, ge=1, le=MAX_N)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: TokenLimit | None = None
    min_tokens: Whole = 0
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Whole | None = None
    min_p: Number | None = None
    seed: Whole | None = None
    presence_penalty: Number = 0.0
    frequency_penalty: Number = 0.0
    repetition_penalty: Number | None = None
    logit_bias: Annotated[dict[int, Number], BeforeValidator(few)] = Field(
        default_factory=dict, json_schema_extra=_BY_TOKEN
    )
    allowed_token_ids: Items[StrictInt] | None = None
    stop: Annotated[_Stops, BeforeValidator(_listed, json_schema_input_type=_Stop | _Stops)] = Field(
        default_factory=list
    )
    stop_token_ids: Items[StrictInt] = Field(default_factory=list)
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: str = Field("", max_length=1024)

    def to_call(self) -> Call:
        """Raises RequestError if the fields contradict each other."""
        raise NotImplementedError

    def culprit(self, field: str | None) -> str | None:
        """The field of this body that the engine knows as `field`."""
        if field == "grammar":
            return "structured_outputs" if self.structured_outputs else "response_format"
        return field

    def _call(
        self, prompts: Sequence[Prompt], *, max_tokens: int | None, logprobs: int | None, echo: bool = False
    ) -> Call:
        if (choices := len(prompts) * self.n) > MAX_CHOICES:
            raise RequestError(
                f"the request asks for {choices:,} choices but may have {MAX_CHOICES:,}; split it", "prompt"
            )
        params = SamplingParams(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            allowed_token_ids=self.allowed_token_ids,
            grammar=self._grammar(),
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            prompt_logprobs=echo and logprobs is not None,
        )
        return Call(prompts, params, self.n, self.stream, echo, self.cache_salt)

    def _grammar(self) -> Grammar | None:
        grammar = self.response_format.to_grammar() if self.response_format else None
        if self.structured_outputs is None:
            return grammar
        if grammar:
            raise RequestError("give either response_format or structured_outputs, not both", "structured_outputs")
        return self.structured_outputs.to_grammar()
