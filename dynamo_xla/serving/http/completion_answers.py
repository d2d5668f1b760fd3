"""OpenAI's two forms of an answer, whole and in chunks."""

import itertools
import time
import uuid
from typing import Any

from dynamo_xla.integrations.vocabulary import Vocabulary
from dynamo_xla.serving.generate.replies import Delta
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
        self._shows_reasoning = isinstance(request, ChatRequest) and request.include_reasoning
        identity = f"{self._prefix}-{request.request_id or uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": name}

    def whole(self, answers: list[list[TokenOutput]], usage: Any) -> dict[str, Any]:
        choices = []
        for index, parts in enumerate(answers):
            contents, reasonings, calls = zip(*(part.delta for part in parts), strict=True)
            text = self._echoes[index] + "".join(contents)
            whole = Delta(text, "".join(reasonings), tuple(itertools.chain(*calls)))
            choices.append(self._choice(index, self._content(whole), parts))
        return {**self._head, "object": self._object, "choices": choices, "usage": usage}

    def chunk(self, choices: list[Any]) -> dict[str, Any]:
        return {**self._head, "object": self._chunk_object, "choices": choices}

    def opening(self, index: int) -> list[dict[str, Any]]:
        echo = self._echoes[index]
        return [self._choice(index, {"text": echo}, [])] if echo else []

    def added(self, index: int, part: TokenOutput) -> list[dict[str, Any]]:
        is_news = part.delta.content or part.logprobs or part.finish_reason
        return [self._choice(index, self._content(part.delta), [part])] if is_news else []

    def _content(self, delta: Delta) -> dict[str, Any]:
        return {"text": delta.content}

    def _choice(self, index: int, content: Any, parts: list[TokenOutput]) -> dict[str, Any]:
        entries = [entry for part in parts for entry in part.logprobs]
        logprobs = self._logprobs(entries) if self._has_logprobs and parts else None
        reason = parts[-1].finish_reason if parts else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}

    def _name(self, token: int) -> str:
        return self._vocabulary.bytes_of(token).decode(errors="backslashreplace")

    def _logprobs(self, entries: list[Logprobs]) -> dict[str, Any]:
        tops = [dict[str, Any]() for _ in entries]
        for top, entry in zip(tops, entries, strict=True):
            for token, value in (*entry.top, (entry.token, entry.logprob)):
                top.setdefault(self._name(token), value)  # of tokens with one text, the likeliest
        return {
            "tokens": [self._name(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                None if x.logprob is None else top for x, top in zip(entries, tops, strict=True)
            ],
            "text_offset": [entry.offset for entry in entries],
        }


class ChatForm(CompletionForm):
    _prefix, _object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, index: int) -> list[dict[str, Any]]:
        return [self._choice(index, {"delta": {"role": "assistant", "content": ""}}, [])]

    def added(self, index: int, part: TokenOutput) -> list[dict[str, Any]]:
        """The chunks for one token. The finish reason comes in a chunk of its own."""
        delta = self._besides_content(part.delta, is_streamed=True)
        if part.delta.content or (part.logprobs and not delta):
            delta["content"] = part.delta.content
        words = (
            [self._choice(index, {"delta": delta}, [part._replace(finish_reason=None)])]
            if delta
            else []
        )
        end = (
            [self._choice(index, {"delta": {}}, [part._replace(logprobs=[])])]
            if part.finish_reason
            else []
        )
        return words + end

    def _content(self, delta: Delta) -> dict[str, Any]:
        content = None if delta.calls and not delta.content.strip() else delta.content
        message = {"role": "assistant", "content": content, "refusal": None}
        return {"message": message | self._besides_content(delta, is_streamed=False)}

    def _besides_content(self, delta: Delta, *, is_streamed: bool) -> dict[str, Any]:
        calls = [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            | {"function": {"name": call.name, "arguments": call.arguments}}
            | ({"index": call.number} if is_streamed else {})
            for call in delta.calls
        ]
        # vLLM's clients read the first name, and llama.cpp's the second.
        reasoning = delta.reasoning if self._shows_reasoning else ""
        fields = {"reasoning": reasoning, "reasoning_content": reasoning, "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}

    def _logprobs(self, entries: list[Logprobs]) -> dict[str, Any]:
        def described(token: int, logprob: float | None) -> dict[str, Any]:
            content = [*self._vocabulary.bytes_of(token)]
            return {"token": self._name(token), "logprob": logprob, "bytes": content}

        content = [
            described(x.token, x.logprob) | {"top_logprobs": [described(*each) for each in x.top]}
            for x in entries
        ]
        return {"content": content, "refusal": None}


def usage(sequences: list[Sequence], choices_per_prompt: int) -> dict[str, Any]:
    firsts = sequences[::choices_per_prompt]
    prompt = sum(each.prompt_length if each.source is None else len(each.source) for each in firsts)
    generated = sum(each.generated for each in sequences)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
    }
