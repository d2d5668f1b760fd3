"""How a model is told of tools, and how its reasoning and its calls are recognised.

A model whose template knows no tools, or whose calls transformers cannot parse, is told of them
in its first message, and asked to call them as Hermes and Qwen do.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dynamo_xla.compat.transformers import response_template
from dynamo_xla.integrations.chat_template import BadChat, Message
from dynamo_xla.integrations.vocabulary import Vocabulary

_THINK, _CALL, _CALLS = "<think>", "<tool_call>", "tool_calls"
_FIELDS: dict[str, Any] = {
    "reasoning_content": {"open": _THINK, "close": "</think>", "content": "text"},
    _CALLS: {
        "open": _CALL,
        "close": "</tool_call>",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    "content": {"content": "text"},
}
#: No prompt holds this, so it marks nothing.
_NO_ANCHOR = "\ufdd0"
_INSTRUCTION = """You can call these tools:
{tools}

To call one, write:
<tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>"""


class ToolUse:
    def __init__(self, tokenizer: Any, config: Any, vocabulary: Vocabulary) -> None:
        source, own = tokenizer.get_chat_template(), response_template(tokenizer, config)
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        is_parsed = _CALLS in own["fields"] if own else _CALL in source
        self._knows_tools = is_parsed and "tools" in source
        self._format = own or {"start_anchor": _NO_ANCHOR, "fields": _FIELDS}
        fields = dict(self._format["fields"])
        if not own and _THINK not in source:
            del fields["reasoning_content"]
        self._fields = fields if self._knows_tools else fields | {_CALLS: _FIELDS[_CALLS]}
        spelled = json.dumps(self._fields, ensure_ascii=False).replace("\\\\", "")
        #: The special tokens that the parser must see.
        self.delimiters = {x for x in vocabulary.special if vocabulary.text([x]) in spelled}

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Any]
    ) -> tuple[Sequence[Message], Sequence[Any] | None]:
        """The messages and the tools to give to the chat template."""
        if self._knows_tools:
            return messages, tools or None
        plain: list[Message] = []
        for earlier, message in zip([{}, *messages], messages, strict=False):
            if message["role"] == earlier.get("role") == "tool":  # some templates demand turns
                plain[-1] = _with_text(plain[-1], _as_text(message)["content"])
            else:
                plain.append(_as_text(message))
        if tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            plain[0] = _with_text(plain[0], ["", _INSTRUCTION.format(tools=listed)])
        return plain, None

    def parser(self, prompt: Sequence[int], tools: Sequence[Any]) -> Any:
        """A parser for the reply to `prompt`. None if all of the reply is content."""
        fields = {name: x for name, x in self._fields.items() if tools or name != _CALLS}
        if len(fields) < 2 or not hasattr(self._tokenizer, "get_response_parser"):
            if tools:
                raise BadChat("Tool calls need a newer transformers. Upgrade it on the server.")
            return None
        try:
            begun, form = (
                self._begun(self._vocabulary.text(prompt)),
                {**self._format, "fields": fields},
            )
            return self._tokenizer.get_response_parser(form, prefix=begun, tools=[*tools])
        except (ValueError, KeyError, TypeError) as error:
            raise BadChat(f"The reply that the prompt begins is malformed: {error}") from None

    def _begun(self, prompt: str) -> str:
        """The part of the reply that the template has written already."""
        anchors = self._format.get("start_anchor")
        literals = [anchors] if isinstance(anchors, str) else anchors or ()
        pattern = "|".join(map(re.escape, literals)) or self._format["start_anchor_pattern"]
        if found := [*re.finditer(pattern, prompt)]:
            return prompt[found[-1].end() :]
        return _THINK if prompt.rstrip().endswith(_THINK) else ""


def _with_text(message: Message, texts: Sequence[str]) -> Message:
    return {**message, "content": [*message["content"], *texts]}


def _as_text(message: Mapping[str, Any]) -> Message:
    """A message in which calls and their results are plain text."""
    if message["role"] == "tool":
        return {
            "role": "user",
            "content": ["<tool_response>", *message["content"], "</tool_response>"],
        }
    if _CALLS not in message:
        return message
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message[_CALLS])
    texts = [*filter(None, message["content"]), *(f"{_CALL}{call}</tool_call>" for call in calls)]
    return {"role": message["role"], "content": texts}
