"""The requests of OpenAI's `/v1/chat/completions` and `/v1/completions`."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field, PlainValidator

from dynamo_xla.serving.http import bodies
from dynamo_xla.serving.settings import RequestError, shown

MAX_CHOICES, MAX_MESSAGES, MAX_TOP_LOGPROBS = 128, 4096, 20
_MAX_STOPS, _MAX_STOP_LENGTH = 64, 256
#: Fields that would change the answer, each with the values that would not, besides empty ones.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions", "audio", "suffix", "stop_token_ids", "ignore_eos"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "json_schema", "grammar", "use_beam_search"), ()),
    **dict.fromkeys(("chat_template", "chat_template_kwargs", "continue_final_message"), ()),
    **dict.fromkeys(("min_tokens", "bad_words", "allowed_token_ids", "web_search_options"), ()),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
}


def refuse_unsupported(message: dict[str, Any]) -> None:
    harmless = _UNSUPPORTED | {"best_of": (1, message.get("n"))}
    for name, values in harmless.items():
        value = message.get(name)
        is_given = value is not None if name == "web_search_options" else bool(value)
        if is_given and value not in values:
            raise RequestError(
                f'"{name}" is not supported, and would change the answer. Leave it out.',
                param=name,
                code="unsupported_parameter",
            )


def _content(given: Any) -> str:
    if not isinstance(given, list):
        return bodies.require_text("" if given is None else given)
    for part in given:
        if (kind := part.get("type") if isinstance(part, dict) else None) != "text":
            raise ValueError(f"only parts of type text are supported, not {shown(kind)}")
    return "\n".join(bodies.require_text(part.get("text")) for part in given)


def _nothing(given: Any) -> None:
    if given:
        raise ValueError("tools are not supported")


def _token(given: str) -> int:
    if not (given.isdecimal() and len(given) < 10):
        raise ValueError("it must be a token's id")
    return int(given)


class ChatMessage(pydantic.BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, PlainValidator(_content)]
    name: Annotated[str, PlainValidator(bodies.require_text)] | None = None
    tool_calls: Annotated[None, PlainValidator(_nothing)] = None
    function_call: Annotated[None, PlainValidator(_nothing)] = None

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


class StreamOptions(pydantic.BaseModel):
    include_usage: bool | None = None


_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Count = Annotated[int, Field(ge=1)]


class GenerationRequest(bodies.Message):
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[
        list[Annotated[str, Field(max_length=_MAX_STOP_LENGTH)]],
        Field(max_length=_MAX_STOPS),
        BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    ] = Field(default_factory=list)
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    #: 0 and -1 both mean all.
    top_k: Annotated[int, Field(ge=-1), pydantic.AfterValidator(lambda k: max(k, 0))] | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[
        Annotated[int, PlainValidator(_token)], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default_factory=dict)


class ChatRequest(GenerationRequest):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: _Top = 0


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[Any], PlainValidator(lambda x: bodies.texts_or_tokens(x, MAX_CHOICES))]
    max_tokens: _Count | None = 16
    logprobs: _Top | None = None
    echo: bool = False
