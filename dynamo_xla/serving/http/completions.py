"""OpenAI's `/v1/chat/completions` and `/v1/completions`: from a request to sequences, and back."""

import asyncio
import contextlib
import itertools
import zlib
from collections.abc import AsyncGenerator, Collection
from typing import Any

import torch
from starlette.responses import Response

from dynamo_xla.integrations.chat import Generation
from dynamo_xla.integrations.chat_template import BadChat
from dynamo_xla.serving.generate.detokenizer import Detokenizer
from dynamo_xla.serving.generate.grammars import Grammar, Grammars
from dynamo_xla.serving.generate.model_runner import ModelRunner
from dynamo_xla.serving.generate.replies import Reply
from dynamo_xla.serving.generate.sampling import Sampler
from dynamo_xla.serving.generate.scheduler import Scheduler
from dynamo_xla.serving.generate.sequence import CacheScope, Sequence
from dynamo_xla.serving.http import bodies, tool_requests
from dynamo_xla.serving.http.choices import Choices
from dynamo_xla.serving.http.completion_answers import ChatForm, CompletionForm, usage
from dynamo_xla.serving.http.completion_requests import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from dynamo_xla.serving.http.events import EventStream
from dynamo_xla.serving.http.prompts import Prompts
from dynamo_xla.serving.http.tool_requests import Tool
from dynamo_xla.serving.settings import RequestError, Settings


class Completions:
    def __init__(
        self, task: Generation, runner: ModelRunner, scheduler: Scheduler, settings: Settings
    ) -> None:
        self._task, self._runner = task, runner
        self._scheduler, self._settings = scheduler, settings
        self.prompts = Prompts(task, runner.context, runner.vocabulary)
        self._grammars = Grammars(task.tokenizer, runner.vocabulary, task.end_tokens)

    def routes(self) -> bodies.Routes:
        return {
            "chat": (ChatRequest, self.chat),
            "completions": (CompletionRequest, self.complete),
            "tokenize": (TokenizeRequest, self.prompts.tokenize),
            "detokenize": (DetokenizeRequest, self.prompts.detokenize),
        }

    async def chat(self, request: ChatRequest) -> Response:
        if request.top_logprobs and not request.logprobs:
            raise RequestError('"top_logprobs" needs "logprobs": true.', param="top_logprobs")
        tools, must_call = tool_requests.chosen_tools(request.tools, request.tool_choice)
        grammar, choices = await self._grammar(request, tools, must_call), self._choices(request)
        await asyncio.to_thread(self._add_chat, choices, request, tools, grammar)
        form = ChatForm(self._task.vocabulary, self._settings.name, request, [""] * request.n)
        return await self._answer(request, choices, form)

    async def complete(self, request: CompletionRequest) -> Response:
        if request.n * len(request.prompt) > MAX_CHOICES:
            raise RequestError(f'Prompts times "n" must be at most {MAX_CHOICES}.', param="n")
        if request.scores_prompt and self._task.start_token is not None:
            raise RequestError("An encoder gives its prompt no logprobs.", param="echo")
        grammar, choices, echoes = (
            await self._grammar(request, [], False),
            self._choices(request),
            [],
        )
        for given in request.prompt:
            echo = await asyncio.to_thread(self._add_completion, choices, request, given, grammar)
            echoes += [echo] * request.n
        form = CompletionForm(self._task.vocabulary, self._settings.name, request, echoes)
        return await self._answer(request, choices, form)

    def _choices(self, request: GenerationRequest) -> Choices:
        return Choices(self._scheduler, self._settings.timeout, is_streamed=request.stream)

    async def _grammar(
        self, request: GenerationRequest, tools: list[Tool], must_call: bool
    ) -> Grammar | None:
        answer = None if must_call else request.response_format.answer_schema
        is_required = must_call or answer is not None
        if not (is_required or any(tool.function.strict for tool in tools)):
            return None
        schemas = {tool.function.name: tool.arguments_schema for tool in tools}
        tool_requests.limit_size(answer, "response_format")
        tool_requests.limit_size(schemas, "tools")
        is_single = isinstance(request, ChatRequest) and request.allows_one_call
        return await asyncio.wrap_future(
            self._grammars.compiled(answer, schemas, is_required=is_required, is_single=is_single)
        )

    def _add_chat(
        self, choices: Choices, request: ChatRequest, tools: list[Tool], grammar: Grammar | None
    ) -> None:
        prompt = self.prompts.fitted(request, self.prompts.of_chat(request, tools), "messages")
        tool_use, described = self._task.tool_use, [tool.for_template() for tool in tools]
        for _ in range(request.n):
            try:
                parser = tool_use.parser(prompt, described)
            except BadChat as error:
                raise RequestError(str(error), param="messages") from None
            sequence = self._add(choices, request, prompt, tool_use.delimiters if parser else ())
            sequence.top_logprobs = request.top_logprobs if request.logprobs else None
            sequence.reply = Reply(
                parser, grammar and grammar.copy(), is_single=request.allows_one_call
            )

    def _add_completion(
        self, choices: Choices, request: CompletionRequest, given: Any, grammar: Grammar | None
    ) -> str:
        """Returns the text to echo."""
        whole = self.prompts.of_text(given, request.add_special_tokens)
        prompt, pieces = self.prompts.fitted(request, whole, "prompt"), list[str]()
        if request.echo:  # an unfinished last character is left to the answer
            echoing = Detokenizer(
                self._task.vocabulary, (), (), skip_special=request.skip_special_tokens
            )
            pieces = [echoing.add(token, is_last=False) for token in prompt]
        for _ in range(request.n):
            sequence = self._add(choices, request, prompt, ())
            sequence.top_logprobs, sequence.reply = (
                request.logprobs,
                Reply(None, grammar and grammar.copy()),
            )
            if request.scores_prompt:
                sequence.prompt_offsets = [0, *itertools.accumulate(map(len, pieces))]
        is_verbatim = isinstance(given, str) and prompt == whole and not request.scores_prompt
        return given if request.echo and is_verbatim else "".join(pieces)

    def _add(
        self, choices: Choices, request: GenerationRequest, prompt: list[int], kept: Collection[int]
    ) -> Sequence:
        task, index = self._task, len(choices.sequences)
        source = None if task.start_token is None else torch.tensor(prompt)
        tokens = [*prompt] if task.start_token is None else [task.start_token]
        most = request.most_tokens
        most = self._runner.context - len(tokens) if most is None else most
        if request.min_tokens > most:
            raise RequestError(f'"min_tokens" must be at most {most}.', param="min_tokens")
        if request.best_of not in (None, 1, request.n):
            raise RequestError('"best_of" is not supported. Leave it out.', param="best_of")
        ends = *(() if request.ignore_eos else task.end_tokens), *request.stop_token_ids
        seed = None if request.seed is None else zlib.crc32(b"%d %d" % (request.seed, index))
        detokenizer = Detokenizer(
            task.vocabulary,
            () if isinstance(request, ChatRequest) or source is not None else prompt,
            [*request.stop, *task.stop_strings],
            skip_special=request.skip_special_tokens,
            kept=kept,
            include_stop=request.include_stop_str_in_output,
        )
        return choices.add(
            tokens=tokens,
            source=source,
            max_tokens=most,
            min_tokens=request.min_tokens,
            end_tokens={token for token in ends if 0 <= token < self._runner.vocabulary},
            sampler=Sampler.for_request(
                task, vars(request), (len(tokens), len(tokens) + most), seed
            ),
            detokenizer=detokenizer,
            scope=CacheScope(request.cache_salt, request.prompt_cache_key),
        )

    async def _answer(
        self, request: GenerationRequest, choices: Choices, form: CompletionForm
    ) -> Response:
        if request.stream:
            return EventStream(self._chunks(request, choices, form))
        answers, counts = await choices.whole(), usage(choices.sequences, request.n)
        size = 1000 * sum(1 + len(part.logprobs) for parts in answers for part in parts)
        return await bodies.sized(size, lambda: bodies.json_response(form.whole(answers, counts)))

    async def _chunks(
        self, request: GenerationRequest, choices: Choices, form: CompletionForm
    ) -> AsyncGenerator[Any, None]:
        options, sequences = request.stream_options, choices.sequences

        def chunk(choice: Any) -> dict[str, Any]:
            counts = usage(sequences, request.n) if options.continuous_usage_stats else None
            return form.chunk([choice]) | ({"usage": counts} if options.include_usage else {})

        for choice in (each for index in range(len(sequences)) for each in form.opening(index)):
            yield chunk(choice)
        async with contextlib.aclosing(choices.outputs()) as outputs:
            async for index, output in outputs:
                for choice in form.added(index, output):
                    yield chunk(choice)
        if options.include_usage:
            yield form.chunk([]) | {"usage": usage(sequences, request.n)}
