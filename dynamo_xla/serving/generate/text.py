"""Tokens become text as they come, in whole characters and never past a stop string."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 4


class GrowingText:
    def __init__(
        self, decode: Callable[[Sequence[int]], str], before: Sequence[int], stops: Sequence[str]
    ) -> None:
        """A token's text can depend on those `before` it, as a word's space does."""
        self._decode, self._stops = decode, [stop for stop in stops if stop]
        #: The tokens that are decoded together. The text of the first `_read` is known already.
        self._window = [*before[-_CONTEXT_TOKENS:]]
        self._read = len(self._window)
        #: Text that may turn out to be the start of a stop string.
        self._held = ""
        self.has_stopped = False

    def add(self, token: int | None, *, is_last: bool) -> str:
        """The text that can be sent now."""
        self._window += [] if token is None else [token]
        known, whole = self._decode(self._window[: self._read]), self._decode(self._window)
        if is_last or (len(whole) > len(known) and not whole.endswith(_REPLACEMENT)):
            self._held += whole[len(known) :]
            self._window = self._window[self._read :]
            self._read = len(self._window)
        text = self._held
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        end = len(text) if is_last else next(starts, len(text))
        self._held = text[end:]
        return text[:end]
