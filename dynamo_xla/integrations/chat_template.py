"""Applying a chat template so that only the template can write control tokens.

Control tokens in the messages are escaped before the template runs. Those left in its output are
the template's own, and get secret aliases. A copy of the tokenizer that knows only the aliases
then encodes the whole text, with the escapes undone.
"""

import functools
import inspect
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
import tokenizers

Message = Mapping[str, Any]
_PROBE = [
    {"role": role, "content": f"probe{number}"}
    for number, role in enumerate(("user", "assistant", "user"))
]


class BadChat(ValueError):
    """Messages or arguments that the model's template cannot take."""


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise BadChat("The model has no chat template. Use /v1/completions.")
        self._tokenizer, self._source = tokenizer, tokenizer.get_chat_template()
        as_text, as_parts = self._probe(_PROBE), self._probe([*map(_in_parts, _PROBE)])
        self._takes_parts = "probe2" not in as_text and "probe2" in as_parts
        frame = as_parts if self._takes_parts else as_text
        # Some tokenizers do not mark the tokens between turns as special.
        self._control = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in frame)
        }
        self._prefixes = {name[:n] for name in self._control for n in range(1, len(name))}
        self._longest = max(map(len, self._control), default=0)
        self._escape, self._alias = (f"{secrets.randbits(96):030}" for _ in range(2))
        self._finder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, ""))
        self._finder.add_tokens([tokenizers.AddedToken(x, normalized=False) for x in self._control])

    def _probe(self, messages: Sequence[Message]) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False)
        except (jinja2.TemplateError, TypeError):  # such as adding a list to a string
            return ""

    def reasoning_arguments(self, effort: str | None) -> dict[str, Any]:
        """The template's arguments for OpenAI's `reasoning_effort`."""
        if effort is None:
            return {}
        known = {"enable_thinking": effort != "none", "reasoning_effort": effort}
        taken = {name: value for name, value in known.items() if name in self._source}
        if not taken and (effort != "none" or "<think>" in self._source):
            raise BadChat('The model\'s chat template has no way to obey "reasoning_effort".')
        return taken

    def encode(
        self,
        messages: Sequence[Message],
        arguments: Mapping[str, Any],
        tools: Any = None,
        **settings: bool,
    ) -> list[int]:
        """The prompt's tokens. `arguments` go to the template, `settings` to transformers."""
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        reserved = {*parameters, *self._tokenizer.special_tokens_map, "messages", "conversations"}
        if clashes := reserved & arguments.keys():
            raise BadChat(f'"chat_template_kwargs" cannot set {min(clashes)}.')
        shaped = [*map(_in_parts if self._takes_parts else _as_text, messages)]
        shaped, tools, escaped = self._escaped([shaped, tools, dict(arguments)])
        try:
            text = self._tokenizer.apply_chat_template(
                shaped, tools=tools, tokenize=False, **settings, **escaped
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            reason = self._unescaped(str(error))[:400]
            raise BadChat(f"The model's chat template refuses the messages: {reason}") from None
        return self._encoded(text)

    def _replaced(self, text: str, replacement: Callable[[str], str]) -> str:
        """`text` with each control token replaced."""
        found, pieces, done = self._finder.encode(text), list[str](), 0
        for index, (start, end) in zip(found.ids, found.offsets, strict=True):
            if index:
                pieces += text[done:start], replacement(text[start:end])
                done = end
        return "".join([*pieces, text[done:]])

    def _escaped(self, text: Any) -> Any:
        """Escape every text in a value of JSON, its keys included."""
        if isinstance(text, dict):
            return {self._escaped(key): self._escaped(value) for key, value in text.items()}
        if not isinstance(text, str):
            return [*map(self._escaped, text)] if isinstance(text, list) else text

        def hidden(part: str) -> str:
            return f"{self._escape}{part.encode().hex()}."

        text = self._replaced(text, hidden)
        # The next part or message could complete a control token that this one begins.
        end = len(text.rstrip())
        for start in range(max(end - self._longest, 0), end):
            if text[start:end] in self._prefixes:
                return text[:start] + hidden(text[start:end]) + text[end:]
        return text

    def _unescaped(self, text: str) -> str:
        pattern = rf"{self._escape}((?:[0-9a-fA-F]{{2}})+)\."
        return re.sub(pattern, lambda found: bytes.fromhex(found[1]).decode(errors="replace"), text)

    def _alias_of(self, name: str) -> str:
        return f"{self._alias}{self._control[name]:09}"

    def _encoded(self, text: str) -> list[int]:
        refusal = BadChat("A message holds a special token, which this tokenizer cannot spell.")
        if not self._tokenizer.is_fast:
            if self._replaced(plain := self._unescaped(text), self._alias_of) != self._unescaped(
                self._replaced(text, self._alias_of)
            ):
                raise refusal
            return self._tokenizer.encode(plain, add_special_tokens=False)
        backend, own_ids = self._aliased
        found = backend.encode(self._unescaped(self._replaced(text, self._alias_of))).ids
        # A unigram model can have a control token among its own pieces.
        if (set(found) - own_ids.keys() - {self._tokenizer.unk_token_id}) & {
            *self._control.values()
        }:
            raise refusal
        return [own_ids.get(index, index) for index in found]

    @functools.cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[Any, int]]:
        """The tokenizer that knows control tokens by alias, and its added tokens' real ids."""
        spec = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in spec["added_tokens"]:
            if token["content"] in self._control:
                token["content"] = self._alias_of(token["content"])
        bare = spec | dict.fromkeys(("post_processor", "truncation", "padding"))
        backend = tokenizers.Tokenizer.from_str(json.dumps(bare))
        return backend, {backend.token_to_id(x["content"]): x["id"] for x in spec["added_tokens"]}


def _texts(message: Message) -> Sequence[str]:
    return [message["content"]] if isinstance(message["content"], str) else message["content"]


def _as_text(message: Message) -> Message:
    return {**message, "content": "\n".join(_texts(message))}


def _in_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": text} for text in _texts(message)]}
