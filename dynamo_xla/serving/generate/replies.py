"""Splitting a chat's text into reasoning, content and tool calls, and holding it to a grammar.

A reply is free at first, and a parser of the model's own format reads it. A grammar, if the request
has one, takes over where the reasoning ends, or where a call to a strict tool begins.
"""

import contextlib
import json
import re
from typing import Any, NamedTuple

from torch import Tensor

from dynamo_xla.serving.generate.grammars import CALLS_MARK, Grammar

_REASONING, _CALLS = ("reasoning_content", "thinking"), "tool_calls"
_CALL_START = re.compile(r'\{"name": "([^"]+)", "arguments": ')


class ToolCall(NamedTuple):
    #: Its place among the reply's calls.
    number: int
    name: str
    #: As JSON.
    arguments: str


class Delta(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()

    def then(self, other: "Delta") -> "Delta":
        return Delta(
            self.content + other.content, self.reasoning + other.reasoning, self.calls + other.calls
        )


class Reply:
    def __init__(
        self, parser: Any = None, grammar: Grammar | None = None, *, is_single: bool = False
    ) -> None:
        """`parser` is transformers' `ResponseParser`. With `is_single`, a call ends the reply."""
        self._parser, self._grammar, self._is_single = parser, grammar, is_single
        self.calls, self._is_held = 0, False
        #: The text of a call, or of what may be one, that has not ended yet.
        self._unsent = ""
        self._region, self._has_content = None, False
        for event in parser.initial_events if parser else ():
            self._region = event["field"] if event["type"] != "region_close" else None
        #: White space after a delimiter belongs to the format.
        self._is_at_start = self._region in _REASONING
        self._is_held = self.awaits_grammar and self._region not in _REASONING

    @property
    def awaits_grammar(self) -> bool:
        """Whether the reply may not end yet, as its grammar is still to come."""
        return bool(self._grammar and self._grammar.is_required) and not self._is_held

    @property
    def is_calling(self) -> bool:
        return self._is_held and self._grammar is not None and not self._grammar.allows_content

    @property
    def is_over(self) -> bool:
        return self._is_single and self.calls > 0

    def allowed(self, logits: Tensor) -> Tensor:
        return self._grammar.masked(logits) if self._grammar and self._is_held else logits

    def consume(self, token: int) -> bool:
        """Take the next token, and return whether it completes the grammar."""
        return bool(self._grammar and self._is_held and self._grammar.consume(token))

    def read(self, text: str, *, is_last: bool) -> Delta:
        if self._is_held:
            return self._read_held(text, is_last)
        if self._parser is None:
            return Delta(text)
        delta = Delta()
        try:
            for event in self._events(text, is_last):
                delta = delta if self._is_held else delta.then(self._read_event(event))
        except (ValueError, KeyError, TypeError, RecursionError):  # a malformed call stays text
            self._parser = None
            return delta.then(Delta(self._unsent or text))
        return delta

    def _events(self, text: str, is_last: bool) -> Any:
        self._unsent += text if self._region == _CALLS else ""
        yield from self._parser.feed(text)
        yield from self._parser.finalize()[1] if is_last else ()

    def _read_event(self, event: Any) -> Delta:
        field, kind = event["field"], event["type"]
        if kind == "region_open":
            self._region = field
            self._is_held = field == _CALLS and self._grammar is not None
            self._is_at_start |= field in (*_REASONING, _CALLS)
        elif kind == "region_close":
            self._region, self._is_at_start = None, True
            self._is_held = field in _REASONING and self.awaits_grammar
            return self._parsed_calls(event["value"]) if field == _CALLS else Delta()
        elif field == _CALLS:
            self._unsent = self._unsent or event["text"]
        elif piece := event["text"].lstrip() if self._is_at_start else event["text"]:
            self._is_at_start = False
            return Delta(reasoning=piece) if field in _REASONING else Delta(piece)
        return Delta()

    def _parsed_calls(self, value: Any) -> Delta:
        functions = [call["function"] for call in (value if isinstance(value, list) else [value])]
        pairs = [(str(each["name"]), dict(each.get("arguments") or {})) for each in functions]
        texts = [(name, json.dumps(x, ensure_ascii=False, allow_nan=False)) for name, x in pairs]
        self._unsent = ""
        return Delta(calls=tuple(self._call(*each) for each in texts if not self.is_over))

    def _call(self, name: str, arguments: str) -> ToolCall:
        self.calls += 1
        return ToolCall(self.calls - 1, name, arguments)

    def _read_held(self, text: str, is_last: bool) -> Delta:
        assert self._grammar is not None
        is_calls = not self._has_content and (self._unsent or text).startswith(CALLS_MARK[0])
        if self._grammar.allows_content and not is_calls:
            self._has_content |= bool(text)
            return Delta(text)
        self._unsent += text
        calls, end = [], 0
        with contextlib.suppress(ValueError):  # a call that is cut short is left out
            while is_last and (start := _CALL_START.search(self._unsent, end)):
                end = json.JSONDecoder().raw_decode(self._unsent, start.end())[1]
                calls.append(self._call(start[1], self._unsent[start.end() : end]))
        return Delta(calls=tuple(calls))
