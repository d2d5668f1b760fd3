"""OpenAI's `/v1/chat/completions` and `/v1/completions`: from a request to jobs, and back."""

import asyncio
import contextlib
import functools
import zlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from starlette.responses import Response

from dynamo_xla.integrations.chat import BadChat, Generation
from dynamo_xla.serving.generate.sampling import Sampler
from dynamo_xla.serving.generate.scheduler import Job, Produced, Scheduler
from dynamo_xla.serving.generate.steps import Steps
from dynamo_xla.serving.generate.text import GrowingText
from dynamo_xla.serving.http import bodies, completion_answers
from dynamo_xla.serving.http.completion_answers import ChatForm, CompletionForm
from dynamo_xla.serving.http.completion_requests import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
)
from dynamo_xla.serving.http.events import EventStream
from dynamo_xla.serving.settings import RequestError, Settings

#: A prompt with more characters than both of these allow is not even tokenised.
_CHARACTERS_PER_TOKEN, _ALWAYS_TOKENISED = 32, 1 << 20
_TOO_LONG = "context_length_exceeded"


class Completions:
    def __init__(
        self, task: Generation, steps: Steps, scheduler: Scheduler, settings: Settings
    ) -> None:
        self._task, self._steps, self._scheduler, self._settings = task, steps, scheduler, settings

    async def chat(self, asked: ChatRequest) -> Response:
        if asked.top_logprobs and not asked.logprobs:
            raise RequestError('"top_logprobs" needs "logprobs": true.', param="top_logprobs")
        messages = [message.for_template() for message in asked.messages]
        try:
            text = await asyncio.to_thread(self._task.chat_text, messages)
        except BadChat as error:
            raise RequestError(str(error), param="messages") from None
        top = asked.top_logprobs if asked.logprobs else None
        jobs = await asyncio.to_thread(self._jobs, asked, text, 0, top)
        form = ChatForm(self._task, self._settings.name, asked.logprobs, [""] * asked.n)
        return await self._answer(asked, jobs, form)

    async def complete(self, asked: CompletionRequest) -> Response:
        has_logprobs = asked.logprobs is not None
        if asked.echo and has_logprobs:
            raise RequestError('"echo" with "logprobs" is not supported.', param="echo")
        if asked.n * len(asked.prompt) > MAX_CHOICES:
            raise RequestError(f'Prompts times "n" must be at most {MAX_CHOICES}.', param="n")
        jobs, echoes = list[Job](), list[str]()
        for prompt in asked.prompt:
            jobs += await asyncio.to_thread(self._jobs, asked, prompt, len(jobs), asked.logprobs)
            text = prompt if isinstance(prompt, str) else self._task.text(prompt)
            echoes += [text if asked.echo else ""] * asked.n
        form = CompletionForm(self._task, self._settings.name, has_logprobs, echoes)
        return await self._answer(asked, jobs, form)

    def _jobs(
        self, asked: GenerationRequest, prompt: Any, first: int, top: int | None
    ) -> list[Job]:
        is_chat, context = isinstance(asked, ChatRequest), self._steps.context
        field = "messages" if is_chat else "prompt"
        if len(prompt) > max(context * _CHARACTERS_PER_TOKEN, _ALWAYS_TOKENISED):
            message = f"The prompt has {len(prompt)} characters, and the context {context} tokens."
            raise RequestError(f"{message} Shorten it.", 400, field, _TOO_LONG)
        tokens = self._task.tokens(prompt, is_chat=is_chat) if isinstance(prompt, str) else prompt
        if not tokens:
            raise RequestError("The prompt is empty.", param=field)
        for name, ids in ((field, tokens), ("logit_bias", asked.logit_bias)):
            if ids and not 0 <= min(ids) <= max(ids) < self._steps.vocabulary:
                last = self._steps.vocabulary - 1
                raise RequestError(f'Token ids in "{name}" must be from 0 to {last}.', param=name)
        most = asked.max_completion_tokens or asked.max_tokens or max(context - len(tokens), 1)
        if len(tokens) + most > context:
            raise RequestError(
                f"The prompt has {len(tokens)} tokens and the answer up to {most}, but the "
                f'context holds {context}. Shorten the prompt, or lower "max_tokens".',
                param=field,
                code=_TOO_LONG,
            )
        lengths, jobs = (len(tokens), len(tokens) + most), []
        for index in range(first, first + asked.n):
            seed = None if asked.seed is None else zlib.crc32(b"%d %d" % (asked.seed, index))
            text = GrowingText(self._task.text, () if is_chat else tokens, asked.stop)
            sampler = Sampler(self._task, vars(asked), lengths, seed)
            jobs.append(Job([*tokens], most, sampler, text, top))
        return jobs

    async def _answer(
        self, asked: GenerationRequest, jobs: Sequence[Job], form: CompletionForm
    ) -> Response:
        if asked.stream:
            return EventStream(self._chunks(asked, jobs, form))
        answers: list[list[Produced]] = [[] for _ in jobs]
        async with contextlib.aclosing(self._produced(jobs)) as parts:
            async for index, part in parts:
                answers[index].append(part)
        usage = completion_answers.usage(jobs, asked.n)
        size = 1000 * usage["completion_tokens"]  # with logprobs
        return await bodies.sized(size, lambda: bodies.json_response(form.whole(answers, usage)))

    async def _chunks(
        self, asked: GenerationRequest, jobs: Sequence[Job], form: CompletionForm
    ) -> AsyncGenerator[Any, None]:
        blank = {"usage": None} if asked.stream_options.include_usage else {}
        for choice in (each for index in range(len(jobs)) for each in form.opening(index)):
            yield form.chunk([choice]) | blank
        async with contextlib.aclosing(self._produced(jobs)) as parts:
            async for index, part in parts:
                for choice in form.added(index, part):
                    yield form.chunk([choice]) | blank
        if blank:
            yield form.chunk([]) | {"usage": completion_answers.usage(jobs, asked.n)}

    async def _produced(self, jobs: Sequence[Job]) -> AsyncGenerator[tuple[int, Produced], None]:
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def emit(index: int, part: Produced | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(queue.put_nowait, (index, part))

        for index, job in enumerate(jobs):
            job.emit = functools.partial(emit, index)
        unfinished, seconds = len(jobs), self._settings.timeout
        self._scheduler.submit(jobs)
        try:
            while unfinished:
                async with asyncio.timeout(seconds):
                    index, part = await queue.get()
                if isinstance(part, Exception):
                    raise part
                unfinished -= part.finish_reason is not None
                yield index, part
        except TimeoutError:
            raise RequestError(
                f"No token came in {seconds:g} s. The server is busy.", 504
            ) from None
        finally:
            for job in jobs:
                job.is_over = True
