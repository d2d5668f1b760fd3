"""Turning generated tokens into text, in whole characters and never past a stop string."""

from collections.abc import Collection, Iterator, Sequence

from tokenizers.decoders import DecodeStream

from dynamo_xla.integrations.vocabulary import Vocabulary


class Detokenizer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        stops: Sequence[str],
        *,
        skip_special: bool = True,
        kept: Collection[int] = (),
        include_stop: bool = False,
    ) -> None:
        """The answer continues the text of `prompt`, which is empty for a chat.

        The special tokens in `kept` are never skipped.
        """
        self._vocabulary, self._stops = vocabulary, [stop for stop in stops if stop]
        self._hidden = vocabulary.special - {*kept} if skip_special else set()
        self._include_stop = include_stop
        self._has_context = any(token not in self._hidden for token in prompt)
        #: The tokens that the stream has given no text for yet.
        self._pending = [*prompt[vocabulary.whole_characters(prompt) :]]
        self._stream = DecodeStream(vocabulary.anchor if self._has_context else [])
        for token in self._pending:
            self._stream.step(vocabulary.backend, token)
        #: What may begin a stop string: visible characters (True) and whole hidden tokens (False).
        self._held: list[tuple[str, bool]] = []
        #: The visible characters so far, held or sent.
        self.length = 0
        self.has_stopped = False

    def add(self, token: int | None, *, is_last: bool, may_stop: bool = True) -> str:
        """Take the next token, and return the text that can be sent now."""
        if token is not None and token in self._hidden:
            self._held.append((self._vocabulary.text([token]), False))
        text = "" if token is None or token in self._hidden else self._step(token)
        text += self._flush() if is_last else ""
        self._held += [(each, True) for each in text]
        self.length += len(text)
        if not may_stop:
            return self._release(len(self._held))
        spans = [*self._stop_spans()]
        if whole := [(start, end) for start, end in spans if end]:
            self.has_stopped = True
            return self._release(min(whole)[self._include_stop])
        return self._release(spans[0][0] if spans and not is_last else len(self._held))

    def _step(self, token: int) -> str:
        self._pending.append(token)
        try:
            text = self._stream.step(self._vocabulary.backend, token)
        except Exception as error:  # the library raises no narrower type
            if "Invalid prefix" not in str(error):
                raise
            # A stray byte token has turned the characters before it into U+FFFD. They are sent.
            self._stream = DecodeStream(self._vocabulary.anchor)
            return self._flush()
        if text:
            self._pending, self._has_context = [], True
        return text or ""

    def _flush(self) -> str:
        pending, self._pending = self._pending, []
        decode = self._vocabulary.continuation if self._has_context else self._vocabulary.text
        return decode(pending)

    def _stop_spans(self) -> Iterator[tuple[int, int]]:
        """Where stop strings start and end in `_held`. The end is 0 for an unfinished one.

        A stop string may spell hidden tokens out, or pass over them.
        """
        for start, (first, _) in enumerate(self._held):
            for stop in (stop for stop in self._stops if stop.startswith(first)):
                rest = stop
                for end, (piece, is_visible) in enumerate(self._held[start:], start + 1):
                    if is_visible and not rest.startswith(piece):
                        break
                    if not (rest := rest.removeprefix(piece)):
                        yield start, end
                        break
                else:
                    yield start, 0

    def _release(self, count: int) -> str:
        sent, self._held = self._held[:count], self._held[count:]
        return "".join(piece for piece, is_visible in sent if is_visible)
