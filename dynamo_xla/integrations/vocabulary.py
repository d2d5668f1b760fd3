"""The text and the bytes of a tokenizer's tokens."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import tokenizers

_REPLACEMENT = "\ufffd"
_LONGEST_CHARACTER = 4


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.backend = tokenizer.backend_tokenizer if tokenizer.is_fast else _wrapped(tokenizer)
        added = tokenizer.added_tokens_decoder
        self.special = {*tokenizer.all_special_ids, *(i for i in added if added[i].special)}
        #: A word to decode other tokens after. At the start of a text they may lose a space.
        self.anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)

    def text(self, tokens: Sequence[int], *, skip_special: bool = False) -> str:
        kept = [token for token in tokens if not (skip_special and token in self.special)]
        return self.backend.decode(kept, skip_special_tokens=False)

    def continuation(self, tokens: Sequence[int]) -> str:
        """The text that these tokens add in the middle of a text."""
        return self.text([*self.anchor, *tokens])[len(self.text(self.anchor)) :]

    @functools.lru_cache(maxsize=1 << 16)  # noqa: B019  # it lives as long as the server
    def bytes_of(self, token: int) -> bytes:
        """The token's UTF-8, which may be part of a character."""
        text, name = self.continuation([token]), self.backend.id_to_token(token) or ""
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        if _REPLACEMENT in text and set(name) <= _byte_table().keys():
            return bytes(map(_byte_table().__getitem__, name))
        return text.encode()

    def whole_characters(self, tokens: Sequence[int]) -> int:
        """The number of tokens before those that hold an unfinished last character."""
        tail = b""
        for start in reversed(range(max(len(tokens) - _LONGEST_CHARACTER, 0), len(tokens))):
            tail = self.bytes_of(tokens[start]) + tail
            try:
                tail.decode()
                break
            except UnicodeDecodeError as error:
                if error.reason == "unexpected end of data":
                    return start
        return len(tokens)


def _wrapped(tokenizer: Any) -> tokenizers.Tokenizer:
    """A tokenizer that is written in Python, in the form that `DecodeStream` takes."""

    class Decoder:
        def decode_chain(self, names: list[str]) -> list[str]:
            return [tokenizer.convert_tokens_to_string(names)]

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(tokenizer.get_vocab(), ""))
    backend.decoder = tokenizers.decoders.Decoder.custom(Decoder())
    return backend


@functools.cache
def _byte_table() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
