"""OpenAI's `/v1/chat/completions` and `/v1/completions`: from a request to sequences, and back."""

import asyncio
import contextlib
import functools
import threading
import zlib
from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import Response

from dynamo_xla.integrations.chat import Generation
from dynamo_xla.integrations.chat_template import BadChat
from dynamo_xla.serving.generate.detokenizer import Detokenizer
from dynamo_xla.serving.generate.model_runner import ModelRunner
from dynamo_xla.serving.generate.sampling import Sampler
from dynamo_xla.serving.generate.scheduler import Scheduler
from dynamo_xla.serving.generate.sequence import CacheScope, Sequence, TokenOutput
from dynamo_xla.serving.http import bodies
from dynamo_xla.serving.http.completion_answers import ChatForm, CompletionForm, usage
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


class _Choices:
    """One request's sequences, and the queue that brings their tokens to the event loop."""

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []
        self.aborted, self.queue = threading.Event(), asyncio.Queue[Any]()
        self._loop = asyncio.get_running_loop()

    def emit(self, index: int, output: TokenOutput | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.queue.put_nowait, (index, output))


class Completions:
    def __init__(
        self, task: Generation, runner: ModelRunner, scheduler: Scheduler, settings: Settings
    ) -> None:
        self._task, self._runner = task, runner
        self._scheduler, self._settings = scheduler, settings

    async def chat(self, request: ChatRequest) -> Response:
        if request.top_logprobs and not request.logprobs:
            raise RequestError('"top_logprobs" needs "logprobs": true.', param="top_logprobs")
        choices, top = _Choices(), request.top_logprobs if request.logprobs else None
        prompt = await asyncio.to_thread(self._chat_prompt, request)
        await asyncio.to_thread(self._add_sequences, choices, request, prompt, top)
        form = ChatForm(self._task.vocabulary, self._settings.name, request, [""] * request.n)
        return await self._answer(request, choices, form)

    async def complete(self, request: CompletionRequest) -> Response:
        if request.echo and request.logprobs is not None:
            raise RequestError('"echo" with "logprobs" is not supported.', param="echo")
        if request.n * len(request.prompt) > MAX_CHOICES:
            raise RequestError(f'Prompts times "n" must be at most {MAX_CHOICES}.', param="n")
        choices, echoes = _Choices(), list[str]()
        for given in request.prompt:
            prompt, echo = await asyncio.to_thread(self._raw_prompt, request, given)
            await asyncio.to_thread(self._add_sequences, choices, request, prompt, request.logprobs)
            echoes += [echo] * request.n
        form = CompletionForm(self._task.vocabulary, self._settings.name, request, echoes)
        return await self._answer(request, choices, form)

    def _chat_prompt(self, request: ChatRequest) -> list[int]:
        self._limit_characters(sum(len(x) for m in request.messages for x in m.content), "messages")
        continues, opens_turn = request.continue_final_message, request.add_generation_prompt
        try:
            template = self._task.template
            tokens = template.encode(
                [message.for_template() for message in request.messages],
                template.reasoning_arguments(request.reasoning_effort)
                | request.chat_template_kwargs,
                add_generation_prompt=not continues if opens_turn is None else opens_turn,
                continue_final_message=continues,
            )
        except BadChat as error:
            raise RequestError(str(error), param="messages") from None
        framed = self._task.framed(tokens) if request.add_special_tokens else tokens
        return self._fitted(request, framed, "messages")

    def _raw_prompt(self, request: CompletionRequest, given: Any) -> tuple[list[int], str]:
        """The prompt's tokens, and the text to echo."""
        self._limit_characters(len(given), "prompt")
        is_text, vocabulary = isinstance(given, str), self._task.vocabulary
        whole = self._task.encode(given, request.add_special_tokens) if is_text else given
        tokens = self._fitted(request, whole, "prompt")
        if not request.echo or (is_text and tokens == whole):
            return tokens, given if request.echo else ""
        finished = tokens[: vocabulary.whole_characters(tokens)]  # the answer has the rest
        return tokens, vocabulary.text(finished, skip_special=request.skip_special_tokens)

    def _limit_characters(self, count: int, field: str) -> None:
        context = self._runner.context
        if count > max(context * _CHARACTERS_PER_TOKEN, _ALWAYS_TOKENISED):
            message = f"The prompt has {count} characters, and the context {context} tokens."
            raise RequestError(f"{message} Shorten it.", 400, field, _TOO_LONG)

    def _fitted(self, request: GenerationRequest, tokens: list[int], field: str) -> list[int]:
        """The prompt, truncated if the request says so, and checked against the model's limits."""
        context, last = self._runner.context, self._runner.vocabulary - 1
        most = request.max_completion_tokens or request.max_tokens or 1
        if kept := request.truncate_prompt_tokens:
            kept = max(context - most, 1) if kept == -1 else kept
            tokens = tokens[-kept:] if request.truncation_side == "left" else tokens[:kept]
        if not tokens:
            raise RequestError("The prompt is empty.", param=field)
        named = {"logit_bias": request.logit_bias, "stop_token_ids": request.stop_token_ids}
        for name, ids in ((field, tokens), *named.items()):
            if ids and not 0 <= min(ids) <= max(ids) <= last:
                raise RequestError(f'Token ids in "{name}" must be from 0 to {last}.', param=name)
        if len(tokens) + most > context:
            raise RequestError(
                f"The prompt has {len(tokens)} tokens and the answer up to {most}, but the "
                f'context holds {context}. Shorten the prompt, or lower "max_tokens".',
                param=field,
                code=_TOO_LONG,
            )
        return tokens

    def _add_sequences(
        self, choices: _Choices, request: GenerationRequest, prompt: list[int], top: int | None
    ) -> None:
        task, room = self._task, self._runner.context - len(prompt)
        most = request.max_completion_tokens or request.max_tokens or room
        if request.min_tokens > most:
            raise RequestError(f'"min_tokens" must be at most {most}.', param="min_tokens")
        if request.best_of not in (None, 1, request.n):
            raise RequestError('"best_of" is not supported. Leave it out.', param="best_of")
        own_ends = () if request.ignore_eos else task.end_tokens
        ends = {x for x in (*own_ends, *request.stop_token_ids) if 0 <= x < self._runner.vocabulary}
        first = len(choices.sequences)
        for index in range(first, first + request.n):
            seed = None if request.seed is None else zlib.crc32(b"%d %d" % (request.seed, index))
            detokenizer = Detokenizer(
                task.vocabulary,
                () if isinstance(request, ChatRequest) else prompt,
                [*request.stop, *task.stop_strings],
                skip_special=request.skip_special_tokens,
                include_stop=request.include_stop_str_in_output,
            )
            sequence = Sequence(
                tokens=[*prompt],
                max_tokens=most,
                min_tokens=request.min_tokens,
                end_tokens=ends,
                sampler=Sampler(task, vars(request), (len(prompt), len(prompt) + most), seed),
                detokenizer=detokenizer,
                top_logprobs=top,
                scope=CacheScope(request.cache_salt, request.prompt_cache_key),
                emit=functools.partial(choices.emit, index),
                aborted=choices.aborted,
            )
            choices.sequences.append(sequence)

    async def _answer(
        self, request: GenerationRequest, choices: _Choices, form: CompletionForm
    ) -> Response:
        if request.stream:
            return EventStream(self._chunks(request, choices, form))
        answers: list[list[TokenOutput]] = [[] for _ in choices.sequences]
        async with contextlib.aclosing(self._outputs(choices)) as outputs:
            async for index, output in outputs:
                answers[index].append(output)
        counts = usage(choices.sequences, request.n)
        size = 1000 * counts["completion_tokens"]  # with logprobs
        return await bodies.sized(size, lambda: bodies.json_response(form.whole(answers, counts)))

    async def _chunks(
        self, request: GenerationRequest, choices: _Choices, form: CompletionForm
    ) -> AsyncGenerator[Any, None]:
        options, sequences = request.stream_options, choices.sequences

        def chunk(choice: Any) -> dict[str, Any]:
            counts = usage(sequences, request.n) if options.continuous_usage_stats else None
            return form.chunk([choice]) | ({"usage": counts} if options.include_usage else {})

        for choice in (each for index in range(len(sequences)) for each in form.opening(index)):
            yield chunk(choice)
        async with contextlib.aclosing(self._outputs(choices)) as outputs:
            async for index, output in outputs:
                for choice in form.added(index, output):
                    yield chunk(choice)
        if options.include_usage:
            yield form.chunk([]) | {"usage": usage(sequences, request.n)}

    async def _outputs(self, choices: _Choices) -> AsyncGenerator[tuple[int, TokenOutput], None]:
        unfinished = len(choices.sequences)
        self._scheduler.submit(choices.sequences)
        try:
            while unfinished:
                index, output = await self._next_output(choices)
                if isinstance(output, Exception):
                    raise output
                unfinished -= output.finish_reason is not None
                yield index, output
        finally:
            choices.aborted.set()

    async def _next_output(self, choices: _Choices) -> Any:
        """Wait for as long as the model makes progress, if only with other requests."""
        steps, seconds = None, self._settings.timeout
        while steps != (steps := self._scheduler.steps):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    return await choices.queue.get()
        raise RequestError(f"The model has not finished a step in {seconds:g} s.", 504)
