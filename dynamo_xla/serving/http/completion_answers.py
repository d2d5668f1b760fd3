"""OpenAI's two forms of an answer, whole and in chunks."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from dynamo_xla.integrations.chat import Generation
from dynamo_xla.serving.generate.sampling import Logprobs
from dynamo_xla.serving.generate.scheduler import Job, Produced


class CompletionForm:
    """For one request."""

    _prefix, _object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, task: Generation, name: str, has_logprobs: bool, echoes: Sequence[str]
    ) -> None:
        self._task, self._has_logprobs, self._echoes = task, has_logprobs, echoes
        identity = f"{self._prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": name}
        self._offsets = [0] * len(echoes)

    def whole(self, answers: Sequence[Sequence[Produced]], usage: Any) -> dict[str, Any]:
        choices = []
        for index, parts in enumerate(answers):
            text = self._echoes[index] + "".join(part.text for part in parts)
            choices.append(self._choice(index, self._content(text), parts))
        return {**self._head, "object": self._object, "choices": choices, "usage": usage}

    def chunk(self, choices: Sequence[Any]) -> dict[str, Any]:
        return {**self._head, "object": self._chunk_object, "choices": choices}

    def opening(self, index: int) -> list[dict[str, Any]]:
        echo = self._echoes[index]
        return [self._choice(index, {"text": echo}, [])] if echo else []

    def added(self, index: int, part: Produced) -> list[dict[str, Any]]:
        return [self._choice(index, {"text": part.text}, [part])] if any(part) else []

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _choice(self, index: int, content: Any, parts: Sequence[Produced]) -> dict[str, Any]:
        entries = [part.logprobs for part in parts if part.logprobs]
        logprobs = self._logprobs(index, entries) if self._has_logprobs and parts else None
        reason = parts[-1].finish_reason if parts else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}

    def _name(self, token: int) -> str:
        return self._task.token_bytes(token).decode(errors="backslashreplace")

    def _logprobs(self, index: int, entries: Sequence[Logprobs]) -> dict[str, Any]:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            starts = (byte & 0xC0 != 0x80 for byte in self._task.token_bytes(entry.token))
            self._offsets[index] += sum(starts)  # of characters
        tops = [[*entry.top, (entry.token, entry.logprob)] for entry in entries]
        return {
            "tokens": [self._name(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{self._name(token): value for token, value in top} for top in tops],
            "text_offset": offsets,
        }


class ChatForm(CompletionForm):
    _prefix, _object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, index: int) -> list[dict[str, Any]]:
        return [self._choice(index, {"delta": {"role": "assistant", "content": ""}}, [])]

    def added(self, index: int, part: Produced) -> list[dict[str, Any]]:
        """The reason for finishing comes in a chunk of its own."""
        words, end = part._replace(finish_reason=None), Produced("", None, part.finish_reason)
        deltas: Any = ({"content": part.text}, words), ({}, end)
        return [self._choice(index, {"delta": d}, [each]) for d, each in deltas if any(each)]

    def _content(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, index: int, entries: Sequence[Logprobs]) -> dict[str, Any]:
        def described(token: int, logprob: float) -> dict[str, Any]:
            content = [*self._task.token_bytes(token)]
            return {"token": self._name(token), "logprob": logprob, "bytes": content}

        content = [
            described(x.token, x.logprob) | {"top_logprobs": [described(*each) for each in x.top]}
            for x in entries
        ]
        return {"content": content, "refusal": None}


def usage(jobs: Sequence[Job], choices_per_prompt: int) -> dict[str, Any]:
    firsts = jobs[::choices_per_prompt]
    prompt = sum(len(job.tokens) - job.generated for job in firsts)
    generated = sum(job.generated for job in jobs)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(job.reused for job in firsts)},
    }
