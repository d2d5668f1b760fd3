"""OpenAI's two forms of an answer, whole and in chunks."""

import time
import uuid
from typing import Any

from dynamo_xla.integrations.vocabulary import Vocabulary
from dynamo_xla.serving.generate.sampling import Logprobs
from dynamo_xla.serving.generate.sequence import Sequence, TokenOutput
from dynamo_xla.serving.http.completion_requests import ChatRequest, CompletionRequest


class CompletionForm:
    """Builds the JSON of one request's answer."""

    _prefix, _object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        vocabulary: Vocabulary,
        name: str,
        request: ChatRequest | CompletionRequest,
        echoes: list[str],
    ) -> None:
        self._vocabulary, self._echoes = vocabulary, echoes
        self._has_logprobs = request.logprobs is not None and request.logprobs is not False
        identity = f"{self._prefix}-{request.request_id or uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": name}

    def whole(self, answers: list[list[TokenOutput]], usage: Any) -> dict[str, Any]:
        choices = []
        for index, parts in enumerate(answers):
            text = self._echoes[index] + "".join(part.text for part in parts)
            choices.append(self._choice(index, self._content(text), parts))
        return {**self._head, "object": self._object, "choices": choices, "usage": usage}

    def chunk(self, choices: list[Any]) -> dict[str, Any]:
        return {**self._head, "object": self._chunk_object, "choices": choices}

    def opening(self, index: int) -> list[dict[str, Any]]:
        echo = self._echoes[index]
        return [self._choice(index, {"text": echo}, [])] if echo else []

    def added(self, index: int, part: TokenOutput) -> list[dict[str, Any]]:
        return [self._choice(index, {"text": part.text}, [part])] if any(part) else []

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _choice(self, index: int, content: Any, parts: list[TokenOutput]) -> dict[str, Any]:
        entries = [part.logprobs for part in parts if part.logprobs]
        logprobs = self._logprobs(entries) if self._has_logprobs and parts else None
        reason = parts[-1].finish_reason if parts else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}

    def _name(self, token: int) -> str:
        return self._vocabulary.bytes_of(token).decode(errors="backslashreplace")

    def _logprobs(self, entries: list[Logprobs]) -> dict[str, Any]:
        tops = [dict[str, float]() for _ in entries]
        for top, entry in zip(tops, entries, strict=True):
            for token, value in (*entry.top, (entry.token, entry.logprob)):
                top.setdefault(self._name(token), value)  # of tokens with one text, the likeliest
        return {
            "tokens": [self._name(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": tops,
            "text_offset": [entry.offset for entry in entries],
        }


class ChatForm(CompletionForm):
    _prefix, _object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, index: int) -> list[dict[str, Any]]:
        return [self._choice(index, {"delta": {"role": "assistant", "content": ""}}, [])]

    def added(self, index: int, part: TokenOutput) -> list[dict[str, Any]]:
        """The chunks for one token. The finish reason comes in a chunk of its own."""
        words, end = part._replace(finish_reason=None), TokenOutput("", None, part.finish_reason)
        deltas: Any = ({"content": part.text}, words), ({}, end)
        return [self._choice(index, {"delta": d}, [each]) for d, each in deltas if any(each)]

    def _content(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, entries: list[Logprobs]) -> dict[str, Any]:
        def described(token: int, logprob: float) -> dict[str, Any]:
            content = [*self._vocabulary.bytes_of(token)]
            return {"token": self._name(token), "logprob": logprob, "bytes": content}

        content = [
            described(x.token, x.logprob) | {"top_logprobs": [described(*each) for each in x.top]}
            for x in entries
        ]
        return {"content": content, "refusal": None}


def usage(sequences: list[Sequence], choices_per_prompt: int) -> dict[str, Any]:
    firsts = sequences[::choices_per_prompt]
    prompt = sum(each.prompt_length for each in firsts)
    generated = sum(each.generated for each in sequences)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
    }
