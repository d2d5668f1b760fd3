"""JSON schemas and tool calls as grammars, which llguidance enforces token by token."""

import functools
import json
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import llguidance
import numpy as np
import torch
from torch import Tensor

from dynamo_xla.serving.settings import RequestError

#: Where a reply may be either JSON or calls, calls start with this.
CALLS_MARK = "<tool_call>"
#: Free white space would let a model run on without end.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """One sequence's place in a grammar."""

    def __init__(
        self, matcher: llguidance.LLMatcher, is_required: bool, allows_content: bool
    ) -> None:
        """One that is not required holds only once the model has begun a call."""
        self._matcher, self.is_required, self.allows_content = matcher, is_required, allows_content

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self.is_required, self.allows_content)

    def masked(self, logits: Tensor) -> Tensor:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.require_sound()
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little").view(bool)
        return torch.from_numpy(np.where(allowed, logits.numpy(), -np.inf))

    def consume(self, token: int) -> bool:
        """Take a token, and return whether nothing can follow it."""
        self._matcher.consume_token(token)
        self.require_sound()
        return self._matcher.is_stopped()

    def require_sound(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().splitlines()[:1])[:300]
            raise RequestError(f"The schema cannot be enforced: {reason}. Simplify it.")


class Grammars:
    """Compiles grammars for one model. llguidance does that without the GIL."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._ends = sorted(token for token in end_tokens if token < vocabulary)
        #: One at a time leaves the other cores to the model.
        self._compiler = ThreadPoolExecutor(1, "grammar")

    @functools.cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        from llguidance import hf

        try:
            size = max(self._vocabulary, len(self._tokenizer))
            return hf.from_tokenizer(self._tokenizer, size, self._ends or None)
        except ValueError as error:
            raise RequestError(f"No schema can be enforced with this tokenizer: {error}") from None

    def compiled(
        self, answer: Any, tools: Mapping[str, Any], *, is_required: bool, is_single: bool
    ) -> Future[Grammar]:
        """A reply is JSON of the schema `answer`, or calls to `tools`: schemas by name."""

        def build() -> Grammar:
            matcher = llguidance.LLMatcher(
                self._tokens, _lark(answer, tools, is_single), log_level=0
            )
            grammar = Grammar(matcher, is_required, answer is not None)
            grammar.masked(torch.zeros(self._vocabulary))  # some limits are met only now
            return grammar

        return self._compiler.submit(build)


def _lark(answer: Any, tools: Mapping[str, Any], is_single: bool) -> str:
    def rule(name: str, schema: Any) -> str:
        return f"{name}: %json {json.dumps(schema | {'x-guidance': _ONE_LINE})}"

    starts, rules = ([], []) if answer is None else (["answer"], [rule("answer", answer)])
    if tools:
        starts.append(f"{json.dumps(CALLS_MARK)} calls" if starts else "calls")
        heads = [json.dumps(f'{{"name": "{name}", "arguments": ') for name in tools]
        rules += [
            f"calls: /[ \\n]/? {'call' if is_single else '(call | list)'}",
            'list: "[" call (", " call)* "]"',
            "call: " + " | ".join(f'{head} tool{n} "}}"' for n, head in enumerate(heads)),
            *(rule(f"tool{n}", schema) for n, schema in enumerate(tools.values())),
        ]
    return "\n".join([f"start: {' | '.join(starts)}", *rules])
