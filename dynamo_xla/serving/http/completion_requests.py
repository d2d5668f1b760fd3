"""The requests of OpenAI's `/v1/chat/completions` and `/v1/completions`."""

import json
from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import BeforeValidator, Field, PlainValidator

from dynamo_xla.serving.http import bodies
from dynamo_xla.serving.http.tool_requests import (
    MAX_TOOLS,
    EarlierCall,
    ResponseFormat,
    Tool,
    ToolChoice,
)
from dynamo_xla.serving.settings import shown

MAX_CHOICES, MAX_MESSAGES, MAX_TOP_LOGPROBS = 128, 4096, 20
_MAX_STOPS, _MAX_STOP_LENGTH = 64, 256
_MAX_KEY_LENGTH, _MAX_ARGUMENTS_LENGTH, _MAX_CONTAINERS = 1024, 1 << 16, 200
_EMPTY: tuple[Any, ...] = ([], {}, "", False)
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("functions", "audio", "suffix", "documents"), _EMPTY),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), _EMPTY),
    **dict.fromkeys(("structured_outputs", "structural_tag", "json_schema", "grammar"), _EMPTY),
    **dict.fromkeys(("chat_template", "bad_words", "allowed_token_ids", "prompt_embeds"), _EMPTY),
    **dict.fromkeys(("use_beam_search", "logits_processors", "repetition_detection"), _EMPTY),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "store"), _EMPTY),
    **dict.fromkeys(("logprob_token_ids", "priority", "vllm_xargs", "kv_transfer_params"), _EMPTY),
    **dict.fromkeys(("web_search_options", "prompt_logprobs", "thinking_token_budget"), ()),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "verbosity": ("medium",),
    "length_penalty": (1,),
    "service_tier": ("auto", "default"),
    "prompt_cache_retention": ("in_memory", "in-memory"),
}


def _content(given: Any) -> list[str]:
    if not isinstance(given, list):
        return [bodies.require_text("" if given is None else given)]
    for part in given:
        if (kind := part.get("type") if isinstance(part, dict) else None) != "text":
            raise ValueError(f"only parts of type text are supported, not {shown(kind)}")
    return [bodies.require_text(part.get("text")) for part in given]


def _template_arguments(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError("it must be an object")
    text = json.dumps(given, ensure_ascii=False)
    if (
        len(bodies.require_text(text)) > _MAX_ARGUMENTS_LENGTH
        or text.count("{") + text.count("[") > _MAX_CONTAINERS
    ):
        raise ValueError(
            f"it may have {_MAX_ARGUMENTS_LENGTH:,} characters and {_MAX_CONTAINERS} brackets"
        )
    return given


def _nothing(given: Any) -> None:
    if given:
        raise ValueError('use "tool_calls" instead')


def _token(given: str) -> int:
    if not (given.isdecimal() and len(given) < 10):
        raise ValueError("it must be a token's id")
    return int(given)


_Text = Annotated[str, PlainValidator(bodies.require_text)]


class ChatMessage(pydantic.BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[str], PlainValidator(_content)] = [""]
    name: _Text | None = None
    reasoning_content: _Text | None = None
    reasoning: _Text | None = None
    tool_calls: Annotated[list[EarlierCall], Field(max_length=MAX_TOOLS)] | None = None
    tool_call_id: _Text | None = None
    function_call: Annotated[None, PlainValidator(_nothing)] = None

    @pydantic.model_validator(mode="after")
    def _has_content(self) -> "ChatMessage":
        if not (self.tool_calls or "content" in self.model_fields_set):
            raise ValueError('it lacks "content"')
        return self

    def for_template(self) -> dict[str, Any]:
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.model_dump(exclude_none=True) for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | {k: x for k, x in optional.items() if x}


class StreamOptions(pydantic.BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Length = Annotated[int, Field(ge=0)]
_Count = Annotated[int, Field(ge=1)]
_Key = Annotated[str, Field(min_length=1, max_length=_MAX_KEY_LENGTH)]


class GenerationRequest(bodies.Message):
    unsupported: ClassVar = _UNSUPPORTED
    max_tokens: _Length | None = None
    max_completion_tokens: _Length | None = None
    response_format: ResponseFormat = ResponseFormat()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    best_of: int | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[int], Field(max_length=_MAX_STOPS)] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    #: -1 means as many as leave room for the answer.
    truncate_prompt_tokens: _Count | Literal[-1] | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: _Key | None = None
    prompt_cache_key: _Key | None = None
    request_id: _Key | None = None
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

    @property
    def most_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class Conversation(bodies.Message):
    """What a chat's prompt is made from."""

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: Annotated[dict[str, Any], PlainValidator(_template_arguments)] = Field(
        default_factory=dict
    )


class ChatRequest(GenerationRequest, Conversation):
    unsupported: ClassVar = _UNSUPPORTED | {"echo": (False,)}
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: _Top = 0

    @property
    def allows_one_call(self) -> bool:
        return isinstance(self.tool_choice, Tool) or not self.parallel_tool_calls


class CompletionRequest(GenerationRequest):
    unsupported: ClassVar = _UNSUPPORTED | {"tools": _EMPTY, "tool_choice": ("none", "auto")}
    prompt: Annotated[list[Any], PlainValidator(lambda x: bodies.texts_or_tokens(x, MAX_CHOICES))]
    max_tokens: _Length | None = 16
    logprobs: _Top | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None


class TokenizeRequest(Conversation):
    unsupported: ClassVar = {"chat_template": _EMPTY}
    messages: Annotated[list[ChatMessage], Field(max_length=MAX_MESSAGES)] = Field(
        default_factory=list
    )
    prompt: _Text | None = None
    return_token_strs: bool = False


class DetokenizeRequest(bodies.Message):
    tokens: list[int]
