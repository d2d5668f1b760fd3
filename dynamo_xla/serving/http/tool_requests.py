"""The fields of a chat request that concern tools and JSON schemas."""

import json
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, PlainValidator

from dynamo_xla.serving.http import bodies
from dynamo_xla.serving.settings import RequestError, shown

MAX_TOOLS, MAX_SCHEMA_LENGTH, MAX_DEPTH = 128, 1 << 18, 64
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
_Text = Annotated[str, PlainValidator(bodies.require_text)]


def _shallow(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError("it must be an object")
    level: list[Any] = [given]
    for _ in range(MAX_DEPTH):
        inside = (x.values() if isinstance(x, dict) else x for x in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"it may nest {MAX_DEPTH} deep")
    bodies.require_text(json.dumps(given, ensure_ascii=False, allow_nan=False))
    return given


def _arguments(given: Any) -> dict[str, Any]:
    try:
        return _shallow(json.loads(given or "{}") if isinstance(given, str) else given)
    except (json.JSONDecodeError, RecursionError):
        raise ValueError("it must be an object in JSON") from None


_Schema = Annotated[dict[str, Any], PlainValidator(_shallow)]


class Function(pydantic.BaseModel):
    name: _Name
    description: _Text | None = None
    parameters: _Schema | None = None
    strict: bool | None = None


class Tool(pydantic.BaseModel):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"function": {"strict"}})

    @property
    def arguments_schema(self) -> dict[str, Any]:
        return {"type": "object"} | (self.function.parameters or _NO_PARAMETERS)


class _CalledFunction(pydantic.BaseModel):
    name: _Text
    arguments: Annotated[Any, PlainValidator(_arguments)]


class EarlierCall(pydantic.BaseModel):
    id: _Text | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class _AllowedTools(pydantic.BaseModel):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class _AmongTools(pydantic.BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


ToolChoice = Literal["none", "auto", "required"] | Tool | _AmongTools


class _NamedSchema(pydantic.BaseModel):
    content: _Schema = Field(default_factory=dict, alias="schema")


class ResponseFormat(pydantic.BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema | None = None

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": "object"}
        if self.json_schema is None:
            raise RequestError(
                '"response_format" lacks its "json_schema".', param="response_format"
            )
        return self.json_schema.content


def chosen_tools(tools: list[Tool], choice: ToolChoice) -> tuple[list[Tool], bool]:
    """The tools that the model may call, and whether it must."""
    by_name = {tool.function.name: tool for tool in tools}
    if len(by_name) < len(tools):
        raise RequestError('Two of the "tools" have one name.', param="tools")
    if isinstance(choice, str):
        named, is_required = [] if choice == "none" else tools, choice == "required"
    elif isinstance(choice, Tool):
        named, is_required = [choice], True
    else:
        named, is_required = choice.allowed_tools.tools, choice.allowed_tools.mode == "required"
    names = dict.fromkeys(tool.function.name for tool in named)
    if missing := names.keys() - by_name.keys():
        message = f'"tool_choice" names {shown(min(missing))}, which is not among the "tools".'
        raise RequestError(message, param="tool_choice")
    if is_required and not names:
        raise RequestError('This "tool_choice" needs "tools".', param="tool_choice")
    return [by_name[name] for name in names], is_required


def limit_size(schemas: Any, field: str) -> None:
    if (length := len(json.dumps(schemas))) > MAX_SCHEMA_LENGTH:
        message = f'"{field}" has {length:,} characters, and may have {MAX_SCHEMA_LENGTH:,}.'
        raise RequestError(message, param=field)
